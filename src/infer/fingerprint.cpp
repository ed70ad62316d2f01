#include "infer/fingerprint.h"

#include "base/checksum.h"
#include "base/sizes.h"
#include "io/file.h"

namespace headrace {

uint64_t fingerprint_of(const Model& model) {
  constexpr int64_t kSampledTensors = 512;
  constexpr int64_t kSampledBytes = 1024;
  const int64_t own = std::ssize(model.own());
  uint64_t sum = 0;
  for (int64_t id = 0; id < std::ssize(model.parameters); ++id) {
    const Parameter& parameter = model.parameters[id];
    if (id < own && id % ceil_div(own, kSampledTensors) != 0) continue;
    if (parameter.source.file == nullptr) continue;
    const FilePieces& pieces = parameter.source.pieces;
    const int64_t count = pieces.empty() ? parameter.stored_bytes() : pieces[0].bytes;
    std::string bytes(std::min(count, kSampledBytes), '\0');
    File::open(parameter.source.file->name())
        .read(parameter.source.offset, bytes.data(), std::ssize(bytes));
    sum += checksum(bytes);
  }
  return sum;
}

}  // namespace headrace
