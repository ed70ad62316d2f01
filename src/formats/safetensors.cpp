#include "formats/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>

#include "base/error.h"
#include "base/sizes.h"
#include "io/json.h"

namespace headrace {
namespace {

constexpr int64_t kLengthBytes = 8;

std::optional<DType> dtype_named(const std::string& name) {
  if (name == "F32") return DType::kF32;
  if (name == "BF16") return DType::kBF16;
  if (name == "F16") return DType::kF16;
  return std::nullopt;
}

bool is_list_of_counts(const Json& json) {
  return json.is_array() && std::ranges::all_of(json, [](const Json& item) {
           return item.is_number_unsigned() && item.get<uint64_t>() < (uint64_t{1} << 60);
         });
}

std::string read_header(const File& file) {
  const int64_t file_bytes = file.size_bytes();
  if (file_bytes < kLengthBytes) {
    refuse("{}: truncated: the file has only {} bytes", file.name(), file_bytes);
  }
  uint64_t length = 0;
  file.read(0, &length, kLengthBytes);
  if (std::memcmp(&length, "version ", kLengthBytes) == 0) {
    refuse("{}: this is a Git LFS pointer, not the weights\n  Run `git lfs pull`.", file.name());
  }
  if (length > kMaxJsonBytes) refuse("{}: not a safetensors file", file.name());
  if (std::cmp_greater(length, file_bytes - kLengthBytes)) {
    refuse("{}: truncated: the file ends inside its header", file.name());
  }
  std::string header(length, '\0');
  file.read(kLengthBytes, header.data(), std::ssize(header));
  return header;
}

StoredTensor parse_tensor(const std::string& name, const Json& json,
                          const std::shared_ptr<const File>& file, int64_t data_offset) {
  const auto field = [&](const char* key) { return json.contains(key) ? json[key] : Json(); };
  const Json range = field("data_offsets");
  if (!field("dtype").is_string() || !is_list_of_counts(field("shape")) ||
      !is_list_of_counts(range) || range.size() != 2 || range[0] > range[1]) {
    refuse("{}: tensor \"{}\" lacks a valid dtype, shape or data_offsets", file->name(), name);
  }
  StoredTensor tensor{.file = file,
                      .offset = data_offset + range[0].get<int64_t>(),
                      .bytes = range[1].get<int64_t>() - range[0].get<int64_t>(),
                      .shape = json["shape"].get<Shape>(),
                      .type_name = json["dtype"].get<std::string>(),
                      .dtype = dtype_named(json["dtype"].get<std::string>())};
  if (tensor.dtype) {
    // In floating point, since a damaged shape can overflow an integer.
    auto needed = static_cast<double>(size_of(*tensor.dtype));
    for (const int64_t extent : tensor.shape) needed *= static_cast<double>(extent);
    if (needed != static_cast<double>(tensor.bytes)) {
      refuse("{}: tensor \"{}\" is {} {}, which takes {} bytes, but has {}", file->name(), name,
             tensor.type_name, tensor.shape, needed, tensor.bytes);
    }
  }
  return tensor;
}

// The format asks that the tensors cover the rest of the file, with no hole and no overlap.
void check_coverage(const StoredTensors& tensors, const File& file, int64_t data_offset) {
  std::vector<std::tuple<int64_t, int64_t, std::string>> ranges;
  for (const auto& [name, tensor] : tensors) ranges.emplace_back(tensor.offset, tensor.bytes, name);
  std::ranges::sort(ranges);
  int64_t end = data_offset;
  for (const auto& [offset, bytes, name] : ranges) {
    if (offset != end) {
      refuse("{}: tensor \"{}\" {} the one before it", file.name(), name,
             offset < end ? "overlaps" : "leaves a gap after");
    }
    end += bytes;
  }
  if (end != file.size_bytes()) {
    refuse(
        "{}: {}: the header describes {} bytes, but the file has {}\n  Download or copy it again.",
        file.name(), end > file.size_bytes() ? "truncated" : "inconsistent", end,
        file.size_bytes());
  }
}

StoredTensors read_shards(const std::filesystem::path& index_path) {
  const Json weight_map = read_json_object(index_path).value("weight_map", Json());
  if (!weight_map.is_object()) refuse("{}: \"weight_map\" is missing", index_path.string());
  std::set<std::string> shards;
  for (const auto& [name, shard] : weight_map.items()) {
    if (!shard.is_string() || shard.get<std::string>().find('/') != std::string::npos) {
      refuse("{}: \"{}\" must map to a file in the same folder", index_path.string(), name);
    }
    shards.insert(shard.get<std::string>());
  }
  StoredTensors tensors;
  for (const std::string& shard : shards) {
    StoredTensors repeated = read_safetensors(index_path.parent_path() / shard);
    tensors.merge(repeated);
    for (const auto& [name, tensor] : repeated) {
      refuse("{}: tensor \"{}\" is also in {}", tensor.file->name(), name,
             tensors[name].file->name());
    }
  }
  for (const auto& [name, shard] : weight_map.items()) {
    if (!tensors.contains(name)) {
      refuse("{}: lists \"{}\" in {}, which does not hold it", index_path.string(), name,
             shard.get<std::string>());
    }
  }
  return tensors;
}

}  // namespace

int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

StoredTensors read_safetensors(const std::filesystem::path& path) {
  File opened = File::open_watched(path);
  const std::string text = read_header(opened);
  const Json header = parse_json_object(text, path.string() + " (header)");
  const auto file = std::make_shared<const File>(std::move(opened).direct());
  const int64_t data_offset = kLengthBytes + std::ssize(text);
  StoredTensors tensors;
  for (const auto& [name, json] : header.items()) {
    if (name != "__metadata__") tensors[name] = parse_tensor(name, json, file, data_offset);
  }
  check_coverage(tensors, *file, data_offset);
  return tensors;
}

StoredTensors read_safetensors_folder(const std::filesystem::path& folder) {
  if (const auto path = folder / "model.safetensors"; exists(path)) return read_safetensors(path);
  if (const auto path = folder / "model.safetensors.index.json"; exists(path)) {
    return read_shards(path);
  }
  refuse(
      "{}: no model.safetensors or model.safetensors.index.json\n"
      "  Only safetensors weights are read. Transformers' save_pretrained writes them.",
      folder.string());
}

int64_t total_bytes(const StoredTensors& tensors) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.bytes;
  return bytes;
}

