#pragma once

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "base/error.h"
#include "base/random.h"

namespace headrace {

// A new folder under the working directory, which unlike /tmp is seldom a tmpfs.
class TempFolder {
 public:
  TempFolder() {
    std::string name = "test-XXXXXX";
    HEADRACE_CHECK(mkdtemp(name.data()) != nullptr, "cannot make a temporary folder");
    path_ = name;
  }
  ~TempFolder() {
    std::error_code ignored;
    remove_all(path_, ignored);
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

  std::filesystem::path write(const std::string& name, const std::string& bytes) const {
    std::ofstream(path_ / name, std::ios::binary) << bytes;
    return path_ / name;
  }

 private:
  std::filesystem::path path_;
};

inline std::string contents_of(const std::filesystem::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(seed) {}

  // Both ends are included.
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_bits(seed_, draws_++) % (high - low + 1));
  }
  bool flip() { return between(0, 1) == 1; }

  std::string bytes(int64_t count) {
    std::string text(count, '\0');
    for (char& byte : text) byte = static_cast<char>(between(0, 255));
    return text;
  }

 private:
  uint64_t seed_;
  uint64_t draws_ = 0;
};

template <class Exception = InputError>
auto throws(const std::string& part) {
  return testing::ThrowsMessage<Exception>(testing::HasSubstr(part));
}

}  // namespace headrace
