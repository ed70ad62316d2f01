#pragma once

#include "io/file.h"
#include "io/json.h"
#include "ops/tensor.h"

// The tensors.bin of a graph's checkpoint, which docs/run-folder.md describes: fp32 arrays in parts
// of whole rows, each from the start of a block. The manifest lists the parts.
namespace headrace::graph {

class RowSaver {
 public:
  explicit RowSaver(File file) : file_(std::move(file)) {}

  // The next rows of the array with this name, contiguous and on the host.
  void add(const std::string& name, const Tensor& rows);
  const Json& parts() const { return parts_; }

 private:
  File file_;
  Json parts_ = Json::array();
};

// Calls put(name, first row, rows) for each part. Throws DiskError at one that is damaged.
void read_saved_rows(const File& file, const Json& parts,
                     const std::function<void(const std::string&, int64_t, const Tensor&)>& put);

}  // namespace headrace::graph
