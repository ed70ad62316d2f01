#include "io/file_watch.h"

#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "io/file.h"

namespace headrace {
namespace {

constexpr int64_t kNanosecondsInSecond = 1'000'000'000;

int64_t nanoseconds_of(const timespec& time) {
  // Unsigned, as a file may claim any date.
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * kNanosecondsInSecond +
                              time.tv_nsec);
}

// It follows the file through renames.
std::string present_path(int descriptor) {
  std::error_code ignored;
  return std::filesystem::read_symlink(fmt::format("/proc/self/fd/{}", descriptor), ignored);
}

}  // namespace

FileWatch::FileWatch(int descriptor, std::string name)
    : name_(std::move(name)), opened_(stamp_of(descriptor)) {
  accepted_.path = present_path(descriptor);
  settle(opened_);
}

FileWatch::Stamp FileWatch::stamp_of(int descriptor) const {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) fail_on_disk(name_, "check the file", errno);
  return {status.st_dev,
          status.st_ino,
          status.st_size,
          nanoseconds_of(status.st_mtim),
          nanoseconds_of(status.st_ctim),
          {status.st_nlink, status.st_mode, status.st_uid, status.st_gid, ""}};
}

// Linux's clock for files ticks at least every 10 ms, and FAT's every 2 s.
void FileWatch::settle(const Stamp& stamp) const {
  using std::chrono::nanoseconds;
  const bool is_coarse = stamp.changed_nanoseconds % kNanosecondsInSecond == 0;
  const nanoseconds tick = std::chrono::milliseconds(is_coarse ? 2000 : 15);
  const nanoseconds age =
      std::chrono::system_clock::now().time_since_epoch() - nanoseconds(stamp.changed_nanoseconds);
  std::this_thread::sleep_for(std::min(tick, tick - age));
}

void FileWatch::check(int descriptor) {
  if (!has_changed_ && !accept(descriptor)) has_changed_ = true;
  if (has_changed_) {
    fail(
        "{}: the file has changed while it was in use\n  Start again. To replace a file that is in "
        "use, write a new one and rename it over the old.",
        name_);
  }
}

bool FileWatch::is_as_opened(const Stamp& stamp) const {
  return stamp.bytes == opened_.bytes && stamp.modified_nanoseconds == opened_.modified_nanoseconds;
}

// A writer can set the time of modification back, as `cp -p` does, but not the time of change. So
// that may move only together with an attribute that explains it.
bool FileWatch::accept(int descriptor) {
  Stamp now = stamp_of(descriptor);
  if (!is_as_opened(now)) return false;
  if (now.changed_nanoseconds == accepted_nanoseconds_) return true;
  // A rename or a chmod that is under way has not made all of its changes yet.
  settle(now);
  const std::scoped_lock lock(mutex_);
  now = stamp_of(descriptor);
  now.attributes.path = present_path(descriptor);
  const bool is_explained =
      now.changed_nanoseconds == accepted_nanoseconds_ || now.attributes != accepted_;
  if (!is_as_opened(now) || !is_explained) return false;
  accepted_ = now.attributes;
  accepted_nanoseconds_ = now.changed_nanoseconds;
  return true;
}

std::optional<std::string> FileWatch::version() const {
  if (opened_.changed_nanoseconds % kNanosecondsInSecond == 0) return std::nullopt;
  return fmt::format("{} {} {} {} {}", opened_.device, opened_.inode, opened_.bytes,
                     opened_.modified_nanoseconds, opened_.changed_nanoseconds);
}

}  // namespace headrace
