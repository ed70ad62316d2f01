#include "io/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"
#include "io/file_watch.h"

namespace headrace {
namespace {

bool means_no_room(int code) { return code == ENOSPC || code == EDQUOT || code == EFBIG; }

// Repeats pread or pwrite until every byte has moved.
template <class Call, class Byte>
void transfer(const File& file, const char* verb, Call call, int64_t offset, Byte* data,
              int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const int64_t moved = call(file.descriptor(), data + done, bytes - done, offset + done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) {
      const int code = moved == 0 ? ENODATA : errno;
      file.check_unchanged();
      fail_on_disk(file.name(), fmt::format("{} at byte {}", verb, offset + done), code);
    }
    done += moved;
  }
}

}  // namespace

std::string describe_errno(int code) { return std::generic_category().message(code); }

void fail_on_disk(const std::string& name, const std::string& action, int code) {
  const std::string cause = fmt::format(
      "cannot {}: {}", action, code == ENODATA ? "the file ends early" : describe_errno(code));
  if (means_no_room(code)) fail("{}: {}", name, cause);
  throw DiskError(name, cause);
}

File::File(int descriptor, std::string name, Caching caching, std::shared_ptr<FileWatch> watch)
    : descriptor_(descriptor), name_(std::move(name)), watch_(std::move(watch)) {
  if (descriptor_ < 0) {
    const int code = errno;
    if (code == EIO || means_no_room(code)) fail_on_disk(name_, "open", code);
    refuse("{}: {}", name_, describe_errno(code));
  }
  // A file system that refuses this goes through the page cache, which takes the same transfers.
  if (caching == Caching::kDirect) fcntl(descriptor_, F_SETFL, O_DIRECT);
}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)),
      name_(std::move(other.name_)),
      watch_(std::move(other.watch_)) {}

File File::direct() && { return {std::exchange(descriptor_, -1), name_, Caching::kDirect, watch_}; }

File File::buffered() const {
  const std::string path = fmt::format("/proc/self/fd/{}", descriptor_);
  return {::open(path.c_str(), O_RDONLY | O_CLOEXEC), name_, Caching::kBuffered, watch_};
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

File File::open(const std::filesystem::path& path, Caching caching) {
  std::error_code missing;
  if (exists(path, missing) && !is_regular_file(path, missing)) {
    refuse("{}: not a regular file", path.string());
  }
  return {::open(path.c_str(), O_RDONLY | O_CLOEXEC), path, caching};
}

File File::open_watched(const std::filesystem::path& path) {
  File file = open(path);
  file.watch_ = std::make_shared<FileWatch>(file.descriptor_, file.name_);
  return file;
}

File File::create(const std::filesystem::path& path, Caching caching) {
  return {::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), path, caching};
}

File File::reopen(const std::filesystem::path& path) {
  return {::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666), path, Caching::kBuffered};
}

File File::reopen_private(const std::filesystem::path& path, Caching caching) {
  File file(::open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600), path, caching);
  fchmod(file.descriptor_, 0600);
  return file;
}

File File::reopen_exclusive(const std::filesystem::path& path, const std::string& name) {
  while (true) {
    File file(::open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666), name,
              Caching::kBuffered);
    if (flock(file.descriptor_, LOCK_EX) != 0) {
      if (errno == EINTR) continue;
      return file;  // The file system has no locks.
    }
    struct stat held{};
    struct stat named{};
    if (fstat(file.descriptor_, &held) != 0) fail_on_disk(name, "open", errno);
    // Otherwise the one that it waited for has renamed this file.
    if (lstat(path.c_str(), &named) == 0 && named.st_ino == held.st_ino) return file;
  }
}

File File::scratch(const std::filesystem::path& folder, Caching caching) {
  std::string name = "scratch file in " + folder.string();
  int descriptor = ::open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor < 0) {
    std::string path = folder / "headrace-XXXXXX";
    descriptor = mkostemp(path.data(), O_CLOEXEC);
    if (descriptor >= 0) unlink(path.c_str());
  }
  return {descriptor, std::move(name), caching};
}

