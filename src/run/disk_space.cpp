#include "run/disk_space.h"

#include "plan/hardware/machine.h"

namespace headrace {

std::string describe_excess(int64_t scratch_bytes, int64_t allowed_bytes) {
  return fmt::format(
      "too little disk: this run needs {} of scratch space, but --disk-size allows {}\n  The "
      "smallest budget that works is --disk-size {}MiB. A larger --ram lowers it.",
      format_size(scratch_bytes), format_size(allowed_bytes), advised_mib(scratch_bytes));
}

void check_scratch(const std::filesystem::path& folder, int64_t bytes) {
  const int64_t free_bytes = volume_of(folder).free_bytes;
  if (free_bytes >= bytes + kSpareDiskBytes) return;
  refuse("too little disk: this run needs {}, but {} has {} free\n  Free some, or choose another.",
         format_size(bytes + kSpareDiskBytes), folder.string(), format_size(free_bytes));
}

DiskReserve::DiskReserve(const RunFolder& folder, std::filesystem::path purpose)
    : purpose_(std::move(purpose)) {
  if (folder.group().is_leader()) file_.emplace(File::scratch(folder.path()));
}

// Headers, manifests and the file system's own records grow with what they describe.
void DiskReserve::hold(int64_t bytes) { resize(bytes + bytes / 4096 + kMiB); }

void DiskReserve::hold_if_free(int64_t bytes) {
  try {
    hold(bytes);
  } catch (const Error&) {
    release();
  }
}

void DiskReserve::release() { resize(0); }

void DiskReserve::resize(int64_t bytes) {
  // A claim that failed may have taken a part, which only a release gives back.
  if (!file_ || (bytes == held_bytes_ && bytes > 0)) return;
  try {
    bytes > held_bytes_ ? file_->preallocate(bytes, held_bytes_) : file_->truncate(bytes);
  } catch (const TransientError&) {
    throw;
  } catch (const Error& no_room) {
    fail("{}{}", purpose_.string(), std::string_view(no_room.what()).substr(file_->name().size()));
  }
  held_bytes_ = bytes;
}

}  // namespace headrace