void read_in_pieces(const StoredTensor& tensor,
                    const std::function<void(int64_t, std::span<const std::byte>)>& use) {
  const File file = tensor.file->buffered();
  std::vector<std::byte> piece;
  for (int64_t done = 0; done < tensor.bytes; done += kMiB) {
    piece.resize(std::min(kMiB, tensor.bytes - done));
    file.read(tensor.offset + done, piece.data(), std::ssize(piece));
    use(done, piece);
  }
}

bool is_all_zeros(const StoredTensor& tensor) {
  bool zeros = true;
  read_in_pieces(tensor, [&](int64_t /*offset*/, std::span<const std::byte> bytes) {
    zeros = zeros && std::ranges::count(bytes, std::byte{0}) == std::ssize(bytes);
  });
  return zeros;
}

bool same_contents(const StoredTensor& a, const StoredTensor& b) {
  if (a.type_name != b.type_name || a.shape != b.shape) return false;
  const File file_a = a.file->buffered();
  const File file_b = b.file->buffered();
  std::vector<char> part_a;
  std::vector<char> part_b;
  for (int64_t done = 0; done < a.bytes && part_a == part_b; done += kMiB) {
    const int64_t bytes = std::min(kMiB, a.bytes - done);
    part_a.resize(bytes);
    part_b.resize(bytes);
    file_a.read(a.offset + done, part_a.data(), bytes);
    file_b.read(b.offset + done, part_b.data(), bytes);
  }
  return part_a == part_b;
}

}  // namespace headrace
