#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

namespace headrace {

struct SystemCall {
  enum class Kind : uint8_t { kRead, kWrite, kReserve, kSync };

  Kind kind = Kind::kRead;
  int descriptor = -1;
  std::byte* data = nullptr;
  int64_t bytes = 0;
  int64_t offset = 0;

  // Returns the bytes moved, or a negated errno.
  int64_t perform() const;
};

// While it lives, every pread, pwrite, fallocate and fsync of this program goes to `handler`
// instead, one at a time.
class SystemCallHook {
 public:
  using Handler = std::function<int64_t(SystemCall)>;

  explicit SystemCallHook(Handler handler);
  ~SystemCallHook();
  SystemCallHook(const SystemCallHook&) = delete;
  SystemCallHook& operator=(const SystemCallHook&) = delete;
};

}  // namespace headrace
