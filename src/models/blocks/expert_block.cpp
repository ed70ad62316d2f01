#include "models/blocks/expert_block.h"

#include <bit>

#include "base/error.h"
#include "base/sizes.h"
#include "ops/nn/norm.h"

namespace headrace {

namespace {

// They follow those of every mixture.
enum OwnEdge : uint8_t { kProjected = kMixtureEdges, kGateGradient, kExpertGradient, kOutcome };

}  // namespace

// The items of some neighbouring experts, counted from 0.
struct ExpertBlock::Run {
  std::vector<Segment> segments;
  RowMap map;
  Tensor order;
  Tensor saved;

  int64_t items() const { return segments.back().end; }
};

std::vector<ParameterId> ExpertBlock::Expert::parameters() const {
  std::vector<ParameterId> ids;
  for (const Projection& projection : in) {
    ids.insert(ids.end(), {projection.ids.weight, projection.ids.bias, projection.ids.scales});
  }
  ids.insert(ids.end(), {out.weight, out.bias, out.scales});
  std::erase(ids, kNoParameter);
  return ids;
}

int64_t ExpertBlock::projected_width() const {
  int64_t width = 0;
  for (const Projection& projection : spec_.experts[0].in) width += projection.width;
  return width;
}

std::vector<Edge> ExpertBlock::edges() const {
  using enum Edge::Life;
  using enum Edge::Pooling;
  const int64_t chosen = shape().chosen;
  return {{"experts' input", spec_.hidden, false, kPassing, kSpread},
          {"routes", 2 * chosen, true, kKept, kSpread},  // As ops/nn/routing.h has them.
          // Forward, the output so far. Backward, the gradient of the experts' input.
          {"experts' sum", spec_.hidden, true, kPassing, kSummed},
          // A row for each pair of a token and its expert, in sorted order.
          {"projected", chosen * projected_width(), false, kSaved, kLocal},
          {"gates' gradient", chosen, true, kPassing, kSummed},
          // If the merge is to leave the experts another gradient than that of the hidden vectors.
          {"experts' gradient", spec_.hidden, false, kPassing, kSpread},
          // The finished sum, if the merge's backward pass needs it.
          {"outcome", spec_.hidden, false, kKept}};
}

std::vector<Call> ExpertBlock::calls(const Split& split) const {
  using enum Access;
  std::vector<Call> calls = {{.kind = Call::Kind::kRoute,
                              .parameters = parameters(),
                              .forward = {{EdgeUse::kInput},
                                          {kExpertInput, kWrite},
                                          {kRoutes, kWrite},
                                          {kExpertSum, kWrite}},
                              .backward = {{EdgeUse::kInput},
                                           {kExpertInput},
                                           {kRoutes},
                                           {kExpertSum},
                                           {kGateGradient},
                                           {EdgeUse::kGradient, kUpdate}}}};

  // The experts touch neither the stage's input nor its output, which may be on disk.
  const bool hands_on_gradient = spec_.shared || split.pools_rows;
  const auto group = static_cast<int32_t>(std::bit_floor(static_cast<uint64_t>(
      split.single_experts ? 1 : std::max<int64_t>(4 * spec_.hidden / inner_width(), 1))));
  const int32_t end = std::min(split.end_expert, shape().experts);
  for (int32_t first = split.first_expert; first < end; first = calls.back().end_expert) {
    Call& call = calls.emplace_back(
        Call{.kind = Call::Kind::kExperts,
             .first_expert = first,
             .end_expert = std::min((first / group + 1) * group, end),
             .forward = {{kExpertInput},
                         {kRoutes},
                         {kExpertSum, kUpdate},
                         {kProjected, first == split.first_expert ? kWrite : kUpdate, true}},
             .backward = {{kExpertInput},
                          {kRoutes},
                          {kExpertSum, kUpdate},
                          {kProjected},
                          {kGateGradient, kUpdate},
                          {hands_on_gradient ? int32_t{kExpertGradient} : EdgeUse::kGradient}}});
    for (int32_t expert = first; expert < call.end_expert; ++expert) {
      std::ranges::copy(expert_parameters(expert), std::back_inserter(call.parameters));
    }
  }
  calls.push_back(merge_call(hands_on_gradient));
  return calls;
}

Call ExpertBlock::merge_call(bool hands_on_gradient) const {
  using enum Access;
  Call call{.kind = Call::Kind::kMerge,
            .parameters = {spec_.norm.weight, spec_.norm.bias},
            .forward = {{kExpertSum}, {EdgeUse::kOutput, kWrite}},
            .backward = {{EdgeUse::kInput},
                         {kExpertInput, kWrite},
                         {kExpertSum, kWrite},
                         {kGateGradient, kWrite}}};
  if (hands_on_gradient) {
    call.backward.push_back({kExpertGradient, kWrite});
    call.backward.push_back({EdgeUse::kGradient, spec_.shared ? kUpdate : kRead});
  }
  if (spec_.shared) {
    for (const AffineIds own : spec_.shared->parameters()) {
      if (own.weight == spec_.norm.weight) continue;
      call.parameters.insert(call.parameters.end(), {own.weight, own.bias, own.scales});
    }
    call.forward.push_back({EdgeUse::kInput});
    if (spec_.shared->needs_sum()) {
      call.forward.push_back({kOutcome, kWrite, true});
      call.backward.push_back({kOutcome});
    }
  }
  std::erase(call.parameters, kNoParameter);
  return call;
}

// Sizes and costs.

int64_t ExpertBlock::forward_workspace_bytes(int64_t tokens, const Method& method) const {
  constexpr int64_t kItemBytes = 64;  // Its indices and its gate, and sorting them.
  const int64_t size = size_of(method.precision);
  const int64_t hidden = spec_.hidden;
  const int64_t routing =
      tokens * (int64_t{shape().experts} * 4 * 4 +
                (spec_.router_norm.weight != kNoParameter ? 2 * hidden * size : 0)) +
      norm_workspace_bytes(tokens, hidden) +
      std::max(typed_product_workspace_bytes(tokens, shape().experts, hidden, method),
               method.reference_bytes(tokens * hidden));
  const bool widens =
      method.references || (method.on_gpu && spec_.activation == Activation::kClampedSwiGlu);
  const int64_t computing =
      tokens * (projected_width() + inner_width()) * size +
      std::max({typed_product_workspace_bytes(tokens, spec_.experts[0].in[0].width, hidden, method),
                typed_product_workspace_bytes(tokens, hidden, inner_width(), method),
                widens ? tokens * projected_width() * 4 * 6 : 0});
  const int64_t merging = spec_.shared ? spec_.shared->workspace_bytes(tokens, method, false) : 0;
  return tokens * shape().chosen * kItemBytes + std::max({routing, computing, merging});
}

int64_t ExpertBlock::workspace_bytes(int64_t tokens, const Method& method) const {
  const auto more = [&](int64_t out, int64_t in) {
    return typed_backward_workspace_bytes(tokens, out, in, method) -
           typed_product_workspace_bytes(tokens, out, in, method);
  };
  const int64_t merging = spec_.shared ? spec_.shared->workspace_bytes(tokens, method, true) : 0;
  return std::max(merging,
                  forward_workspace_bytes(tokens, method) +
                      tokens * (projected_width() + inner_width()) * size_of(method.precision) +
                      std::max(more(spec_.experts[0].in[0].width, spec_.hidden),
                               more(spec_.hidden, inner_width())));
}

BlockWork ExpertBlock::work_of(const Call& call, const Rows& rows) const {
  const int64_t hidden = spec_.hidden;
  const double products = rows.adapter_rank == 0 ? 2 : 1;  // In the backward pass, for each.
  const Work sweep = Work::sweep(rows.tokens * hidden * 3);
  if (call.kind == Call::Kind::kMerge) {
    const BlockWork shared = spec_.shared ? spec_.shared->work(rows) : BlockWork();
    return {.forward = sweep + shared.forward, .backward = sweep * 2 + shared.backward};
  }
  if (call.kind == Call::Kind::kRoute) {
    const Work scoring = Work::product(rows.tokens, shape().experts, hidden);
    const Work choosing = Work::sweep(rows.tokens * shape().experts * 4, 6);
    return {.forward = sweep * 2 + scoring + choosing,
            .backward = sweep * 3 + scoring * (1 + products) + choosing};
  }
  // With fewer items than experts, only that share of the experts has one.
  const int64_t each = ceil_div(rows.tokens * shape().chosen, shape().experts);
  const double busy =
      static_cast<double>(rows.tokens * shape().chosen * (call.end_expert - call.first_expert)) /
      static_cast<double>(each * shape().experts);
  Work in;
  for (const Projection& projection : spec_.experts[0].in) {
    in += Work::product(each, projection.width, hidden);
  }
  const Work out = Work::product(each, hidden, inner_width());
  const Work moving = Work::sweep(each * (8 * hidden + projected_width() + inner_width()), 4);
  return {(in + out + moving) * busy, in * busy, ((in + out) * products + moving * 3) * busy};
}

BlockWork ExpertBlock::work(const Rows& rows) const {
  BlockWork sum;
  for (const Call& call : calls({})) {
    const BlockWork own = work_of(call, rows);
    sum = {sum.forward + own.forward, sum.recompute + own.recompute, sum.backward + own.backward};
  }
  return sum;
}

// The arithmetic.

TypedWeights ExpertBlock::in_weights(const Weights& weights, size_t index) const {
  return [this, &weights, index](int32_t type) { return weights[experts()[type].in[index].ids]; };
}

TypedWeights ExpertBlock::out_weights(const Weights& weights) const {
  return [this, &weights](int32_t type) { return weights[experts()[type].out]; };
}

Tensor ExpertBlock::logits_of(const Weights& weights, const Tensor& normed) const {
  Tensor logits = new_rows(normed, shape().experts, DType::kF32);
  linear(normed, weights[spec_.router], logits);
  return spec_.logit_scale == 1 ? logits : logits.mul_(spec_.logit_scale);
}

Tensor ExpertBlock::router_input(const Weights& weights, const Tensor& input,
                                 const Routed& routed) const {
  if (spec_.router_norm.weight == kNoParameter) return routed[kExpertInput];
  return norm(input, weights[spec_.router_norm], spec_.form);
}

void ExpertBlock::route(const Weights& weights, const Tensor& input, const Routed& routed) const {
  norm(input, weights[spec_.norm], spec_.form, routed[kExpertInput]);
  choose_routes(shape(), logits_of(weights, router_input(weights, input, routed)), routed[kRoutes],
                weights[spec_.gate_scales]);
  if (spec_.shared) {
    routed[kExpertSum].zero_();
  } else {
    move_rows(input, {}, routed[kExpertSum]);
  }
}

void ExpertBlock::route_backward(const Weights& weights, const Tensor& input, const Routed& routed,
                                 const Tensor& d_hidden) const {
  const Tensor normed = router_input(weights, input, routed);
  const Tensor logits = logits_of(weights, normed);
  routes_backward(shape(), logits, routed[kRoutes], routed[kGateGradient],
                  weights[spec_.gate_scales]);
  if (spec_.logit_scale != 1) logits.mul_(spec_.logit_scale);
  const LinearBackward router(logits.to(d_hidden.scalar_type()), weights[spec_.router]);
  router.to_weights(normed);
  const bool shares_norm = spec_.router_norm.weight == kNoParameter;
  if (shares_norm) router.to_input(routed[kExpertSum], routed[kExpertSum]);
  norm_backward(input, weights[spec_.norm], spec_.form, routed[kExpertSum], d_hidden, d_hidden);
  if (shares_norm) return;
  router.to_input(routed[kExpertSum]);
  norm_backward(input, weights[spec_.router_norm], spec_.form, routed[kExpertSum], d_hidden,
                d_hidden);
}

// A run has no more items than there are tokens, which bounds its temporaries.
std::vector<ExpertBlock::Run> ExpertBlock::runs_in(const Call& call, const Routed& routed) const {
  SortedItems sorted = sort_routes(shape(), routed[kRoutes].cpu());
  std::erase_if(sorted.segments, [&](const Segment& own) {
    return own.type < call.first_expert || own.type >= call.end_expert;
  });
  const Tensor& saved = routed[kProjected];
  std::vector<Run> runs;
  for (const std::span<const Segment> segments :
       runs_of(sorted.segments, routed[kRoutes].size(0))) {
    const Segment all{0, segments.front().begin, segments.back().end};
    Run& run = runs.emplace_back();
    for (const Segment& own : segments) {
      run.segments.push_back({own.type, own.begin - all.begin, own.end - all.begin});
    }
    run.order =
        to_tensor(std::span(sorted.order).subspan(all.begin, all.size()), routed[kRoutes].device());
    run.map = map_routes(shape(), routed[kRoutes], run.order);
    if (saved.defined()) run.saved = all.of(saved.view({-1, projected_width()}));
  }
  return runs;
}

Tensor ExpertBlock::project(const Weights& weights, const Tensor& normed, const Run& run) const {
  Tensor projected =
      run.saved.defined() ? run.saved : normed.new_empty({run.items(), projected_width()});
  const std::vector<Projection>& in = spec_.experts[0].in;
  for (size_t i = 0, column = 0; i < in.size(); column += in[i++].width) {
    typed_product(normed, run.segments, {.gather = run.map.gather}, in_weights(weights, i),
                  projected.narrow(1, static_cast<int64_t>(column), in[i].width));
  }
  return projected;
}

void ExpertBlock::forward_run(const Weights& weights, const Tensor& normed, const Run& run,
                              const Tensor& out) const {
  typed_product(activate(spec_.activation, project(weights, normed, run), spec_.clamping),
                run.segments, {{}, run.map.scatter, run.map.scales}, out_weights(weights), out);
}

// Two jobs, however many the experts.
void ExpertBlock::forward_routed(const Operands& in, const Tensor& output) const {
  std::vector<ProductPart> ins;
  std::vector<ProductPart> outs;
  ins.reserve(in.routed_segments.size() * experts()[0].in.size());
  outs.reserve(in.routed_segments.size());
  for (const auto& [type, begin, end] : in.routed_segments) {
    add_parts(experts()[type].in, in.weights, {begin, end}, ins);
    outs.push_back({in.weights[experts()[type].out], 0, spec_.hidden, {begin, end}});
  }
  const Tensor rows = new_rows(output, spec_.hidden, to_matrix(in.edges[kExpertInput]).dtype);
  move_rows(in.edges[kExpertInput], {.gather = in.routed_rows}, rows);
  const Tensor projected = new_rows(rows, projected_width());
  linear_together(rows, ins, projected);
  linear_together(activate(spec_.activation, projected, spec_.clamping), outs, output);
}

void ExpertBlock::backward_run(const Weights& weights, const Routed& routed, const Run& run,
                               const Tensor& d_hidden) const {
  const Tensor projected =
      run.saved.defined() ? run.saved : project(weights, routed[kExpertInput], run);
  const Tensor d_inner = new_rows(projected, inner_width());
  const Tensor d_gates = run.map.scales.new_empty({run.items()});
  typed_product_backward(activate(spec_.activation, projected, spec_.clamping), run.segments,
                         {{}, run.map.scatter, run.map.scales}, out_weights(weights), d_hidden,
                         d_inner, d_gates);
  routed[kGateGradient].view(-1).index_copy_(0, run.order, d_gates);
  const Tensor d_projected =
      activate_backward(spec_.activation, projected, d_inner, spec_.clamping);
  const std::vector<Projection>& in = spec_.experts[0].in;
  for (size_t i = 0, column = 0; i < in.size(); column += in[i++].width) {
    typed_product_backward(
        routed[kExpertInput], run.segments, {.gather = run.map.gather}, in_weights(weights, i),
        d_projected.narrow(1, static_cast<int64_t>(column), in[i].width), routed[kExpertSum]);
  }
}

void ExpertBlock::forward(const Operands& in, const Tensor& output) const {
  const Routed& routed = in.edges;
  if (in.call.kind == Call::Kind::kRoute) {
    route(in.weights, in.input, routed);
  } else if (in.routed_rows.defined()) {
    forward_routed(in, output);
  } else if (in.call.kind == Call::Kind::kExperts) {
    for (const Run& run : runs_in(in.call, routed)) {
      forward_run(in.weights, routed[kExpertInput], run, routed[kExpertSum]);
    }
  } else if (spec_.shared) {
    if (routed[kOutcome].defined()) routed[kOutcome].copy_(routed[kExpertSum]);
    spec_.shared->forward(in.weights, in.input, routed[kExpertSum], output);
  } else {
    move_rows(routed[kExpertSum], {}, output);
  }
}

void ExpertBlock::backward(const Operands& in, const Tensor& d_hidden) const {
  const Routed& routed = in.edges;
  const Tensor& d_output = routed[kExpertGradient];
  if (in.call.kind == Call::Kind::kMerge) {
    norm(in.input, in.weights[spec_.norm], spec_.form, routed[kExpertInput]);
    routed[kExpertSum].zero_();
    routed[kGateGradient].zero_();
    if (spec_.shared) {
      spec_.shared->backward(in.weights, in.input, routed[kOutcome], d_hidden, d_output);
    } else if (d_output.defined()) {
      d_output.copy_(d_hidden);
    }
  } else if (in.call.kind == Call::Kind::kExperts) {
    for (const Run& run : runs_in(in.call, routed)) {
      backward_run(in.weights, routed, run, d_output.defined() ? d_output : d_hidden);
    }
  } else {
    route_backward(in.weights, in.input, routed, d_hidden);
  }
}

}  // namespace headrace
