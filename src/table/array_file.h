#pragma once

#include "formats/safetensors.h"
#include "ops/tensor.h"

// The two kinds of file that hold a table: NumPy's .npy, and safetensors.
namespace headrace {

struct ArrayFile {
  std::shared_ptr<const File> file;  // Read-only, and direct where possible.
  int64_t offset = 0;
  Shape shape;
  at::ScalarType type = at::kFloat;
  bool column_major = false;  // As pandas and transposed arrays are saved.
};

// Reads only the header. `name` picks one of several tensors. Throws InputError for a file that is
// cut short, or that holds something other than numbers.
ArrayFile open_array(const std::filesystem::path& path,
                     const std::optional<std::string>& name = std::nullopt);

// What comes before the values in a file with this path's ending. It fills whole disk pages.
std::string array_header(const std::filesystem::path& path, const Shape& shape,
                         at::ScalarType type);

// As torch spells it, such as "float32".
std::string name_of(at::ScalarType type);

}  // namespace headrace
