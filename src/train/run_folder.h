#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "io/file.h"

namespace headrace {

// The folder that a run writes to, and the one that takes its scratch files.
//
// The constructor makes both and locks the first. It throws InputError if another process holds
// the lock, or if the folder has a finished model. A folder that it made and that is still empty at
// the end is removed again, so a refused run leaves nothing behind.
class RunFolder {
 public:
  // Without `scratch`, scratch files go in the run's folder, or if that is on a tmpfs, in the
  // user's cache folder.
  RunFolder(std::filesystem::path path, const std::optional<std::filesystem::path>& scratch,
            const std::filesystem::path& source_model);
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }
  const std::filesystem::path& scratch() const { return scratch_; }
  std::filesystem::path model() const { return path_ / "model"; }

  // Replaces what an unfinished run left under that name.
  File create(const std::string& name) const;

 private:
  std::filesystem::path path_;
  std::filesystem::path scratch_;
  bool made_ = false;
  int lock_ = -1;
};

}  // namespace headrace
