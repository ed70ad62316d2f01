#pragma once

#include "train/forecast.h"

namespace headrace {

// What a run needs of its disks: scratch space, the checkpoints that are kept, the one that is
// being written, the state that a round falls back to, and the export, with a copy of the tensors
// that go into it unchanged.
class DiskNeeds {
 public:
  // With `disk_bytes`, all of it goes on one disk of that size, and not on this machine's.
  DiskNeeds(const PlanRequest& request, std::optional<int64_t> disk_bytes);

  int64_t checkpoint_bytes() const { return checkpoint_bytes_; }
  int64_t checkpoints() const { return checkpoints_; }
  int64_t export_bytes() const { return export_bytes_; }
  // If the run's folder is on a tmpfs.
  int64_t bytes_in_ram() const { return out_.in_memory ? output_bytes() : 0; }

  // Whether all but the scratch space fits, and then what that may take.
  bool leaves_room() const { return output_bytes() <= out_.free_bytes; }
  int64_t scratch_budget() const;

  // Why a run that needs this much scratch space cannot start.
  std::string describe_shortage(int64_t scratch_bytes) const;

 private:
  int64_t output_bytes() const;

  const PlanRequest& request_;
  Volume out_;
  Volume scratch_;
  bool is_local_;
  int64_t checkpoint_bytes_ = 0;
  int64_t checkpoints_ = 0;
  int64_t fallback_bytes_ = 0;
  int64_t unused_bytes_;
  int64_t export_bytes_;
};

}  // namespace headrace
