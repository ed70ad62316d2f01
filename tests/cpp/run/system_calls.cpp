#include "run/system_calls.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <mutex>

namespace headrace {
namespace {

using Kind = SystemCall::Kind;

std::mutex hook_mutex;
SystemCallHook::Handler hook;

int64_t intercept(const SystemCall& call) {
  std::unique_lock lock(hook_mutex);
  const bool hooked = hook != nullptr;
  if (!hooked) lock.unlock();
  const int64_t result = hooked ? hook(call) : call.perform();
  if (result < 0) errno = static_cast<int>(-result);
  return result < 0 ? -1 : result;
}

}  // namespace

int64_t SystemCall::perform() const {
  constexpr std::array kNumbers = {SYS_pread64, SYS_pwrite64, SYS_fallocate, SYS_fsync};
  const int64_t number = kNumbers[static_cast<size_t>(kind)];
  const int64_t result = kind == Kind::kReserve ? syscall(number, descriptor, 0, offset, bytes)
                                                : syscall(number, descriptor, data, bytes, offset);
  return result < 0 ? -errno : result;
}

SystemCallHook::SystemCallHook(Handler handler) {
  const std::scoped_lock lock(hook_mutex);
  hook = std::move(handler);
}

SystemCallHook::~SystemCallHook() {
  const std::scoped_lock lock(hook_mutex);
  hook = nullptr;
}

// These take the C library's names, and so its place.
// NOLINTBEGIN(misc-use-internal-linkage)
ssize_t hooked_read(int descriptor, void* data, size_t bytes, off_t offset) __asm__("pread");
ssize_t hooked_write(int descriptor, const void* data, size_t bytes,
                     off_t offset) __asm__("pwrite");
int hooked_reserve(int descriptor, int mode, int64_t offset, int64_t bytes) __asm__("fallocate");
int hooked_sync(int descriptor) __asm__("fsync");
// NOLINTEND(misc-use-internal-linkage)

ssize_t hooked_read(int descriptor, void* data, size_t bytes, off_t offset) {
  return intercept({Kind::kRead, descriptor, static_cast<std::byte*>(data),
                    static_cast<int64_t>(bytes), offset});
}

ssize_t hooked_write(int descriptor, const void* data, size_t bytes, off_t offset) {
  auto* const start = static_cast<std::byte*>(const_cast<void*>(data));
  return intercept({Kind::kWrite, descriptor, start, static_cast<int64_t>(bytes), offset});
}

int hooked_reserve(int descriptor, int /*mode*/, int64_t offset, int64_t bytes) {
  return static_cast<int>(intercept({Kind::kReserve, descriptor, nullptr, bytes, offset}));
}

int hooked_sync(int descriptor) { return static_cast<int>(intercept({Kind::kSync, descriptor})); }

}  // namespace headrace
