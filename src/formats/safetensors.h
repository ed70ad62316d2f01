#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "io/file_pieces.h"

namespace headrace {

using Shape = std::vector<int64_t>;

int64_t element_count(const Shape& shape);

// Where a tensor lies in a safetensors file.
struct StoredTensor {
  std::shared_ptr<const File> file;  // Read-only, watched, and direct where possible.
  int64_t offset = 0;
  int64_t bytes = 0;
  Shape shape;
  std::string type_name;       // As the header spells it.
  std::optional<DType> dtype;  // Empty for types that the engine does not compute with.
  // If it is several tensors that are read as one, all of them. The above is then of the first,
  // apart from `bytes`.
  FilePieces pieces;
};

using StoredTensors = std::map<std::string, StoredTensor>;

int64_t total_bytes(const StoredTensors& tensors);

// Both read headers only, and throw InputError for a file that is cut short or contradicts itself.
StoredTensors read_safetensors(const std::filesystem::path& path);
// A model folder's model.safetensors, or the shards that model.safetensors.index.json names.
StoredTensors read_safetensors_folder(const std::filesystem::path& folder);

// Calls use(offset, bytes) for each piece of a tensor in turn. A piece is at most a megabyte.
void read_in_pieces(const StoredTensor& tensor,
                    const std::function<void(int64_t, std::span<const std::byte>)>& use);
bool is_all_zeros(const StoredTensor& tensor);

// Whether two tensors have the same type, shape and bytes.
bool same_contents(const StoredTensor& a, const StoredTensor& b);

}  // namespace headrace
