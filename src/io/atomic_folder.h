#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string_view>

#include "io/file.h"
#include "io/folder_lock.h"

namespace headrace {

// The hidden neighbour that `path` is written as until it is whole.
std::filesystem::path unfinished_name(const std::filesystem::path& path);

// A folder that appears whole or not at all. Its files are written under a neighbouring name, and
// commit() flushes and renames them. Without a commit, the destructor removes them; what a kill
// leaves behind is removed by the next AtomicFolder for the same destination.
class AtomicFolder {
 public:
  // Throws InputError while another one has this destination.
  explicit AtomicFolder(std::filesystem::path destination);
  ~AtomicFolder();
  AtomicFolder(const AtomicFolder&) = delete;
  AtomicFolder& operator=(const AtomicFolder&) = delete;

  // Where to write until the commit.
  const std::filesystem::path& path() const { return staging_; }

  // Fails if the destination holds anything.
  void commit();
  // Leaves the files where they are, as a kill would.
  void abandon() { lock_.reset(); }

 private:
  std::filesystem::path destination_;
  std::filesystem::path staging_;
  std::optional<FolderLock> lock_;  // Until the commit.
};

// Throws InputError, with advice on --out, unless an AtomicFolder can take this place.
void check_vacant(const std::filesystem::path& folder);

// Takes the folder's name away first, so that a kill cannot leave half of it there.
void remove_atomically(const std::filesystem::path& folder);

// Replaces a file, so that it is always either the old one or the new one, whole. `fill` is given
// an empty one. Processes that replace one file take turns, and each takes over what a kill left.
void replace_file(const std::filesystem::path& path, const std::function<void(const File&)>& fill);
void replace_file(const std::filesystem::path& path, std::string_view text);

// Removes what kills left in `parent`, of all the above, where `is_ours` accepts
// the name that it was to get.
void remove_unfinished(const std::filesystem::path& parent,
                       const std::function<bool(std::string_view)>& is_ours);

}  // namespace headrace
