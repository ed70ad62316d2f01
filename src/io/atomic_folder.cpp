#include "io/atomic_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "io/file.h"

namespace headrace {
namespace {

// Works on files and on folders, whose entries need flushing too.
void sync_path(const std::filesystem::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  const int code = descriptor < 0 || fsync(descriptor) != 0 ? errno : 0;
  if (descriptor >= 0) close(descriptor);
  // EINVAL comes from file systems that have no such thing as flushing a folder.
  if (code != 0 && code != EINVAL) {
    fail("{}: cannot flush: {}", path.string(), describe_errno(code));
  }
}

}  // namespace

AtomicFolder::AtomicFolder(std::filesystem::path destination)
    : destination_(std::move(destination)),
      staging_(destination_.parent_path() / ("." + destination_.filename().string() + ".partial")) {
  std::error_code error;
  remove_all(staging_, error);
  if (!error) create_directories(staging_, error);
  if (error) fail("{}: {}", staging_.string(), error.message());
}

AtomicFolder::~AtomicFolder() {
  std::error_code ignored;
  remove_all(staging_, ignored);
}

void AtomicFolder::commit() {
  for (const auto& entry : std::filesystem::recursive_directory_iterator(staging_)) {
    sync_path(entry.path());
  }
  sync_path(staging_);
  std::error_code error;
  rename(staging_, destination_, error);
  if (error) fail("{}: {}", destination_.string(), error.message());
  sync_path(absolute(destination_).parent_path());
}

}  // namespace headrace
