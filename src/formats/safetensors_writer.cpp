#include "formats/safetensors_writer.h"

#include <array>

#include "base/error.h"
#include "io/json.h"

namespace headrace {
namespace {

constexpr std::array kTypeNames = {"F32", "BF16", "F16"};

std::string shard_name(const std::string& stem, size_t shard, size_t count) {
  if (count == 1) return stem + ".safetensors";
  return fmt::format("{}-{:05}-of-{:05}.safetensors", stem, shard + 1, count);
}

}  // namespace

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& folder,
                                     const std::vector<Tensor>& tensors, int64_t shard_bytes,
                                     const std::string& stem, const StoredTensors& copies) {
  std::vector<Json> headers;
  std::vector<std::string> names;
  int64_t offset = 0;
  int64_t total_bytes = 0;
  const auto add = [&](const std::string& name, const Shape& shape, const std::string& type,
                       int64_t bytes) {
    if (headers.empty() || offset + bytes > shard_bytes) {
      headers.push_back({{"__metadata__", {{"format", "pt"}}}});
      offset = 0;
    }
    headers.back()[names.emplace_back(name)] = {
        {"dtype", type}, {"shape", shape}, {"data_offsets", {offset, offset + bytes}}};
    places_.push_back({headers.size() - 1, offset, bytes});
    offset += bytes;
    total_bytes += bytes;
  };
  for (const auto& [name, shape, dtype] : tensors) {
    add(name, shape, dtype ? kTypeNames[static_cast<size_t>(*dtype)] : "U8",
        element_count(shape) * (dtype ? size_of(*dtype) : 1));
  }
  for (const auto& [name, copy] : copies) add(name, copy.shape, copy.type_name, copy.bytes);

  for (size_t shard = 0; shard < headers.size(); ++shard) {
    // Padding starts the data on a disk page, where direct reads need no shifting.
    std::string text = headers[shard].dump();
    const int64_t length = round_up(std::ssize(text) + 8, kDiskPageBytes) - 8;
    text.resize(length, ' ');
    CheckedFile& file = shards_.emplace_back(folder / shard_name(stem, shard, headers.size()));
    file.write(0, &length, 8);
    file.write(8, text.data(), length);
    header_bytes_.push_back(8 + length);
  }

  int64_t place = std::ssize(tensors);
  for (const auto& [name, copy] : copies) {
    read_in_pieces(copy,
                   [&](int64_t at, std::span<const std::byte> data) { write(place, at, data); });
    ++place;
  }

  if (headers.size() == 1) return;
  Json index = {{"metadata", {{"total_size", total_bytes}}}};
  for (size_t i = 0; i < names.size(); ++i) {
    index["weight_map"][names[i]] = shard_name(stem, places_[i].shard, headers.size());
  }
  write_checked_file(folder / (stem + ".safetensors.index.json"), index.dump(2));
}

void SafetensorsWriter::write(int64_t index, int64_t offset, std::span<const std::byte> data) {
  const Place& place = places_.at(index);
  HEADRACE_CHECK(offset >= 0 && offset + std::ssize(data) <= place.bytes,
                 "SafetensorsWriter: {} bytes at {} are outside a tensor of {}", data.size(),
                 offset, place.bytes);
  shards_[place.shard].write(header_bytes_[place.shard] + place.offset + offset, data.data(),
                             std::ssize(data));
}

void SafetensorsWriter::finish() const {
  for (const CheckedFile& shard : shards_) shard.finish();
}

}  // namespace headrace
