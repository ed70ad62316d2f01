#include "plan/serving/serving_memory.h"

#include <numeric>
#include <ranges>

#include "ops/linear/quantised.h"
#include "plan/serving/host_share.h"
#include "runtime/encoder_pass.h"

namespace headrace {

ServingMemory::ServingMemory(const ServingPlan& plan, const Model& model, const Hardware& hardware)
    : plan_(plan), model_(model), hardware_(hardware) {
  const bool on_gpu = hardware.device.is_gpu;
  const bool references = hardware.device.runs_references;
  method_ = {plan.precision, on_gpu, references, model.adapter_rank(),
             (on_gpu || references || plan.precision == DType::kF32) && model.has_quantised()};
}

int64_t ServingMemory::block_bytes(const Block& block, int64_t rows, const Method& method) const {
  // A mixture holds its experts' input, their sum and their products.
  int64_t row_bytes = model_.hidden * (size_of(plan_.precision) + 8);
  if (!block.router()) {
    row_bytes = 0;
    for (const Edge& edge : block.edges()) {
      row_bytes += edge.width * size_of(edge.dtype(plan_.precision));
    }
  }
  return block.forward_workspace_bytes(rows, method) + rows * row_bytes;
}

int64_t ServingMemory::workspace_bytes() const {
  int64_t peak = model_.head ? step_bytes() : 0;
  for (const Encoder& encoder : model_.encoders) {
    if (plan_.media_rows == 0) continue;
    peak = std::max(peak, encoding_workspace_bytes(model_, encoder, encoder.end_stage,
                                                   plan_.media_rows, method_));
  }
  return peak + (model_.prequantised_format != WeightFormat::kPlain ? kRoundedBytes : 0);
}

int64_t ServingMemory::step_bytes() const {
  const int64_t tokens = plan_.step_tokens;
  int64_t peak = model_.head->workspace_bytes(plan_.logit_rows(),
                                              std::span(model_.head->table()).first(1), method_) +
                 2 * state_bytes();
  for (const std::unique_ptr<const Block>& block :
       model_.blocks | std::views::drop(model_.first_text_stage())) {
    int64_t bytes = block_bytes(*block, tokens, method_);
    if (const std::optional<CacheShape> shape = block->encoder_cache_shape()) {
      bytes += paged_attention_workspace_bytes(tokens, plan_.cache.encoder_blocks * kBlockTokens,
                                               *shape, method_);
    }
    if (const std::optional<CacheShape> shape = block->cache_shape()) {
      const int64_t held =
          block->window() > 0 ? block->window() + tokens + 2 * kBlockTokens : INT64_MAX;
      bytes += paged_attention_workspace_bytes(tokens, std::min(plan_.context_tokens, held), *shape,
                                               method_);
    }
    peak = std::max(peak, bytes);
  }
  if (method_.on_gpu) peak += peak / 8;
  const int64_t tables = std::ssize(plan_.cache.groups) * plan_.logit_rows() *
                         ceil_div(plan_.context_tokens, kBlockTokens) * 4;
  int64_t width = model_.hidden;
  for (const RowForm& bypass : model_.bypasses) {
    width += bypass.rows == RowKind::kTokens ? bypass.width : 0;
  }
  // Layers that borrow their cache have a second context, of the rows that need logits.
  const bool borrows = std::ranges::any_of(model_.blocks, &Block::borrows_cache);
  return peak + (tokens + plan_.logit_rows()) * width * size_of(plan_.precision) +
         tables * (borrows ? 2 : 1) +
         context_bytes(model_.ropes, tokens + (borrows ? plan_.logit_rows() : 0)) +
         (hardware_.shares_memory() ? 0 : logit_bytes()) + kMiB;
}

int64_t ServingMemory::host_workspace_bytes() const {
  Method method = method_;
  method.on_gpu = false;
  const int64_t rows = std::min(plan_.host_rows, plan_.sequences);
  int64_t peak = 0;
  for (const std::unique_ptr<const Block>& block :
       model_.blocks | std::views::drop(model_.first_text_stage())) {
    if (rows > 0 && block->is_row_wise()) {
      peak = std::max(peak, block_bytes(*block, rows, method) + kMiB);
    }
  }
  return peak;
}

int64_t ServingMemory::loading_bytes() const {
  int64_t most = 0;
  for (ParameterId id = 0; id < std::ssize(plan_.parameters); ++id) {
    const Parameter& parameter = model_.parameters[id];
    const Entry& source = plan_.entries[plan_.parameters[id].source];
    if (plan_.parameters[id].is_packed && parameter.is_quantised()) {
      most = std::max(most, source.bytes);
    }
    if (!parameter.is_stored_as_used(plan_.precision)) most = std::max(most, 2 * source.part_bytes);
  }
  return most + kMiB;
}

int64_t ServingMemory::engine_bytes() const {
  const int64_t samplers = std::min<int64_t>(hardware_.host.threads, plan_.sequences);
  const int64_t slots =
      plan_.cache.slots(plan_.pool) + (plan_.ram_pool ? plan_.cache.slots(*plan_.ram_pool) : 0);
  return logit_bytes() + samplers * model_.vocabulary * 16 +
         plan_.sequences * (plan_.context_tokens * 10 + model_.vocabulary / 8) +
         slots * kBlockIndexBytes + hand_over_of(plan_, model_).bytes() + 2 * state_bytes() +
         (plan_.draft_rows > 0 ? kMiB : 0);
}

}  // namespace headrace
