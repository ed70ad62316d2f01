#include "models/source_reader.h"

#include <cmath>

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {

SourceReader::SourceReader(int64_t most_bytes)
    : most_bytes_(most_bytes), buffer_(map_host_memory(most_bytes + 2 * kBlockBytes)) {}

Tensor SourceReader::read(const Parameter& parameter, int64_t first, int64_t count) {
  const StoredTensor& source = parameter.source;
  const int64_t size = size_of(parameter.stored_type());
  HEADRACE_CHECK(count * size <= most_bytes_ && first + count <= parameter.size(),
                 "SourceReader: cannot read {} values at {} of {}", count, first,
                 parameter.label());
  queue_.read_now(*source.file, source.offset + first * size, buffer_.get(), count * size);
  Tensor values =
      view_bytes({buffer_.get(), static_cast<size_t>(count * size)}, {-1}, parameter.stored_type());
  const auto [least, most] = values.aminmax();
  if (!std::isfinite(least.item<double>()) || !std::isfinite(most.item<double>())) {
    refuse("{}: tensor \"{}\" holds NaN or infinite values", source.file->name(), parameter.name);
  }
  return values;
}

}  // namespace headrace
