#include "table/array_file.h"

#include <fmt/ranges.h>

#include <charconv>
#include <ranges>

#include "base/sizes.h"
#include "io/json.h"

namespace headrace {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kNpyMagic = "\x93NUMPY";
// NumPy's own reader stops at 10,000.
constexpr int64_t kMostNpyHeaderBytes = 64 * kKiB;
constexpr int64_t kMostDimensions = 32;

struct TypeNames {
  at::ScalarType type;
  std::string_view in_npy;  // Without the byte order.
  std::string_view in_safetensors;
};

constexpr TypeNames kTypes[] = {
    {at::kFloat, "f4", "F32"},         {at::kHalf, "f2", "F16"},
    {at::kDouble, "f8", "F64"},        {at::kBFloat16, "", "BF16"},
    {at::kChar, "i1", "I8"},           {at::kShort, "i2", "I16"},
    {at::kInt, "i4", "I32"},           {at::kLong, "i8", "I64"},
    {at::kByte, "u1", "U8"},           {at::kUInt16, "u2", "U16"},
    {at::kUInt32, "u4", "U32"},        {at::kUInt64, "u8", "U64"},
    {at::kBool, "b1", "BOOL"},         {at::kComplexFloat, "c8", "C64"},
    {at::kComplexDouble, "c16", ""},   {at::kFloat8_e4m3fn, "", "F8_E4M3"},
    {at::kFloat8_e5m2, "", "F8_E5M2"},
};

at::ScalarType type_named(const File& file, std::string_view name,
                          std::string_view TypeNames::* spelling) {
  const auto* found = std::ranges::find(kTypes, name, spelling);
  if (name.empty() || found == std::end(kTypes)) {
    refuse("{}: its type \"{}\" is not a plain number\n  Save it as float32, for example.",
           file.name(), name.substr(0, 40));
  }
  return found->type;
}

// The header is a Python literal, of which NumPy writes one form.
class NpyHeader {
 public:
  explicit NpyHeader(const File& file) : file_(file) {
    const auto read = [&](int64_t offset, void* data, int64_t bytes) {
      if (offset + bytes > file.size_bytes()) {
        refuse("{}: truncated: the file ends inside its header", file.name());
      }
      file.read(offset, data, bytes);
    };
    uint8_t version = 0;
    read(6, &version, 1);
    const int64_t length_bytes = version == 1 ? 2 : 4;
    uint32_t length = 0;
    read(8, &length, length_bytes);
    if (version < 1 || version > 3 || length > kMostNpyHeaderBytes) damaged();
    text_.resize(length);
    read(8 + length_bytes, text_.data(), length);
    std::erase(text_, ' ');
    // With a wrong length, the rows would be read from the wrong place.
    if (!text_.ends_with("}\n")) damaged();
    std::ranges::replace(text_, '"', '\'');
    data_offset = 8 + length_bytes + length;
  }

  at::ScalarType type() const {
    if (value_of("descr").starts_with('[')) type_named(file_, "record", &TypeNames::in_npy);
    const std::string_view name = between(value_of("descr"), '\'', '\'');
    if (name.starts_with('>') && name.substr(2) != "1") {
      refuse("{}: its numbers are big-endian\n  Save array.astype(\"<{}\") instead.", file_.name(),
             name.substr(1, 4));
    }
    return type_named(file_, name.substr(name.empty() ? 0 : 1), &TypeNames::in_npy);
  }

  bool is_column_major() const { return value_of("fortran_order").starts_with("True"); }

  Shape shape() const {
    Shape extents;
    for (const auto& part : std::views::split(between(value_of("shape"), '(', ')'), ',')) {
      if (part.empty()) continue;
      int64_t& extent = extents.emplace_back(-1);
      const char* end = part.data() + part.size() - (part.back() == 'L' ? 1 : 0);  // Of Python 2.
      if (std::from_chars(part.data(), end, extent).ptr != end || extent < 0) damaged();
    }
    return extents;
  }

  int64_t data_offset = 0;

 private:
  [[noreturn]] void damaged() const { refuse("{}: its .npy header is damaged", file_.name()); }

  std::string_view value_of(std::string_view key) const {
    const size_t at = text_.find(fmt::format("'{}':", key));
    if (at == std::string::npos) damaged();
    return std::string_view(text_).substr(at + key.size() + 3);
  }

  std::string_view between(std::string_view text, char open, char close) const {
    const size_t end = text.find(close, 1);
    if (!text.starts_with(open) || end == std::string_view::npos) damaged();
    return text.substr(1, end - 1);
  }

