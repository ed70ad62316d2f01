#pragma once

#include "runtime/model_layout.h"
#include "runtime/runtime.h"

namespace headrace {

// By parameter, then slice.
using SliceChecksums = std::vector<std::vector<uint64_t>>;

// For one who wants to see the bytes of some parameters' files as they are loaded.
struct SourceListener {
  std::function<bool(ParameterId)> wants;
  std::function<void(ParameterId, int64_t offset, std::span<const std::byte>)> take;
};

// One set of weights: a Runtime whose entries are those of a model's layout. A trainer and an
// engine each have one, or an engine borrows a trainer's. The model and the layout must outlive it.
class ModelRuntime final : public Runtime {
 public:
  // It reads nothing yet. What it will read is held to `checksums`, if there are any.
  ModelRuntime(const Model& model, const ModelLayout& layout, const Slots& slots,
               int64_t workspace_bytes, const Resources& resources,
               const SliceChecksums& checksums = {});

  const Model& model() const { return model_; }
  DType precision() const { return layout_.precision; }

  // Gives a parameter's source or records this rank's slices of a range, which has all of them.
  void attach_shard(ParameterId id, EntryId entry, FileRange whole, int64_t skipped_bytes);

  // Brings the parameters that are `chosen` to their homes, from the model's files. If it
  // `may_stop`, it throws Stopped when asked to.
  void load(const std::function<bool(ParameterId)>& chosen, bool may_stop,
            const SourceListener& listener = {});

  // The handle of a parameter whose entry is at these bytes.
  Weight view(ParameterId id, std::span<std::byte> bytes, c10::Device device) const;
  // Those of a call whose weights are all in its buffers, with no adapter applied.
  Weights weights_of(const StageCall& call, const Buffers& buffers) const;

 private:
  void load_slice(ParameterId id, int32_t slice, const Buffers& buffers) const;
  void load_values(ParameterId id, int64_t first, const Buffers& buffers) const;

  const Model& model_;
  const ModelLayout& layout_;
};

}  // namespace headrace
