#include "tasks/graph/network/ir.h"

#include <fmt/ranges.h>

#include "base/error.h"

namespace headrace::graph {

Program::Program(int64_t input_width) { append_rows(Op::kInput, Domain::kNodes, input_width, {}); }

std::vector<int> Program::count_uses() const {
  std::vector<int> uses(nodes.size());
  for (const Node& node : nodes) {
    for (const Value input : node.inputs) {
      if (input != kNoValue) ++uses[input];
    }
  }
  return uses;
}

std::string Program::describe() const {
  constexpr std::array kOps = {"input", "targets", "product",   "sum",       "add",     "bias",
                               "gelu",  "blend",   "parameter", "transpose", "compose", "scale"};
  constexpr std::array kDomains = {"nodes", "targets", "edges", "source pairs", "target pairs"};
  std::string text;
  for (Value value = 0; const Node& node : nodes) {
    std::vector<Value> inputs(node.inputs.begin(), node.inputs.end());
    std::erase(inputs, kNoValue);
    text += fmt::format(
        "{} = {}({}): {}\n", value++, kOps.at(static_cast<size_t>(node.op)),
        fmt::join(inputs, ", "),
        node.domain == Domain::kWeights
            ? fmt::format("{}", node.stack.sizes())
            : fmt::format("[{}, {}]", kDomains.at(static_cast<size_t>(node.domain)), node.width));
  }
  return text;
}

Value Program::append(const Node& node) {
  nodes.push_back(node);
  return size() - 1;
}

Value Program::append_rows(Op op, Domain domain, int64_t width,
                           std::initializer_list<Value> inputs) {
  Node node{.op = op, .domain = domain, .width = width};
  std::ranges::copy(inputs, node.inputs.begin());
  return append(node);
}

Value Program::append_weights(Op op, const StackShape& shape, std::initializer_list<Value> inputs) {
  Node node{.op = op, .stack = shape};
  std::ranges::copy(inputs, node.inputs.begin());
  return append(node);
}

Value Program::targets(Value rows) {
  return append_rows(Op::kTargets, Domain::kTargets, nodes[rows].width, {rows});
}

Value Program::product(Value rows, Value weights) {
  const StackShape stack = nodes[weights].stack;
  HEADRACE_CHECK(nodes[rows].width == stack.blocks * stack.in,
                 "product: expected rows of width {}, got {}", stack.blocks * stack.in,
                 nodes[rows].width);
  return append_rows(Op::kProduct, nodes[rows].domain, stack.blocks * stack.out, {rows, weights});
}

Value Program::on_edges(Value rows, Value weights) {
  const Value result = product(rows, weights);
  nodes[result].domain = Domain::kEdges;
  return result;
}

Value Program::mean(Value values, Weighting weighting) {
  const Value sum = append_rows(Op::kSum, Domain::kTargets, nodes[values].width, {values});
  nodes[sum].weighting = weighting;
  return sum;
}

Value Program::attend(const Attention& attention, Value values) {
  const Value sum = mean(values, Weighting::kSoftmax);
  nodes[sum].inputs = {values, attention.keys, attention.queries, attention.terms[0],
                       attention.terms[1]};
  nodes[sum].heads = attention.heads;
  nodes[sum].factor = attention.slope;
  return sum;
}

void Program::expect_alike(Value a, Value b) const {
  HEADRACE_CHECK(nodes[a].domain == nodes[b].domain && nodes[a].domain != Domain::kEdges &&
                     nodes[a].width == nodes[b].width,
                 "add: expected rows of one width, both of the nodes or both of the targets");
}

Value Program::add(Value a, Value b) {
  expect_alike(a, b);
  return append_rows(Op::kAdd, nodes[a].domain, nodes[a].width, {a, b});
}

Value Program::biased(Value rows, Value bias) {
  return append_rows(Op::kBias, nodes[rows].domain, nodes[rows].width, {rows, bias});
}

Value Program::gelu(Value rows) {
  return append_rows(Op::kGelu, nodes[rows].domain, nodes[rows].width, {rows});
}

Value Program::blend(Value fresh, Value old, Value gate) {
  expect_alike(fresh, old);
  return append_rows(Op::kBlend, nodes[fresh].domain, nodes[fresh].width, {fresh, old, gate});
}

Value Program::parameter(int32_t index, const StackShape& shape) {
  return append({.op = Op::kParameter, .stack = shape, .parameter = index});
}

Value Program::transposed(Value weights) {
  StackShape stack = nodes[weights].stack;
  std::swap(stack.in, stack.out);
  return append_weights(Op::kTranspose, stack, {weights});
}

Value Program::composed(Value first, Value second) {
  StackShape stack = nodes[first].stack;
  stack.out = nodes[second].stack.blocks * nodes[second].stack.out;
  return append_weights(Op::kCompose, stack, {first, second});
}

Value Program::scaled(Value weights, Value factors, float constant) {
  const Value result = append_weights(Op::kScale, nodes[weights].stack, {weights, factors});
  nodes[result].factor = constant;
  return result;
}

}  // namespace headrace::graph
