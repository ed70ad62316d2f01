#include "train/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "base/error.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// Returns whether the folder is new.
bool make_folder(const fs::path& path) {
  std::error_code error;
  const bool made = create_directories(path, error);
  if (error) refuse("{}: cannot make this folder: {}", path.string(), error.message());
  return made;
}

fs::path cache_folder() {
  if (const char* cache = std::getenv("XDG_CACHE_HOME"); cache != nullptr && *cache != '\0') {
    return fs::path(cache) / "headrace";
  }
  const char* home = std::getenv("HOME");
  return home != nullptr ? fs::path(home) / ".cache" / "headrace" : fs::path("/var/tmp");
}

fs::path choose_scratch(const fs::path& run, const std::optional<fs::path>& wanted) {
  const fs::path folder = wanted.value_or(volume_of(run).in_memory ? cache_folder() : run);
  if (volume_of(folder).in_memory) {
    refuse(
        "{}: this folder is in RAM (tmpfs), so it cannot hold scratch files\n  Name a folder on an "
        "SSD with --disk.",
        folder.string());
  }
  return folder;
}

}  // namespace

RunFolder::RunFolder(fs::path path, const std::optional<fs::path>& scratch,
                     const fs::path& source_model)
    : path_(std::move(path)), scratch_(choose_scratch(path_, scratch)) {
  std::error_code missing;
  if (equivalent(path_, source_model, missing)) {
    refuse("{}: this is the source model, which is never written\n  Choose another --out.",
           path_.string());
  }
  if (exists(symlink_status(model(), missing))) {
    refuse("{}: a model is already there, and is never overwritten\n  Choose another --out.",
           model().string());
  }
  if (scratch_ != path_) make_folder(scratch_);
  made_ = make_folder(path_);
  lock_ = open(path_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (lock_ < 0 || access(path_.c_str(), W_OK) != 0) {
    const int code = errno;
    close(lock_);
    refuse("{}: {}", path_.string(), describe_errno(code));
  }
  // Any other failure means that the file system has no locks.
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(lock_);
    refuse("{}: another process is training into this folder", path_.string());
  }
}

RunFolder::~RunFolder() {
  if (made_) rmdir(path_.c_str());
  close(lock_);
}

File RunFolder::create(const std::string& name) const {
  unlink((path_ / name).c_str());
  return File::create(path_ / name);
}

}  // namespace headrace
