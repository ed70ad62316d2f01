#pragma once

#include <functional>
#include <span>
#include <vector>

#include "runtime/model_runtime.h"

namespace headrace {

// Takes some media forward through an encoder, and keeps nothing for a backward pass.
struct EncoderPass {
  // A row-wise block takes so many at once.
  static constexpr int64_t kChunkRows = 2048;

  const Encoder& encoder;
  // From its first stage on. Those of cross-attention may follow its last.
  std::vector<const StageCall*> calls;
  std::span<const Medium> media;
  const Adapter* adapter = nullptr;
  const MediaLoader* load = nullptr;
  // Both are called in an action of the device: with the last stage's output, and with the keys and
  // values that a stage with cross-attention makes of that.
  std::function<void(const Tensor&)> take_output;
  std::function<void(int32_t stage, const Tensor&)> take_keys;
  bool may_stop = false;

  // It gives up what the pager was reading ahead, and waits for the device. Throws Stopped if it
  // may and is asked to.
  void run(ModelRuntime& runtime) const;
};

// Those that are of the encoder's stages.
std::vector<const StageCall*> calls_of(const Encoder& encoder, std::span<const StageCall> calls);
// The temporaries of a pass up to that stage, over one of group_media's groups of so many rows.
int64_t encoding_workspace_bytes(const Model& model, const Encoder& encoder, int32_t end_stage,
                                 int64_t rows, const Method& method);
// Its arithmetic, where a medium has `longest` rows.
Work encoding_work(const Model& model, const Encoder& encoder, int32_t end_stage, int64_t rows,
                   int64_t longest);
// The ids, positions, targets and rope tables of so many rows, with the gaps that making them
// leaves.
int64_t context_bytes(std::span<const Rope> ropes, int64_t rows);

}  // namespace headrace
