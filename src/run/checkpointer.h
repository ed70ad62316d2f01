#pragma once

#include <future>

#include "run/checkpoint.h"
#include "run/disk_space.h"
#include "run/options.h"
#include "run/reporter.h"
#include "run/task.h"

namespace headrace {

// Young's rule: the interval that loses the least time to saves and to failures together.
double checkpoint_interval_seconds(double save_seconds);

// Decides when to save, and sees each checkpoint through. The task writes the tensors, maybe behind
// its next step. A thread then adds the rest, flushes, renames, and removes old checkpoints. Until
// that rename, the earlier checkpoints are untouched.
//
// Among ranks, each writes its own tensors, and the leader does the rest. All but poll() must be
// called by all of them.
//
// For one thread. All that it is given must outlive it.
class Checkpointer {
 public:
  // It removes all but the newest checkpoints that are to be kept.
  Checkpointer(const RunFolder& folder, const RunOptions& options, Task& task, Reporter& reporter);

  // By --save-every, or else by Young's rule.
  bool is_due(int64_t step, int64_t saved_step) const;
  bool is_saving() const { return is_saving_; }

  // Claims the disk space of the next checkpoint, unless a save is under way or none is to be.
  // Throws Error if there is no room.
  void reserve_next();
  // That space, or 0.
  int64_t next_bytes() const;
  int64_t reserved_bytes() const { return reserve_.held_bytes(); }

  // Finishes the last save first. `manifest` has all but the task's keys. One that is only
  // `passing` pushes no other out.
  void begin(Json manifest, bool passing = false);
  // Moves a save along without waiting.
  void poll();
  // Ranks cannot poll, so this is where they put their tensors together.
  void end_step();
  void finish();

 private:
  const Group& group() const { return folder_.group(); }
  void prune() const;
  void finish_tensors();
  void report();

  const RunFolder& folder_;
  const RunOptions& options_;
  Task& task_;
  Reporter& reporter_;
  DiskReserve reserve_;
  double save_seconds_;  // Predicted, until one is measured.
  double begun_seconds_;

  bool is_saving_ = false;
  bool is_passing_ = false;
  Json manifest_;
  DiskTimes times_;
  std::unique_ptr<AtomicFolder> folder_in_progress_;
  std::future<double> commit_;  // Gives the time of the flush. Its destructor waits for it.
};

}  // namespace headrace
