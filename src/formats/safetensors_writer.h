#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/sizes.h"
#include "formats/safetensors.h"
#include "io/checked_file.h"

namespace headrace {

// Writes a model folder's weights a piece at a time: model.safetensors, or shards with their
// index. The constructor lays out the files, so pieces may come in any order.
class SafetensorsWriter {
 public:
  static constexpr int64_t kShardBytes = 5 * kGiB;

  struct Tensor {
    std::string name;
    Shape shape;
    std::optional<DType> dtype;  // Without one, it holds bytes.
  };

  // `copies` follow the tensors, and are written at once.
  SafetensorsWriter(const std::filesystem::path& folder, const std::vector<Tensor>& tensors,
                    int64_t shard_bytes = kShardBytes, const std::string& stem = "model",
                    const StoredTensors& copies = {});

  // Fills tensors[index] from its byte `offset` on.
  void write(int64_t index, int64_t offset, std::span<const std::byte> data);
  // Flushes the files, and checks them as a CheckedFile does.
  void finish() const;

 private:
  struct Place {
    size_t shard = 0;
    int64_t offset = 0;  // From the end of the shard's header.
    int64_t bytes = 0;
  };

  std::vector<Place> places_;
  std::vector<CheckedFile> shards_;
  std::vector<int64_t> header_bytes_;
};

}  // namespace headrace
