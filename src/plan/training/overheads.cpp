#include "plan/training/overheads.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/sizes.h"
#include "kernels/cpu/kernels.h"
#include "plan/training/schedule.h"
#include "runtime/encoder_pass.h"

namespace headrace {
namespace {

// Code that is paged in later, stacks, the progress display, and the rounding of each region to
// huge pages.
constexpr int64_t kMarginBytes = 8 * kMiB;
// A use in the schedule with its booking, and a part in the Store and the page table.
constexpr int64_t kUseBytes = 80;
constexpr int64_t kPartBytes = 160;
// Its entries with their names, and its part of a checkpoint's manifest. Only experts are so many.
constexpr int64_t kExpertTensorBytes = 3 * kKiB;
// cuBLAS and ATen load a kernel when it is first used, and the driver keeps a copy in RAM.
constexpr int64_t kGpuLibraryBytes = 384 * kMiB;
// torch keeps tensors of under a megabyte in blocks of their own, and rounds each block up.
constexpr int64_t kSmallTensorBytes = 64 * kMiB;
// Gloo's threads, with the segments that they reduce through.
constexpr int64_t kCollectiveBytes = 24 * kMiB;

int64_t largest_slice(const Model& model, const Layout& layout) {
  int64_t largest = 0;
  for (const ParameterId id : layout.trained_ids) {
    if (layout.parameters[id].copies > 0) largest = std::max(largest, model.parameters[id].size());
  }
  return std::min(largest, layout.slice_values);
}

int64_t update_bytes(const Model& model, const Layout& layout) {
  if (!layout.shape.references) return 0;
  return layout.shape.method().reference_bytes(2 * largest_slice(model, layout));
}

// What a SplitContext holds in the backward pass: q, k and v with their gradients, the output with
// its own, and two matrices on their way. The rank with the most heads counts.
int64_t split_attention_bytes(const CacheShape& heads, const StepShape& shape) {
  const HeadShares shares(heads.heads, heads.kv_heads, shape.ranks.sequence);
  const int64_t keys = ceil_div(shares.key_heads, shares.ranks);
  const int64_t queries = keys * shares.queries_per_key;
  const int64_t tokens = shape.micro_batch_tokens() * shares.ranks;
  const int64_t whole = tokens * 4 * (queries + keys) * heads.head_dim;
  const int64_t moving = shape.micro_batch_tokens() * 3 * heads.heads * heads.head_dim;
  return (whole + moving) * size_of(shape.format.precision) + tokens * queries * 4 +
         attention_workspace_bytes(tokens, queries, heads.head_dim, shape.method());
}

// Among ranks, every sink is a temporary that lasts through the next call, and leaves gaps.
int64_t exchange_bytes(const Model& model, const Layout& layout) {
  int64_t two_calls = 0;
  int64_t last_call = 0;
  int64_t largest = 0;
  for (const StageCall& call : layout.calls) {
    int64_t bytes = 0;
    for (const ParameterId id : call.parameters) {
      if (!layout.is_trained(id)) continue;
      bytes += model.parameters[id].size() * 4;
      largest = std::max(largest, model.parameters[id].size() * 4);
    }
    two_calls = std::max(two_calls, bytes + std::exchange(last_call, bytes));
  }
  return gather_buffer_bytes(layout) + two_calls + largest;
}

int64_t rows_at_once(const Model& model, const StepShape& shape, int32_t stage) {
  const RowKind kind = model.input_of(stage).rows;
  const Encoder* encoder = model.encoder_of(stage);
  if (model.blocks[stage]->is_row_wise()) {
    return std::min(shape.chunk_tokens, shape.micro_batch_rows(kind));
  }
  if (encoder == nullptr) return shape.micro_batch_rows(kind);
  const int64_t rows = shape.group_rows(*encoder);
  return kind == encoder->row_kind() ? rows : encoder->most_tokens(rows);
}

// Of the features of one medium, on their way to or from the table.
int64_t medium_bytes(const Model& model, const Layout& layout, int32_t stage) {
  const RowForm form = model.output_of(stage);
  return layout.shape.rows[form.rows].longest * form.width * size_of(layout.precision);
}

// Of all the contexts of a step.
int64_t step_context_bytes(const Model& model, const StepShape& shape) {
  int64_t bytes = context_bytes(model.ropes, shape.step_tokens);
  for (const Encoder& encoder : model.encoders) {
    bytes += context_bytes(encoder.ropes, shape.step_rows(encoder.row_kind())) +
             2 * context_bytes({}, shape.step_rows(encoder.token_kind()));
  }
  return bytes;
}

int64_t call_workspace_bytes(const Model& model, const Layout& layout, const StageCall& call) {
  const StepShape& shape = layout.shape;
  if (layout.is_head(call.stage)) {
    const double targets = shape.labelled_share * static_cast<double>(shape.micro_batch_tokens());
    return model.head->workspace_bytes(
        std::min<int64_t>(std::llround(targets) + 1, shape.head_chunk_rows()), call.tiles,
        shape.method());
  }
  const Block& block = *model.blocks[call.stage];
  if (layout.stages[call.stage].is_fed) return medium_bytes(model, layout, call.stage);
  const int64_t rows = rows_at_once(model, shape, call.stage);
  int64_t bytes = block.workspace_bytes(rows, shape.method());
  if (const Encoder* attended = model.attended_encoder()) {
    bytes +=
        block.encoder_workspace_bytes(shape.micro_batch_rows(attended->row_kind()), shape.method());
  }
  if (const std::optional<CacheShape> heads = block.cache_shape();
      heads && shape.ranks.sequence > 1) {
    bytes += split_attention_bytes(*heads, shape);
  }
  // Evaluation holds these as temporaries too, but in the room that it does not need for backward.
  if (layout.is_recomputed(call.stage) && call.kind == Call::Kind::kWhole) {
    for (const EntryId id : layout.stages[call.stage].saved) {
      bytes += rows * layout.row_bytes[id];
    }
  }
  return bytes;
}

}  // namespace

int64_t workspace_bytes(const Model& model, const Layout& layout) {
  const bool is_alone = layout.shape.ranks.count == 1;
  std::vector<bool> has_sink(model.parameters.size());
  const auto own_sink_bytes = [&](ParameterId id) {
    const bool is_own = layout.is_trained(id) && !layout.parameters[id].sink && is_alone;
    return is_own ? model.parameters[id].size() * 4 : 0;
  };
  int64_t sink_bytes = 0;
  int64_t peak = update_bytes(model, layout);
  for (const StageCall& call : layout.calls | std::views::reverse) {
    for (const ParameterId id : call.parameters) {
      if (!has_sink[id]) sink_bytes += own_sink_bytes(id);
      has_sink[id] = true;
    }
    peak = std::max(peak, sink_bytes + call_workspace_bytes(model, layout, call));
    for (const ParameterId id : call.firsts) sink_bytes -= own_sink_bytes(id);
  }
  if (!is_alone) peak += exchange_bytes(model, layout);
  // torch's allocator takes the best fit and not the lowest, which leaves more gaps.
  if (layout.shape.on_gpu) peak += peak / 8;
  for (const Encoder& encoder : model.encoders) {
    if (const std::optional<int32_t> fed = layout.fed_stage(encoder)) {
      peak = std::max(
          peak, encoding_workspace_bytes(model, encoder, *fed + 1, layout.shape.group_rows(encoder),
                                         layout.shape.method()));
    }
  }
  return peak + step_context_bytes(model, layout.shape) + kMiB;
}

int64_t host_workspace_bytes(const Model& model, const Layout& layout) {
  int64_t peak = std::max(update_bytes(model, layout), layout.shape.micro_batch_tokens() * 16);
  for (size_t id = 0; id < model.parameters.size(); ++id) {
    if (layout.parameters[id].copies == 0 && !layout.parameters[id].travels) continue;
    // Making up a slice while loading, splitting it into halves, or taking it from another rank.
    const int64_t values = std::min(model.parameters[id].size(), layout.slice_values);
    peak = std::max(peak, values * (layout.parameters[id].starts_blank ? 4 : 20));
  }
  for (const StageCall& call : layout.frozen_calls) {
    if (layout.stages[call.stage].is_fed) {
      peak = std::max(peak, medium_bytes(model, layout, call.stage));
    }
  }
  return peak + kMiB;
}

int64_t growth_bytes(const Layout& layout, int threads) {
  int64_t uses = 0;
  int64_t more_bytes = 0;
  for (const StageCall& call : layout.calls) {
    const auto all = [&](int64_t each) { return std::llround(std::ceil(call.repeats * each)); };
    uses += all(std::ssize(call.parameters) + (call.kind == Call::Kind::kWhole ? 2 : 6)) * 2 *
            layout.shape.max_micro_batches();
    if (call.kind != Call::Kind::kWhole) {
      more_bytes += all(std::ssize(call.parameters)) * kExpertTensorBytes;
    }
  }
  for (size_t id = 0; id < layout.entries.size(); ++id) {
    more_bytes += int64_t{layout.copies[id] - 1} * layout.entries[id].max_parts *
                  (kPartBytes + 2 * kUseBytes);
  }
  const Ranks& ranks = layout.shape.ranks;
  if (ranks.count > 1) more_bytes += kCollectiveBytes;
  return more_bytes + growth_bytes(layout.entries, uses, threads, layout.shape.on_gpu) +
         layout.shape.step_tokens * ranks.count * 16 +
         layout.shape.micro_batch_tokens() * ranks.sequence * 64;
}

int64_t growth_bytes(std::span<const Entry> entries, int64_t uses, int threads, bool on_gpu) {
  int64_t parts = 0;
  for (const Entry& entry : entries) parts += entry.max_parts;
  return kMarginBytes + threads * cpu::kThreadScratchBytes + cpu::kSharedScratchBytes +
         parts * kPartBytes + (uses + 2 * parts) * kUseBytes + (on_gpu ? kGpuLibraryBytes : 0);
}

int64_t gpu_growth_bytes(const Model& model, int64_t tokens) {
  return kSmallTensorBytes + context_bytes(model.ropes, tokens);
}

int64_t feature_bytes(const Model& model, const Layout& layout, const Job& job) {
  int64_t bytes = 0;
  for (const Encoder& encoder : model.encoders) {
    const std::optional<int32_t> fed = layout.fed_stage(encoder);
    if (!fed) continue;
    const auto [kind, width] = model.output_of(*fed);
    bytes += (job.data.rows[kind].distinct + job.held_out.rows[kind].distinct) * width *
             size_of(layout.precision);
  }
  return bytes;
}

}  // namespace headrace
