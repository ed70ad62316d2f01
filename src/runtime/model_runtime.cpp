#include "runtime/model_runtime.h"

#include <ATen/ops/empty.h>

#include "base/error.h"
#include "base/sizes.h"
#include "ops/linear/panels.h"
#include "ops/linear/quantised.h"
#include "ops/optim/optimizer.h"

namespace headrace {

ModelRuntime::ModelRuntime(const Model& model, const ModelLayout& layout, const Slots& slots,
                           int64_t workspace_bytes, const Resources& resources,
                           const SliceChecksums& checksums)
    : Runtime(layout.entries, slots, workspace_bytes, resources), model_(model), layout_(layout) {
  for (ParameterId id = 0; id < std::ssize(layout.parameters); ++id) {
    const Parameter& parameter = model.parameters[id];
    const ParameterEntries& own = layout.parameters[id];
    const StoredTensor& stored = parameter.source;
    if (stored.file == nullptr || own.values == 0) continue;
    FileRange source{.file = stored.file, .offset = stored.offset, .pieces = stored.pieces};
    if (layout.is_in_place(id)) pager().attach(own.weights, source);
    if (!checksums.empty()) source.checksums = checksums[id];
    attach_shard(id, own.source, std::move(source),
                 own.first_value * size_of(parameter.stored_type()));
  }
}

void ModelRuntime::attach_shard(ParameterId id, EntryId entry, FileRange whole,
                                int64_t skipped_bytes) {
  const ParameterEntries& own = layout_.parameters[id];
  if (own.values == 0) return;
  whole.offset += skipped_bytes;
  if (!whole.checksums.empty()) {
    const auto first = whole.checksums.begin() + own.first_slice;
    whole.checksums = std::vector(first, first + layout_.entries[entry].max_parts);
  }
  pager().attach(entry, std::move(whole));
}

void ModelRuntime::load(const std::function<bool(ParameterId)>& chosen, bool may_stop,
                        const SourceListener& listener) {
  const auto is_wanted = [&](ParameterId id) { return listener.wants && listener.wants(id); };
  std::vector<ParameterId> subjects;
  std::vector<int32_t> slices;
  std::vector<std::vector<Use>> groups;
  for (ParameterId id = 0; id < std::ssize(layout_.parameters); ++id) {
    if (!chosen(id)) continue;
    const int32_t count = layout_.is_in_place(id) && !is_wanted(id) ? 0 : layout_.slices_of(id);
    for (int32_t slice = 0; slice < count; ++slice) {
      subjects.push_back(id);
      slices.push_back(slice);
      groups.push_back(layout_.load_uses(id, slice));
    }
  }
  const size_t done = run(groups, may_stop, [&](size_t index) {
    const ParameterId id = subjects[index];
    start("load " + model_.parameters[id].label(), groups[index],
          [&, id, slice = slices[index]](const Buffers& buffers) {
            const EntryId source = layout_.parameters[id].source;
            if (is_wanted(id)) {
              listener.take(id, slice * layout_.entries[source].part_bytes, buffers[source]);
            }
            if (!layout_.is_in_place(id)) load_slice(id, slice, buffers);
          });
  });
  if (done < groups.size()) throw Stopped();
}

void ModelRuntime::load_slice(ParameterId id, int32_t slice, const Buffers& buffers) const {
  const Parameter& parameter = model_.parameters[id];
  const ParameterEntries& own = layout_.parameters[id];
  const int64_t offset = slice * layout_.entries[own.source].part_bytes;
  if (parameter.is_quantised()) {
    load_quantised(parameter, buffers[own.source],
                   buffers[own.weights].subspan(quantised_offset(parameter, offset)));
    if (own.is_packed && slice + 1 == layout_.slices_of(id)) {
      pack_groups(view(id, buffers[own.weights], c10::kCPU));
    }
  } else if (own.is_packed) {
    const Tensor rows =
        view_bytes(buffers[own.source], {-1, parameter.shape[1]}, parameter.stored_type());
    const Tensor all = view(id, buffers[own.weights], c10::kCPU).value;
    const Tensor matrix = (parameter.transposed ? rows.t() : rows).to(all.scalar_type());
    const int64_t first = offset / (parameter.stored_bytes() / parameter.shape[0]);
    write_panels(matrix,
                 all.narrow(0, first / kPanelColumns, ceil_div(matrix.size(0), kPanelColumns)));
  } else {
    load_values(id, offset / size_of(parameter.stored_type()), buffers);
  }
}

void ModelRuntime::load_values(ParameterId id, int64_t first, const Buffers& buffers) const {
  const Parameter& parameter = model_.parameters[id];
  const ParameterEntries& own = layout_.parameters[id];
  const int64_t count =
      std::min(layout_.entries[own.source].part_bytes / size_of(parameter.stored_type()),
               own.values - first);
  const Tensor source = parameter.initialise
                            ? at::empty({count}, at::kFloat)
                            : buffers.view(own.source, {count}, parameter.stored_type());
  if (parameter.initialise) {
    parameter.initialise(own.first_value + first,
                         {source.data_ptr<float>(), static_cast<size_t>(count)});
  }
  std::ranges::fill(buffers[own.state], std::byte{0});
  load_weights(source, buffers.view(own.weights, {-1}, layout_.precision).narrow(0, first, count),
               own.starts_blank ? AdamWState()
                                : view_adamw_state(buffers[own.state], count,
                                                   {layout_.precision, layout_.moments}));
}

Weight ModelRuntime::view(ParameterId id, std::span<std::byte> bytes, c10::Device device) const {
  const WeightLayout unpacked =
      layout_.is_in_place(id) ? WeightLayout::kAsInFile : WeightLayout::kAsUsed;
  return view_weight(model_.parameters[id], bytes, layout_.precision, device,
                     layout_.parameters[id].is_packed ? WeightLayout::kPacked : unpacked);
}

Weights ModelRuntime::weights_of(const StageCall& call, const Buffers& buffers) const {
  Weights weights;
  for (const ParameterId id : call.parameters) {
    weights.set(id, view(id, buffers[layout_.parameters[id].weights], buffers.device()));
  }
  return weights;
}

}  // namespace headrace
