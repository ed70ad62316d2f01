#pragma once

#include "plan/hardware/hardware.h"
#include "plan/job.h"
#include "plan/training/schedule.h"

namespace headrace {

// A typical step in the middle of a run.
struct Prediction {
  int64_t tokens = 0;  // Of all ranks. The rest is of one.
  double step_seconds = 0;
  // How long each timeline is busy. The update shares that of compute where it runs on the device.
  double compute_seconds = 0;
  double update_seconds = 0;
  double link_seconds = 0;  // In the busier direction, as is the remote tier's.
  double disk_seconds = 0;
  double remote_seconds = 0;
  double network_seconds = 0;
  double recompute_seconds = 0;  // Within compute_seconds.
  double wait_seconds = 0;       // The device is idle, or its cores serve transfers.
  int64_t disk_read_bytes = 0;
  int64_t disk_write_bytes = 0;

  double seconds_per_token() const { return step_seconds / static_cast<double>(tokens); }
  // "compute", "update", "link", "disk", "remote" or "network".
  const char* limited_by() const;
};

// Runs the real schedule of such a step through the real page table, in simulated time. An action
// takes what its Work costs, and a transfer queues for its channel.
Prediction replay_step(const Model& model, const Layout& layout, const Slots& slots, const Job& job,
                       const Hardware& hardware);

// What a stage usually gets of a micro-batch of so many tokens.
Rows typical_rows(const Model& model, const Layout& layout, const Job& job, int32_t stage,
                  int64_t tokens);

}  // namespace headrace
