#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/sizes.h"

// Numbers in the files under /proc and /sys.
namespace headrace {

// The number after the word `key` in a file, or with no key the one that opens it.
inline std::optional<int64_t> read_system_number(const std::filesystem::path& path,
                                                 const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// In bytes. Throws Error if the file lacks the key.
inline int64_t read_system_kib(const char* path, const char* key) {
  const std::optional<int64_t> kib = read_system_number(path, key);
  if (!kib) fail("{} has no field {}", path, key);
  return *kib * kKiB;
}

}  // namespace headrace