int64_t File::size_bytes() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) fail("{}: {}", name_, describe_errno(errno));
  return status.st_size;
}

bool File::is_direct() const { return (fcntl(descriptor_, F_GETFL) & O_DIRECT) != 0; }

// Only Linux 6.1 and later tell it. A hole in a file can be read at any alignment, so no trial
// would.
int64_t File::sector_bytes() const {
#ifdef STATX_DIOALIGN
  struct statx status{};
  if (statx(descriptor_, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
      (status.stx_mask & STATX_DIOALIGN) != 0 && status.stx_dio_offset_align != 0) {
    return std::min<int64_t>(std::max(status.stx_dio_offset_align, status.stx_dio_mem_align),
                             kDiskPageBytes);
  }
#endif
  return kDiskPageBytes;
}

void File::check_unchanged() const {
  if (watch_) watch_->check(descriptor_);
}

std::optional<std::string> File::version() const {
  return watch_ ? watch_->version() : std::nullopt;
}

void File::preallocate(int64_t bytes, int64_t offset) const {
  int code = EINTR;
  while (code == EINTR) code = fallocate(descriptor_, 0, offset, bytes - offset) == 0 ? 0 : errno;
  if (code == EOPNOTSUPP) {
    truncate(bytes);
  } else if (code != 0) {
    fail_on_disk(name_, "reserve " + format_size(bytes - offset), code);
  }
}

void File::read(int64_t offset, void* data, int64_t bytes) const {
  transfer(*this, "read", pread, offset, static_cast<char*>(data), bytes);
  check_unchanged();
}

void File::write(int64_t offset, const void* data, int64_t bytes) const {
  transfer(*this, "write", pwrite, offset, static_cast<const char*>(data), bytes);
}

void File::append(std::string_view text) const {
  write(size_bytes(), text.data(), std::ssize(text));
}

void File::truncate(int64_t bytes) const {
  if (ftruncate(descriptor_, bytes) != 0) fail_on_disk(name_, "resize", errno);
}

void File::sync() const {
  if (fsync(descriptor_) != 0) fail_on_disk(name_, "flush", errno);
}

void sync_path(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const int code = descriptor < 0 || fsync(descriptor) != 0 ? errno : 0;
  if (descriptor >= 0) close(descriptor);
  // EINVAL comes from file systems that have no such thing as flushing a folder.
  if (code != 0 && code != EINVAL) fail_on_disk(path, "flush", code);
}

std::filesystem::path cache_folder() {
  if (const char* cache = std::getenv("XDG_CACHE_HOME"); cache != nullptr && *cache != '\0') {
    return std::filesystem::path(cache) / "headrace";
  }
  const char* home = std::getenv("HOME");
  return home != nullptr ? std::filesystem::path(home) / ".cache" / "headrace"
                         : "/var/tmp/headrace";
}

std::filesystem::path choose_scratch(const std::filesystem::path& usual,
                                     const std::optional<std::filesystem::path>& wanted) {
  const std::filesystem::path folder =
      wanted.value_or(volume_of(usual).in_memory ? cache_folder() : usual);
  if (volume_of(folder).in_memory) {
    refuse(
        "{}: this folder is in RAM (tmpfs), so it cannot hold scratch files\n  Name a folder on an "
        "SSD with --disk.",
        folder.string());
  }
  return folder;
}

Volume volume_of(const std::filesystem::path& folder) {
  std::filesystem::path existing = absolute(folder);
  struct stat status{};
  while (stat(existing.c_str(), &status) != 0 && existing.has_relative_path()) {
    existing = existing.parent_path();
  }
  struct statfs system{};
  if (statfs(existing.c_str(), &system) != 0) {
    refuse("{}: {}", folder.string(), describe_errno(errno));
  }
  return {.id = status.st_dev,
          .free_bytes = static_cast<int64_t>(system.f_bavail * system.f_frsize),
          .in_memory = system.f_type == TMPFS_MAGIC || std::cmp_equal(system.f_type, RAMFS_MAGIC)};
}

}  // namespace headrace
