#include "tasks/graph/network/interpreter.h"

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>

#include "base/error.h"

namespace headrace::graph {
namespace {

bool is_linear_in_rows(const Node& node) {
  return node.op == Op::kTargets || node.op == Op::kAdd || node.op == Op::kBias ||
         (node.op == Op::kSum && node.weighting != Weighting::kSoftmax);
}

bool is_on_own_rows(const Program& program, const Node& product) {
  return program[product.inputs[1]].stack.types == 1 &&
         program[product.inputs[0]].domain == product.domain;
}

Domain mean_domain(const Node& sum) {
  return sum.weighting == Weighting::kMean ? Domain::kTargets : Domain::kTargetPairs;
}

// Each row of each type's matrix.
Tensor as_rows(const Tensor& stack) { return stack.contiguous().view({-1, stack.size(3)}); }

}  // namespace

void Interpreter::prepare(const Program& program, Hop& hop, bool trains) {
  for (const Node& node : program.nodes) {
    if (node.op == Op::kProduct && !is_on_own_rows(program, node)) {
      hop.items(program[node.inputs[0]].domain, node.domain);
    }
    if (node.op != Op::kSum) continue;
    hop.groups(Domain::kTargets);
    hop.rows_of_edges(node.domain);
    if (node.weighting != Weighting::kSoftmax) hop.mean_weights(mean_domain(node));
    for (const Value input : node.inputs) {
      if (input == kNoValue) continue;
      hop.rows_of_edges(program[input].domain);
      if (trains) hop.groups(program[input].domain);
    }
  }
}

int64_t Interpreter::most_bytes(const Program& program, const HopSize& size, bool trains,
                                bool runs_references) {
  const int64_t edges = size[Domain::kEdges];
  int64_t values = 0;
  int64_t gradients = 0;
  for (const Node& node : program.nodes) {
    const int64_t own =
        node.domain == Domain::kWeights ? node.stack.values() : size[node.domain] * node.width;
    if (node.op == Op::kProduct) {
      const StackShape& stack = program[node.inputs[1]].stack;
      const int64_t items = size[std::max(node.domain, program[node.inputs[0]].domain)];
      gradients += (items / kMaxRunItems + stack.types) * (stack.values() / stack.types);
    }
    if (node.op == Op::kSum) {
      const int64_t widest = std::max(node.width, program[std::max(node.inputs[1], 0)].width);
      values += edges * (2 * node.heads + (runs_references ? 4 * widest + 8 * node.heads : 0));
    }
    if (node.op == Op::kInput || node.op == Op::kParameter || node.op == Op::kTranspose) continue;
    if (node.op != Op::kTargets) values += own;
    const bool has_temporaries = node.op == Op::kBlend || node.domain == Domain::kWeights;
    gradients += (has_temporaries ? 4 : 1) * own;
    if (node.op == Op::kCompose) values += 2 * program[node.inputs[0]].stack.values();
  }
  return 4 * (trains ? values + gradients : values);
}

Interpreter::Interpreter(const Program& program, std::shared_ptr<Hop> hop,
                         std::span<const Tensor> parameters)
    : program_(program),
      hop_(std::move(hop)),
      parameters_(parameters.begin(), parameters.end()),
      uses_(program.count_uses()),
      row_counts_(program.size()),
      values_(program.size()),
      softmaxes_(program.size()) {}

Tensor Interpreter::forward(const Tensor& x, bool trains) {
  expect_rows("layer", "the input", x, hop_ ? hop_->size()[Domain::kNodes] : x.size(0),
              program_[Program::kInput].width, at::kFloat);
  like_ = x.new_empty({0});
  values_[Program::kInput] = x;
  row_counts_[Program::kInput] = x.size(0);
  std::vector<int> uses_left = uses_;
  for (Value value = 1; value < program_.size(); ++value) {
    const Node& node = program_[value];
    values_[value] = compute(value);
    row_counts_[value] = values_[value].size(0);
    if (!trains) softmaxes_[value].reset();
    for (const Value input : node.inputs) {
      if (input == kNoValue || (trains && !is_linear_in_rows(node))) continue;
      if (--uses_left[input] == 0) values_[input].reset();
    }
  }
  return std::move(values_.back());
}

Tensor Interpreter::compute(Value value) {
  const Node& node = program_[value];
  const auto input = [&](size_t index) { return values_[node.inputs.at(index)]; };
  switch (node.op) {
    case Op::kTargets:
      return input(0).narrow(0, 0, hop_->size()[Domain::kTargets]);
    case Op::kProduct: {
      const StackedItems items = items_of(node);
      Tensor y = like_.new_empty(
          {items.scatter.defined() ? hop_->size()[node.domain] : items.count, node.width});
      stacked_product(input(0), input(1), items, y);
      return y;
    }
    case Op::kSum:
      return sum(value);
    case Op::kAdd:
      return to_overwrite(node.inputs[0]).add_(input(1));
    case Op::kBias:
      return to_overwrite(node.inputs[0]).add_(input(1).view(-1));
    case Op::kGelu:
      return at::gelu(input(0));
    case Op::kBlend:
      return input(1).lerp(input(0), input(2).sigmoid().view(1));
    case Op::kParameter:
      return parameters_.at(node.parameter).view(node.stack.sizes());
    case Op::kTranspose:
      return input(0).mT();
    case Op::kCompose: {
      Tensor both = like_.new_empty(node.stack.sizes());
      stacked_product(as_rows(input(0)), input(1), {node.stack.types * node.stack.in},
                      as_rows(both));
      return both;
    }
    case Op::kScale:
      return input(0).mul(input(1).mul(node.factor));
    case Op::kInput:
      break;
  }
  fail("layer: a program has one input");
}

Tensor Interpreter::to_overwrite(Value value) const {
  const bool is_own = value != Program::kInput && program_[value].op != Op::kTargets;
  return is_own && uses_[value] == 1 ? values_[value] : values_[value].clone();
}

StackedItems Interpreter::items_of(const Node& product) const {
  if (is_on_own_rows(program_, product)) return {row_counts_[product.inputs[0]]};
  return hop_->items(program_[product.inputs[0]].domain, product.domain);
}

EdgeRows Interpreter::edge_rows(Value value) const {
  if (value == kNoValue) return {};
  return {values_[value], hop_->rows_of_edges(program_[value].domain)};
}

EdgeScores Interpreter::scores_of(const Node& sum) const {
  return {.heads = sum.heads,
          .terms = {edge_rows(sum.inputs[3]), edge_rows(sum.inputs[4])},
          .keys = edge_rows(sum.inputs[1]),
          .queries = edge_rows(sum.inputs[2]),
          .slope = sum.factor};
}

Tensor Interpreter::weights_of(Value sum) const {
  const Node& node = program_[sum];
  if (node.weighting == Weighting::kSoftmax) return softmaxes_[sum];
  return hop_->mean_weights(mean_domain(node));
}

Tensor Interpreter::sum(Value value) {
  const Node& node = program_[value];
  const EdgeGroups targets = hop_->groups(Domain::kTargets);
  EdgeRows sums{like_.new_empty({hop_->size()[node.domain], node.width})};
  if (node.domain != Domain::kTargets) sums.rows = hop_->rows_of_edges(node.domain);
  if (node.weighting == Weighting::kSoftmax) {
    softmaxes_[value] =
        attend_edges(targets.starts, scores_of(node), edge_rows(node.inputs[0]), sums);
  } else {
    sum_edges(targets, weights_of(value), edge_rows(node.inputs[0]), sums);
  }
  return sums.matrix;
}

Tensor Interpreter::backward(const Tensor& d_result, std::span<const Tensor> d_parameters,
                             bool wants_input) {
  expect_rows("layer", "the gradient", d_result, row_counts_.back(), program_.nodes.back().width,
              at::kFloat);
  gradients_.resize(program_.size());
  wants_gradient_ = {wants_input};
  for (Value value = 1; value < program_.size(); ++value) {
    const Node& node = program_[value];
    wants_gradient_.push_back(node.op == Op::kParameter ||
                              std::ranges::any_of(node.inputs, [&](Value input) {
                                return input != kNoValue && wants_gradient_[input];
                              }));
    if (node.op == Op::kParameter) {
      gradients_[value] = d_parameters[node.parameter].view(node.stack.sizes());
    } else if (node.op == Op::kTranspose) {
      gradients_[value] = gradients_[node.inputs[0]].mT();
    } else if (node.domain == Domain::kWeights) {
      gradients_[value] = like_.new_zeros(node.stack.sizes());
    }
  }
  gradients_.back() = d_result;
  for (Value value = program_.size() - 1; value > 0; --value) {
    values_[value].reset();
    const Tensor d = std::move(gradients_[value]);
    if (wants_gradient_[value]) differentiate(value, d);
  }
  values_.clear();
  return std::move(gradients_[Program::kInput]);
}

Interpreter::Sink Interpreter::sink_of(Value value) {
  Tensor& rows = gradients_[value];
  const bool adds = rows.defined();
  if (!adds) rows = like_.new_empty({row_counts_[value], program_[value].width});
  return {rows, adds};
}

// A gradient that nothing will add to may be shared.
void Interpreter::pass_on(Value value, const Tensor& d) {
  if (!wants_gradient_[value]) return;
  if (uses_[value] == 1) {
    gradients_[value] = d;
    return;
  }
  const auto [rows, adds] = sink_of(value);
  adds ? rows.add_(d) : rows.copy_(d);
}

void Interpreter::differentiate(Value value, const Tensor& d) {
  const Node& node = program_[value];
  const Value first = node.inputs[0];
  const Value second = node.inputs[1];
  if (node.op == Op::kTargets) {
    const auto [rows, adds] = sink_of(first);
    (adds ? rows : rows.zero_()).narrow(0, 0, d.size(0)).add_(d);
  } else if (node.op == Op::kProduct) {
    const StackedItems items = items_of(node);
    stacked_weight_gradient(values_[first], d, items, gradients_[second]);
    if (!wants_gradient_[first]) return;
    // Its rows may then take the place of those that the product was the last to read.
    if (uses_[first] == 1) values_[first].reset();
    const auto [rows, adds] = sink_of(first);
    stacked_product(d, values_[second].mT(), items.reversed(), rows, adds);
  } else if (node.op == Op::kSum) {
    differentiate_sum(value, d);
  } else if (node.op == Op::kAdd) {
    pass_on(first, d);
    pass_on(second, d);
  } else if (node.op == Op::kBias) {
    pass_on(first, d);
    gradients_[second].add_(d.sum(0));
  } else if (node.op == Op::kGelu) {
    pass_on(first, at::gelu_backward(d, values_[first]));
  } else if (node.op == Op::kBlend) {
    const Tensor share = values_[node.inputs[2]].sigmoid().view(1);
    const Tensor rest = share.neg().add_(1);
    gradients_[node.inputs[2]].add_(
        values_[first].sub(values_[second]).mul_(d).sum().mul(share).mul_(rest));
    pass_on(first, d.mul(share));
    pass_on(second, d.mul(rest));
  } else {
    differentiate_weights(node, d);
  }
}

void Interpreter::differentiate_weights(const Node& node, const Tensor& d) {
  if (node.op != Op::kCompose && node.op != Op::kScale) return;
  const Tensor& first = values_[node.inputs[0]];
  const Tensor& second = values_[node.inputs[1]];
  const Tensor& d_first = gradients_[node.inputs[0]];
  const Tensor& d_second = gradients_[node.inputs[1]];
  if (node.op == Op::kScale) {
    d_first.addcmul_(d, second, node.factor);
    d_second.add_(d.mul(first).sum({2, 3}, true), node.factor);
    return;
  }
  const StackedItems items{node.stack.types * node.stack.in};
  stacked_weight_gradient(as_rows(first), as_rows(d), items, d_second);
  const Tensor d_rows = as_rows(d_first);
  stacked_product(as_rows(d), second.mT(), items, d_rows, true);
  if (!d_first.is_contiguous()) d_first.copy_(d_rows.view(d_first.sizes()));
}

void Interpreter::differentiate_sum(Value value, const Tensor& d) {
  const Node& node = program_[value];
  const auto [values, keys, queries, first_term, second_term] = node.inputs;
  const auto add_up = [&](Value to, const Tensor& weights, const EdgeRows& rows) {
    if (to == kNoValue || !wants_gradient_[to]) return;
    const auto [sums, adds] = sink_of(to);
    sum_edges(hop_->groups(program_[to].domain), weights, rows, {sums}, adds);
  };
  const Tensor weights = weights_of(value);
  const EdgeRows d_sums{d, hop_->rows_of_edges(node.domain)};
  if (node.weighting == Weighting::kSoftmax) {
    const Tensor d_scores = edge_score_gradient(
        hop_->groups(Domain::kTargets).starts, scores_of(node), weights, edge_rows(values),
        node.domain == Domain::kTargets ? EdgeRows{d} : d_sums);
    if (uses_[values] == 1) values_[values].reset();
    add_up(first_term, {}, {d_scores});
    add_up(second_term, {}, {d_scores});
    add_up(keys, d_scores, edge_rows(queries));
    if (queries != kNoValue && uses_[queries] == 1) values_[queries].reset();
    add_up(queries, d_scores, edge_rows(keys));
    if (keys != kNoValue && uses_[keys] == 1) values_[keys].reset();
  }
  add_up(values, weights, d_sums);
  softmaxes_[value].reset();
}

}  // namespace headrace::graph
