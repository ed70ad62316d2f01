#include "base/sizes.h"

#include <cctype>
#include <charconv>
#include <cmath>

#include "base/error.h"

namespace headrace {
namespace {

// Bytes in one `unit` (lower case), or 0 if there is no such unit.
double unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t index = std::string_view("kmgtp").find(unit.front());
  if (index == std::string_view::npos) return 0;
  const auto power = static_cast<double>(index + 1);
  unit.remove_prefix(1);
  if (unit == "b") return std::pow(1000.0, power);
  return unit.empty() || unit == "i" || unit == "ib" ? std::pow(1024.0, power) : 0;
}

}  // namespace

int64_t parse_size(std::string_view text) {
  std::string plain;
  for (const unsigned char c : text) {
    if (c != ' ') plain.push_back(static_cast<char>(std::tolower(c)));
  }
  double number = 0;
  const char* end = plain.data() + plain.size();
  const auto [unit, status] = std::from_chars(plain.data(), end, number, std::chars_format::fixed);
  const double bytes = status == std::errc() ? number * unit_bytes({unit, end}) : 0;
  if (std::isnan(bytes) || bytes < 1 || bytes > 0x1p60) {
    refuse("\"{}\" is not a size\n  Sizes read as 512MiB, 8GiB, 8GB or 8g.", text);
  }
  return std::llround(bytes);
}

std::string format_size(int64_t bytes) {
  if (bytes < kKiB) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / kKiB;
  std::string_view prefixes = "KMGTPE";
  for (; value >= 1024; prefixes.remove_prefix(1)) value /= 1024;
  const int decimals = (value < 100 ? 1 : 0) + (value < 10 ? 1 : 0);
  return fmt::format("{:.{}f} {}iB", value, decimals, prefixes.front());
}

}  // namespace headrace
