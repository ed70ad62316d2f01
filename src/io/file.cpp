#include "io/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {
namespace {

// Repeats pread or pwrite until every byte has moved.
template <class Call, class Byte>
void transfer(const File& file, const char* verb, Call call, int64_t offset, Byte* data,
              int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const int64_t moved = call(file.descriptor(), data + done, bytes - done, offset + done);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) {
      fail("{}: cannot {} at byte {}: {}", file.name(), verb, offset + done,
           moved == 0 ? "the file ends there" : describe_errno(errno));
    }
    done += moved;
  }
}

}  // namespace

std::string describe_errno(int code) { return std::generic_category().message(code); }

File::File(int descriptor, std::string name, Caching caching)
    : descriptor_(descriptor), name_(std::move(name)) {
  if (descriptor_ < 0) refuse("{}: {}", name_, describe_errno(errno));
  // A file system that refuses this goes through the page cache, which takes the same transfers.
  if (caching == Caching::kDirect) fcntl(descriptor_, F_SETFL, O_DIRECT);
}

File::File(File&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)), name_(std::move(other.name_)) {}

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

File File::create(const std::filesystem::path& path) {
  return {::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), path,
          Caching::kBuffered};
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

void File::preallocate(int64_t bytes) const {
  if (fallocate(descriptor_, 0, 0, bytes) == 0) return;
  if (errno == EOPNOTSUPP && ftruncate(descriptor_, bytes) == 0) return;
  refuse("{}: cannot reserve {}: {}", name_, format_size(bytes), describe_errno(errno));
}

void File::read(int64_t offset, void* data, int64_t bytes) const {
  transfer(*this, "read", pread, offset, static_cast<char*>(data), bytes);
}

void File::write(int64_t offset, const void* data, int64_t bytes) const {
  transfer(*this, "write", pwrite, offset, static_cast<const char*>(data), bytes);
}

void File::sync() const {
  if (fsync(descriptor_) != 0) fail("{}: cannot flush: {}", name_, describe_errno(errno));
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
