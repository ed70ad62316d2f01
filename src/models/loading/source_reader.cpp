#include "models/loading/source_reader.h"

#include <cmath>

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {

SourceReader::SourceReader(int64_t most_bytes)
    : most_bytes_(most_bytes),
      buffer_(map_host_memory(most_bytes + 2 * kDiskPageBytes * kMaxFilePieces)) {}

std::span<std::byte> SourceReader::read_unchecked(const Parameter& parameter, int64_t offset,
                                                  int64_t count) {
  const StoredTensor& source = parameter.source;
  HEADRACE_CHECK(count <= most_bytes_ && offset + count <= source.bytes,
                 "SourceReader: cannot read {} bytes at {} of {}", count, offset,
                 parameter.label());
  if (source.pieces.empty()) {
    queue_.read_now(*source.file, source.offset + offset, buffer_.get(), count);
  } else {
    queue_.read_now(cut(source.pieces, offset, count), buffer_.get());
  }
  return {buffer_.get(), static_cast<size_t>(count)};
}

std::span<std::byte> SourceReader::read_bytes(const Parameter& parameter, int64_t offset,
                                              int64_t count) {
  const std::span<std::byte> bytes = read_unchecked(parameter, offset, count);
  if (parameter.is_stored_quantised) return bytes;
  const auto [least, most] = view_bytes(bytes, {-1}, parameter.stored_type()).aminmax();
  if (!std::isfinite(least.item<double>()) || !std::isfinite(most.item<double>())) {
    refuse("{}: tensor \"{}\" holds NaN or infinite values", parameter.source.file->name(),
           parameter.name);
  }
  return bytes;
}

Tensor SourceReader::read(const Parameter& parameter, int64_t first, int64_t count) {
  HEADRACE_CHECK(!parameter.is_stored_quantised, "SourceReader: {} is quantised",
                 parameter.label());
  const int64_t size = size_of(parameter.stored_type());
  return view_bytes(read_bytes(parameter, first * size, count * size), {-1},
                    parameter.stored_type());
}

}  // namespace headrace
