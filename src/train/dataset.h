#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <vector>

#include "io/file.h"

namespace headrace {

// As in Transformers: labels[i] is predicted from ids[0..i), unless it is kIgnoredLabel.
struct Example {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
};

inline constexpr int32_t kIgnoredLabel = -100;

using Batch = std::vector<Example>;

// Tokenised examples in scratch files, so that memory does not grow with their number.
// Not thread-safe.
class Dataset {
 public:
  Dataset(const std::filesystem::path& scratch_folder, int64_t vocabulary);

  // Throws InputError if an id or label is outside the vocabulary, or nothing is to be predicted.
  void append(const Example& example);

  int64_t size() const { return size_; }
  int64_t tokens() const { return tokens_; }
  int64_t longest() const { return longest_; }

  int64_t length(int64_t index) const;
  Example read(int64_t index) const;

 private:
  std::array<int64_t, 2> token_range(int64_t index) const;

  File records_;  // For each example its ids, then its labels.
  File offsets_;  // The tokens before each example, and then the total.
  int64_t vocabulary_;
  int64_t size_ = 0;
  int64_t tokens_ = 0;
  int64_t longest_ = 0;
};

// Walks through a dataset in steps of whole examples. The order depends on the seed and the epoch
// alone. A step never spans two epochs, and an example longer than `batch_tokens` is a step alone.
class BatchCursor {
 public:
  // Without a seed, examples come in file order.
  BatchCursor(const Dataset& dataset, int64_t batch_tokens, std::optional<uint64_t> seed)
      : dataset_(dataset), batch_tokens_(batch_tokens), seed_(seed) {}

  // The indices of the next step's examples.
  std::vector<int64_t> advance();
  Batch read_next();

  // Passes over the data so far, with the fraction of the present one.
  double epochs() const {
    return static_cast<double>(taken_) / static_cast<double>(dataset_.size());
  }

 private:
  const Dataset& dataset_;
  int64_t batch_tokens_;
  std::optional<uint64_t> seed_;
  int64_t taken_ = 0;
};

}  // namespace headrace
