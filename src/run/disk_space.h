#pragma once

#include "base/sizes.h"
#include "run/run_folder.h"

namespace headrace {

// Side files, metrics and the file system's own needs.
inline constexpr int64_t kSpareDiskBytes = 32 * kMiB;

// Why --disk-size does not allow this much scratch space.
std::string describe_excess(int64_t scratch_bytes, int64_t allowed_bytes);

// Throws InputError unless `folder` has the room.
void check_scratch(const std::filesystem::path& folder, int64_t bytes);

// Disk space that a run holds for something that it will write, so that a disk which fills in the
// meantime cannot cost it its weights. It is a file with no name, which the system frees however
// the run ends. Among ranks, only the leader holds any.
class DiskReserve {
 public:
  // `purpose` is the path in the folder that the space is for. It holds none yet.
  DiskReserve(const RunFolder& folder, std::filesystem::path purpose);

  // From now on this much, and a little more for small files. Throws Error if it cannot be had.
  void hold(int64_t bytes);
  // The same where the writing may as well be tried without.
  void hold_if_free(int64_t bytes);
  // To be called just before the writing.
  void release();

  int64_t held_bytes() const { return held_bytes_; }

 private:
  void resize(int64_t bytes);

  std::filesystem::path purpose_;
  std::optional<File> file_;
  int64_t held_bytes_ = 0;
};

}  // namespace headrace
