#pragma once

#include <filesystem>

#include "ops/tensor.h"
#include "train/data/number_file.h"

namespace headrace {

// What a frozen encoder made of each medium, by its number, in scratch files. So a run computes
// that once, and its memory does not grow with the data. Not thread-safe.
class FeatureTable {
 public:
  explicit FeatureTable(const std::filesystem::path& scratch_folder);

  bool has(int64_t number) const { return offsets_.find(number, 0).has_value(); }
  // Both take contiguous rows on any device.
  void put(int64_t number, const Tensor& rows);
  // Throws DiskError if the file gives back something else than was put.
  void get(int64_t number, const Tensor& rows) const;

 private:
  File records_;  // For each medium a checksum, and then its rows.
  NumberFile offsets_;
  int64_t end_ = 0;
};

}  // namespace headrace
