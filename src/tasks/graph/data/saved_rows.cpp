#include "tasks/graph/data/saved_rows.h"

#include "base/checksum.h"
#include "base/region.h"
#include "base/sizes.h"
#include "formats/safetensors.h"

namespace headrace::graph {

void RowSaver::add(const std::string& name, const Tensor& rows) {
  const std::string_view bytes(static_cast<const char*>(rows.data_ptr()), rows.nbytes());
  file_.append(bytes);
  file_.truncate(round_up(file_.size_bytes(), kDiskPageBytes));
  parts_.push_back(
      {{"name", name}, {"shape", rows.sizes().vec()}, {"checksum", to_hex(checksum(bytes))}});
}

void read_saved_rows(const File& file, const Json& parts,
                     const std::function<void(const std::string&, int64_t, const Tensor&)>& put) {
  std::map<std::string, int64_t> rows_read;
  int64_t offset = 0;
  for (const Json& part : parts) {
    const std::string name = part.at("name");
    const Shape shape = part.at("shape");
    const int64_t bytes = 4 * element_count(shape);
    const Region buffer = map_host_memory(round_up(bytes, kDiskPageBytes));
    file.read(offset, buffer.get(), round_up(bytes, kDiskPageBytes));
    if (to_hex(checksum(buffer.get(), bytes)) != part.at("checksum").get<std::string>()) {
      throw checksum_mismatch(file, offset, name);
    }
    put(name, rows_read[name],
        view_memory(buffer.get(), bytes / 4, at::kFloat, c10::kCPU).view(shape));
    rows_read[name] += shape[0];
    offset += round_up(bytes, kDiskPageBytes);
  }
}

}  // namespace headrace::graph
