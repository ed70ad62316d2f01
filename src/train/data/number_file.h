#pragma once

#include <optional>

#include "io/file.h"

namespace headrace {

// A number for each example of a dataset, as docs/run-folder.md describes. Each has a checksum that
// covers the key and the example's contents, so one that is missing, damaged, or of another model
// or example is simply not found.
class NumberFile {
 public:
  NumberFile(File file, uint64_t key);

  std::optional<double> find(int64_t index, uint64_t contents) const;
  // Throws DiskError if it is not found.
  double at(int64_t index, uint64_t contents) const;
  void put(int64_t index, uint64_t contents, double value) const;

 private:
  File file_;
  uint64_t key_;
};

}  // namespace headrace
