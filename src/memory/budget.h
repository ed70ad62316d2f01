#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

namespace headrace {

// A cap on one kind of memory. Memory is charged before it is taken, and for the rest of the run.
// The plan is made to fit, so this is the backstop that turns a wrong prediction into an error and
// not into swapping. Thread-safe.
class Budget {
 public:
  // `used_bytes` is what the process holds already.
  Budget(std::string name, int64_t limit_bytes, int64_t used_bytes = 0)
      : name_(std::move(name)), limit_bytes_(limit_bytes), used_bytes_(used_bytes) {}

  // Throws Error, and charges nothing, if the bytes do not fit.
  void charge(int64_t bytes, std::string_view purpose);

  int64_t limit_bytes() const { return limit_bytes_; }
  int64_t free_bytes() const { return limit_bytes_ - used_bytes_; }

 private:
  std::string name_;
  int64_t limit_bytes_;
  std::atomic<int64_t> used_bytes_;
};

}  // namespace headrace
