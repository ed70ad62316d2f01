#include "io/file_watch.h"

#include <sys/inotify.h>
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

std::string link_to(int descriptor) { return fmt::format("/proc/self/fd/{}", descriptor); }

// It follows the file through renames.
std::string present_path(int descriptor) {
  std::error_code ignored;
  return std::filesystem::read_symlink(link_to(descriptor), ignored);
}

// A user may have only 128 instances, and each has one watch for a file.
template <uint32_t kEvents>
int inotify_for() {
  static const int instance = inotify_init1(IN_CLOEXEC);
  return instance;
}

constexpr uint32_t kWrites = IN_MODIFY | IN_CLOSE_WRITE;

}  // namespace

FileWatch::Tripwire::Tripwire(int instance, uint32_t events, int descriptor)
    : instance_(instance), events_(events) {
  was_tripped(descriptor);
}

// An event ends the watch, and the next one has another number.
std::optional<bool> FileWatch::Tripwire::was_tripped(int descriptor) {
  const int last = std::exchange(
      watch_, inotify_add_watch(instance_, link_to(descriptor).c_str(), events_ | IN_ONESHOT));
  if (last < 0 || watch_ < 0) return std::nullopt;
  return watch_ != last;
}

FileWatch::FileWatch(int descriptor, std::string name)
    : name_(std::move(name)),
      writes_(inotify_for<kWrites>(), kWrites, descriptor),
      touches_(inotify_for<IN_ATTRIB>(), IN_ATTRIB, descriptor),
      opened_(stamp_of(descriptor)) {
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
void FileWatch::settle(const Stamp& stamp) {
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
// that may move only together with an attribute that explains it, or if the kernel has seen
// attributes set and no write, as with a chmod to the same mode.
bool FileWatch::accept(int descriptor) {
  Stamp now = stamp_of(descriptor);
  if (!is_as_opened(now)) return false;
  if (now.changed_nanoseconds == accepted_nanoseconds_) return true;
  // A rename or a chmod that is under way has not made all of its changes yet.
  settle(now);
  const std::scoped_lock lock(mutex_);
  const bool is_touched = touches_.was_tripped(descriptor).value_or(false);
  now = stamp_of(descriptor);
  now.attributes.path = present_path(descriptor);
  may_be_written_ = may_be_written_ || writes_.was_tripped(descriptor).value_or(true);
  const bool is_explained = now.changed_nanoseconds == accepted_nanoseconds_ ||
                            now.attributes != accepted_ || (is_touched && !may_be_written_);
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
