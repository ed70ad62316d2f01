#include "train/dataset.h"

#include <algorithm>

#include "base/error.h"
#include "base/random.h"

namespace headrace {

Dataset::Dataset(const std::filesystem::path& scratch_folder, int64_t vocabulary)
    : records_(File::scratch(scratch_folder)),
      offsets_(File::scratch(scratch_folder)),
      vocabulary_(vocabulary) {}

void Dataset::append(const Example& example) {
  const int64_t length = std::ssize(example.ids);
  const auto is_token = [this](int32_t id) { return id >= 0 && id < vocabulary_; };
  const auto is_label = [&](int32_t id) { return id == kIgnoredLabel || is_token(id); };
  if (std::ssize(example.labels) != length) {
    refuse("example {}: {} labels for {} ids", size_, example.labels.size(), length);
  }
  if (!std::ranges::all_of(example.ids, is_token) ||
      !std::ranges::all_of(example.labels, is_label)) {
    refuse("example {}: an id is outside the vocabulary of {}", size_, vocabulary_);
  }
  if (length < 2 || std::none_of(example.labels.begin() + 1, example.labels.end(), is_token)) {
    refuse("example {}: no trainable token", size_);
  }
  const std::array range = {tokens_, tokens_ + length};
  records_.write(8 * tokens_, example.ids.data(), 4 * length);
  records_.write(8 * tokens_ + 4 * length, example.labels.data(), 4 * length);
  offsets_.write(8 * size_, range.data(), sizeof range);
  ++size_;
  tokens_ += length;
  longest_ = std::max(longest_, length);
}

std::array<int64_t, 2> Dataset::token_range(int64_t index) const {
  std::array<int64_t, 2> range{};
  offsets_.read(8 * index, range.data(), sizeof range);
  return range;
}

int64_t Dataset::length(int64_t index) const {
  const auto [begin, end] = token_range(index);
  return end - begin;
}

Example Dataset::read(int64_t index) const {
  const auto [begin, end] = token_range(index);
  const int64_t length = end - begin;
  Example example{std::vector<int32_t>(length), std::vector<int32_t>(length)};
  records_.read(8 * begin, example.ids.data(), 4 * length);
  records_.read(8 * begin + 4 * length, example.labels.data(), 4 * length);
  return example;
}

std::vector<int64_t> BatchCursor::advance() {
  const int64_t size = dataset_.size();
  const int64_t epoch = taken_ / size;
  std::vector<int64_t> indices;
  for (int64_t tokens = 0; taken_ / size == epoch; ++taken_) {
    const int64_t index =
        seed_ ? permute(taken_ % size, size, random_bits(*seed_, epoch)) : taken_ % size;
    tokens += dataset_.length(index);
    if (tokens > batch_tokens_ && !indices.empty()) break;
    indices.push_back(index);
  }
  return indices;
}

Batch BatchCursor::read_next() {
  Batch batch;
  for (const int64_t index : advance()) batch.push_back(dataset_.read(index));
  return batch;
}

}  // namespace headrace
