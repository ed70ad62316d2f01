#include "models/blocks/head.h"

#include <ranges>

#include "base/sizes.h"
#include "ops/linear/linear.h"
#include "ops/linear/product.h"
#include "ops/linear/quantised.h"
#include "ops/nn/activation.h"

namespace headrace {
namespace {

// Tiles have round sizes, and rows that far apart would all share one set of the cache.
int64_t padded_width(const Tile& tile) { return round_up(tile.rows, 64) + 32; }

}  // namespace

Head::Head(const Spec& spec, Tiles table)
    : Stage("head", {spec.norm}, std::move(table)), spec_(spec) {
  for (const Projection& projection : spec.to_state) add_parameters(projection.ids);
}

std::vector<Edge> Head::edges() const {
  return {{"head totals", kSoftmaxTotals, true, Edge::Life::kPassing},
          {"head gradient", spec_.hidden, true, Edge::Life::kPassing}};
}

std::vector<Call> Head::calls(const Split& split) const {
  using enum Access;
  std::vector<Call> calls;
  if (split.whole_head) {
    calls.emplace_back(call_with(table())).forward = {{EdgeUse::kInput},
                                                      {EdgeUse::kGradient, kWrite, true}};
    return calls;
  }
  for (const Tile& tile : table()) {
    Call& call = calls.emplace_back(call_with({tile}));
    call.forward = {{EdgeUse::kInput}, {kTotals, calls.size() == 1 ? kWrite : kUpdate}};
    call.backward = {{EdgeUse::kInput},
                     {kTotals},
                     {kNormedGradient, calls.size() == table().size() ? kWrite : kUpdate}};
  }
  calls.front().backward.push_back({EdgeUse::kGradient, kWrite});
  return calls;
}

int64_t Head::workspace_bytes(int64_t rows, std::span<const Tile> tiles,
                              const Method& method) const {
  int64_t row_bytes = spec_.hidden * (2 * size_of(method.precision) + 4) + 64;
  if (method.adapter_rank > 0) row_bytes += spec_.hidden * 4;
  for (const Tile& tile : tiles) row_bytes += padded_width(tile) * 4;
  return rows * row_bytes + norm_workspace_bytes(rows, spec_.hidden) +
         std::max(method.references
                      ? product_workspace_bytes(rows, tiles[0].rows, spec_.hidden, method)
                      : widening_bytes(tiles[0].rows, spec_.hidden, method),
                  method.reference_bytes(rows * std::max(tiles[0].rows, spec_.hidden)));
}

Work Head::work(int64_t targets, std::span<const Tile> tiles, const HeadPass& pass) const {
  const int64_t chunks = ceil_div(targets, pass.chunk_rows);
  const int64_t rows = targets / chunks;
  Work chunk = Work::sweep(rows * spec_.hidden * 4, 4);
  for (const Tile& tile : tiles) {
    const Work product = Work::product(rows, tile.rows, spec_.hidden);
    const Work softmax = Work::sweep(rows * tile.rows * 2);
    chunk += product;
    if (pass.score) chunk += softmax;
    if (pass.backward) chunk += softmax + product * (pass.is_frozen ? 1 : 2);
  }
  return chunk * static_cast<double>(chunks);
}

void Head::project(const Weight& tile, const Tensor& normed, const Tensor& out) const {
  linear(normed, {tile}, out);
  if (spec_.cap > 0) apply_curve({Curve::kCap, spec_.cap}, {out}, out);
}

void Head::logits(const Weights& weights, const Tensor& input, const Tensor& out) const {
  std::vector<ProductPart> parts;
  for (const Tile& tile : table()) {
    if (weights.has(tile.id)) parts.push_back({{weights[tile.id]}, tile.first_id, tile.rows});
  }
  linear_together(norm(input, weights[spec_.norm], spec_.form), parts, out);
  for (size_t i = 0; spec_.cap > 0 && i < parts.size(); ++i) {
    const Tensor own = columns_of(out, parts[i].column, parts[i].width);
    apply_curve({Curve::kCap, spec_.cap}, {own}, own);
  }
}

Tensor Head::state(const Weights& weights, const Tensor& input) const {
  Tensor normed = norm(input, weights[spec_.norm], spec_.form);
  if (spec_.to_state.empty()) return normed;
  std::vector<ProductPart> parts;
  add_parts(spec_.to_state, weights, {}, parts);
  Tensor state = new_rows(input, parts.back().column + parts.back().width);
  linear_together(normed, parts, state);
  return state;
}

Tensor Head::run(const Weights& weights, const Tensor& input, const Targets& targets,
                 const HeadPass& pass) const {
  if (pass.backward && weights.has(table().front().id)) pass.d_hidden.zero_();
  Tensor total = input.new_zeros({}, at::kDouble);
  const int64_t count = targets.rows.numel();
  const int64_t chunks = ceil_div(count, pass.chunk_rows);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const auto part = [&](const Tensor& all) {
      return all.slice(0, count * chunk / chunks, count * (chunk + 1) / chunks);
    };
    const Targets own{part(targets.rows), part(targets.ids),
                      targets.scales.defined() ? part(targets.scales).unsqueeze(1) : Tensor()};
    const auto carried = [&](const Tensor& all, int64_t width) {
      return all.defined() ? part(all) : new_rows(own.rows, width, DType::kF32);
    };
    HeadPass step = pass;
    step.totals = carried(pass.totals, kSoftmaxTotals);
    if (pass.backward) step.d_normed = carried(pass.d_normed, spec_.hidden);
    run_chunk(weights, input, own, step);
    if (pass.score && weights.has(table().back().id)) total.add_(losses_of(step.totals).sum());
  }
  return total;
}

void Head::run_chunk(const Weights& weights, const Tensor& input, const Targets& targets,
                     const HeadPass& pass) const {
  const Tensor rows = input.index_select(0, targets.rows);
  const Tensor normed = norm(rows, weights[spec_.norm], spec_.form);
  std::vector<std::pair<ParameterId, LogitTile>> kept;
  for (const Tile& tile : table()) {
    if (!weights.has(tile.id)) continue;
    const LogitTile logits{new_rows(rows, padded_width(tile), DType::kF32).narrow(1, 0, tile.rows),
                           tile.first_id, spec_.cap};
    project(weights[tile.id], normed, logits.logits);
    if (pass.score) add_to_softmax_totals(logits, targets.ids, pass.totals);
    if (pass.backward) kept.emplace_back(tile.id, logits);
  }
  // A row's gradients are linear in its factor, so that need not touch the logits.
  const bool scales = pass.backward && targets.scales.defined();
  if (scales) normed.mul_(targets.scales);
  for (const auto& [id, logits] : kept | std::views::reverse) {
    const Tensor d_logits =
        softmax_gradient(logits, targets.ids, pass.totals, input.scalar_type(), pass.scale);
    const LinearBackward backward(d_logits, {weights[id]});
    backward.to_input(pass.d_normed, id == table().back().id ? Tensor() : pass.d_normed);
    backward.to_weights(normed);
  }
  if (!pass.backward || !weights.has(table().front().id)) return;
  if (scales) pass.d_normed.mul_(targets.scales);
  const Tensor& d_rows = normed;
  norm_backward(rows, weights[spec_.norm], spec_.form, pass.d_normed, d_rows);
  pass.d_hidden.index_copy_(0, targets.rows, d_rows);
}

}  // namespace headrace
