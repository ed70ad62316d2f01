#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/sizes.h"
#include "io/file.h"
#include "io/safetensors.h"

namespace headrace {

// Writes a model folder's weights one tensor at a time: model.safetensors, or shards with their
// index. The constructor lays out the files, so tensors may come in any order.
class SafetensorsWriter {
 public:
  struct Tensor {
    std::string name;
    Shape shape;
  };

  SafetensorsWriter(const std::filesystem::path& folder, const std::vector<Tensor>& tensors,
                    DType dtype, int64_t shard_bytes = 5 * kGiB);

  // `data` holds the whole of tensors[index].
  void write(int64_t index, const void* data) const;

 private:
  struct Place {
    size_t shard = 0;
    int64_t offset = 0;  // From the end of the shard's header.
    int64_t bytes = 0;
  };

  std::vector<Place> places_;
  std::vector<File> shards_;
  std::vector<int64_t> header_bytes_;
};

}  // namespace headrace
