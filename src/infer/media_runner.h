#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "infer/model_runner.h"
#include "infer/scheduler.h"
#include "runtime/encoder_pass.h"

namespace headrace {

// Runs the encoders before a step, for the media that its pieces need. It keeps the latest
// features, for a prompt that takes several steps and for the next question about an image; and the
// keys of cross-attention, in their own pool. The plan and the runtime must outlive it.
class MediaRunner {
 public:
  // Before the runtime is made: on a GPU, what is allocated later would free its workspace.
  struct Memory {
    Memory(const Model& model, const ServingPlan& plan, const Allocator& allocate);

    Region features;
    std::optional<BlockPool> encodings;
  };

  MediaRunner(const ServingPlan& plan, ModelRuntime& runtime, Memory memory);

  // Measures a request's media. Throws InputError for any that cannot be served.
  void place(std::vector<Medium>& media, const Request& request) const;
  // Adds to the rows of a step what its media change. `running` keep their encodings.
  void prepare(std::span<const Piece> pieces, const std::list<Sequence>& running, StepRows& rows);

  int64_t encoded_media() const { return encoded_media_; }

 private:
  // A medium that a step needs.
  struct Need {
    const Medium* medium = nullptr;
    BlockKey key;
    std::optional<int32_t> adapter;
    Reach tokens;       // Of the medium's.
    int64_t place = 0;  // Their first row in the step's features, or its slot.
  };

  struct Kept {
    BlockKey key;
    Reach rows;
  };

  void splice(std::span<const Piece> pieces, StepRows& rows);
  void attend(std::span<const Piece> pieces, const std::list<Sequence>& running, StepRows& rows);
  // Once for each key. `prepare` completes a pass over the media of those needs.
  void encode(std::span<const Need> needs,
              const std::function<void(EncoderPass&, std::span<const Need>)>& prepare);
  void deliver(const BlockKey& key, const Tensor& features, std::span<const Need> needs) const;
  void keep(const BlockKey& key, const Tensor& features);

  const Model& model_;
  const ServingPlan& plan_;
  ModelRuntime& runtime_;
  Memory memory_;
  Tensor step_features_;
  Tensor kept_features_;
  std::deque<Kept> kept_;  // A ring, from the oldest on.
  BlockIndex slots_;
  std::vector<std::vector<int32_t>> tables_;  // Of the blocks of each slot.
  int64_t encoded_media_ = 0;
};

}  // namespace headrace