  const File& file_;
  std::string text_;
};

// In floating point, since a damaged shape can overflow an integer.
double bytes_in(const ArrayFile& array) {
  auto bytes = static_cast<double>(c10::elementSize(array.type));
  for (const int64_t extent : array.shape) bytes *= static_cast<double>(extent);
  return bytes;
}

ArrayFile open_npy(const File& file) {
  const NpyHeader header(file);
  ArrayFile array{std::make_shared<const File>(File::open_watched(file.name()).direct()),
                  header.data_offset, header.shape(), header.type(), header.is_column_major()};
  const double needed = static_cast<double>(array.offset) + bytes_in(array);
  if (needed > static_cast<double>(file.size_bytes())) {
    refuse(
        "{}: truncated: {} {} takes {:.0f} bytes, but the file has {}\n  Copy or write it again.",
        file.name(), name_of(array.type), array.shape, needed, file.size_bytes());
  }
  return array;
}

ArrayFile open_tensor(const File& file, const std::optional<std::string>& name) {
  const StoredTensors tensors = read_safetensors(file.name());
  const auto found = name ? tensors.find(*name) : tensors.begin();
  if (found == tensors.end() || (!name && tensors.size() > 1)) {
    constexpr int64_t kShown = 8;
    refuse("{}: {}\n  Give name=, one of: {}{}.", file.name(),
           name ? fmt::format("there is no tensor \"{}\"", *name)
                : fmt::format("it holds {} tensors", tensors.size()),
           fmt::join(std::views::keys(tensors) | std::views::take(kShown), ", "),
           tensors.size() > kShown ? ", and more" : "");
  }
  const StoredTensor& tensor = found->second;
  ArrayFile array{tensor.file, tensor.offset, tensor.shape,
                  type_named(file, tensor.type_name, &TypeNames::in_safetensors)};
  if (bytes_in(array) != static_cast<double>(tensor.bytes)) {
    refuse("{}: tensor \"{}\" is {} {}, but has {} bytes", file.name(), found->first,
           tensor.type_name, tensor.shape, tensor.bytes);
  }
  return array;
}

// After its length, in `length_bytes`.
std::string padded_header(std::string_view magic, int64_t length_bytes, std::string text) {
  const int64_t before = std::ssize(magic) + length_bytes;
  const int64_t length = round_up(before + std::ssize(text) + 1, kDiskPageBytes) - before;
  text.resize(length, ' ');
  if (!magic.empty()) text.back() = '\n';
  return std::string(magic).append(reinterpret_cast<const char*>(&length), length_bytes) + text;
}

}  // namespace

std::string name_of(at::ScalarType type) { return fmt::to_string(c10::getDtypeNames(type).first); }

ArrayFile open_array(const std::filesystem::path& path, const std::optional<std::string>& name) {
  const File file = File::open(path);
  std::string start(std::min<int64_t>(file.size_bytes(), 9), '\0');
  file.read(0, start.data(), std::ssize(start));
  const bool is_npy = kNpyMagic.starts_with(start) || start.starts_with(kNpyMagic);
  if (start.starts_with("PK\x03\x04")) {
    refuse(
        "{}: this is an archive, as numpy.savez and torch.save write\n  Write one array with "
        "numpy.save.",
        file.name());
  }
  if (!is_npy && !start.ends_with('{') && path.extension() != ".safetensors") {
    refuse("{}: neither a .npy nor a safetensors file", file.name());
  }
  if (is_npy && name) refuse("{}: a .npy file holds one array, which has no name", file.name());
  ArrayFile array = is_npy ? open_npy(file) : open_tensor(file, name);
  if (array.shape.empty() || array.shape.size() > kMostDimensions) {
    refuse("{}: it has {} dimensions, but a table has from 1 to {}", file.name(),
           array.shape.size(), kMostDimensions);
  }
  return array;
}

std::string array_header(const std::filesystem::path& path, const Shape& shape,
                         at::ScalarType type) {
  const bool is_npy = path.extension() == ".npy";
  if (!is_npy && path.extension() != ".safetensors") {
    refuse("{}: expected a name that ends in .npy or .safetensors", path.string());
  }
  const auto* names = std::ranges::find(kTypes, type, &TypeNames::type);
  if (names == std::end(kTypes) || (is_npy ? names->in_npy : names->in_safetensors).empty()) {
    refuse("{}: such a file cannot hold {}\n  Try {}.", path.string(), name_of(type),
           is_npy ? ".safetensors" : ".npy");
  }
  if (is_npy) {
    return padded_header("\x93NUMPY\x01\x00"sv, 2,
                         fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({},), }}",
                                     names->in_npy, fmt::join(shape, ", ")));
  }
  const int64_t bytes = element_count(shape) * static_cast<int64_t>(c10::elementSize(type));
  const Json rows = {
      {"dtype", names->in_safetensors}, {"shape", shape}, {"data_offsets", {0, bytes}}};
  return padded_header("", 8, to_text({{"__metadata__", {{"format", "pt"}}}, {"rows", rows}}));
}

}  // namespace headrace
