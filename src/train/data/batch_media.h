#pragma once

#include <array>
#include <memory>
#include <vector>

#include "plan/training/layout.h"
#include "train/data/dataset.h"

namespace headrace {

// The media of a micro-batch. Where ranks split its text, each has those that its own tokens need.
// One that two ranks need is encoded by both, and their gradients add up to the whole.
struct BatchMedia {
  // What an encoder's stage takes at once.
  struct Group {
    std::span<const Medium> media;
    std::unique_ptr<const MediaContext> of_rows;
    std::unique_ptr<const MediaContext> of_tokens;
  };

  std::array<std::vector<Medium>, kModalityCount> media;
  std::array<std::vector<Group>, kModalityCount> groups;
  // For the text's context. The last keys are of all ranks' tokens.
  MediaTokens tokens;
  std::vector<int64_t> last_keys;

  // Of a sequence of the micro-batch, from its token `start` on. The rank has its tokens from
  // `begin` up to `end`, which are counted in the micro-batch too.
  void add(const Model& model, std::span<const Medium> own, int64_t start, int64_t length,
           int64_t begin, int64_t end);
  // After the last.
  void finish(const Model& model, const StepShape& shape, c10::Device device,
              const MediaLoader* load);

  int64_t rows(RowKind kind) const;

 private:
  std::array<int64_t, kModalityCount> features_{};
};

}  // namespace headrace
