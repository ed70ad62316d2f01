#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace headrace {

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;
inline constexpr int64_t kGiB = 1024 * kMiB;

// The alignment of buffers, offsets and lengths that direct I/O asks for.
inline constexpr int64_t kDiskPageBytes = 4 * kKiB;

constexpr int64_t ceil_div(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }
constexpr int64_t round_down(int64_t value, int64_t unit) { return value / unit * unit; }

// Reads "512MiB", "1.5 GiB", "8GB" (powers of ten), "8g" (powers of two) or a count of bytes.
// Throws InputError.
int64_t parse_size(std::string_view text);

// "1.50 GiB", "312 MiB".
std::string format_size(int64_t bytes);

}  // namespace headrace
