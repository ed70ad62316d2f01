#pragma once

#include "base/region.h"
#include "io/disk_queue.h"
#include "models/core/model.h"

namespace headrace {

// Reads parts of parameters straight from their files, for work that needs no plan. For one thread.
class SourceReader {
 public:
  // No read is larger.
  explicit SourceReader(int64_t most_bytes);

  // The next call overwrites them.
  std::span<std::byte> read_unchecked(const Parameter& parameter, int64_t offset, int64_t count);
  // The same, but it throws InputError if they hold a value that is not finite.
  std::span<std::byte> read_bytes(const Parameter& parameter, int64_t offset, int64_t count);
  // The same as `count` values from `first` on, flat and in the stored type.
  Tensor read(const Parameter& parameter, int64_t first, int64_t count);

 private:
  int64_t most_bytes_;
  Region buffer_;
  DiskQueue queue_;
};

}  // namespace headrace
