#pragma once

#include "base/region.h"
#include "io/disk_queue.h"
#include "models/model.h"

namespace headrace {

// Reads parts of parameters straight from their files, for work that needs no plan. For one thread.
class SourceReader {
 public:
  // No read is larger.
  explicit SourceReader(int64_t most_bytes);

  // `count` values from `first` on, flat and in the stored type. The next call overwrites them.
  // Throws InputError if one is not finite.
  Tensor read(const Parameter& parameter, int64_t first, int64_t count);

 private:
  int64_t most_bytes_;
  Region buffer_;
  DiskQueue queue_;
};

}  // namespace headrace
