#pragma once

#include <future>

#include "io/atomic_folder.h"
#include "train/checkpoint/checkpoint.h"
#include "train/checkpoint/disk_reserve.h"

namespace headrace {

// Young's rule: the interval that loses the least time to saves and to failures together.
double checkpoint_interval_seconds(double save_seconds);

// By --save-every, or else by that rule.
bool is_save_due(const RunOptions& options, int64_t step, int64_t saved_step,
                 double unsaved_seconds, double save_seconds);

// Decides when to save, and sees each checkpoint through. The trainer writes the tensors behind its
// next pass; a thread then adds the rest, flushes, renames, and removes old checkpoints. Until that
// rename, the earlier checkpoints are untouched.
//
// Among ranks, each writes its own slices into the one file, and the leader does the rest. All but
// poll() must be called by all of them.
//
// For one thread. All that it is given must outlive it.
class Checkpointer {
 public:
  // `on_saved` gets the report of each save.
  Checkpointer(const RunFolder& folder, const RunOptions& options, const Model& model,
               const Hardware& hardware, const SideFiles& side_files, Trainer& trainer,
               std::function<void(Json)> on_saved);

  bool is_due(int64_t step, int64_t saved_step) const;
  bool is_saving() const { return tensors_ != nullptr; }
  // Claims the disk space of the next checkpoint, unless a save is under way or none is to be.
  // Throws Error if there is no room.
  void reserve_next();
  // That space, or 0.
  int64_t next_bytes() const { return options_.saves() && !is_saving() ? bytes_ + side_bytes_ : 0; }
  int64_t reserved_bytes() const { return reserve_.held_bytes(); }

  // Finishes the last save first. `facts` is as for describe_checkpoint.
  void begin(Json facts);
  // Moves a save along without waiting. To be called between tasks.
  void poll();
  // After a pass. Ranks cannot poll, so this is where they put their slices together.
  void end_pass();
  void finish();

  // Removes all but the newest ones that are to be kept.
  void prune() const;

 private:
  const Group& group() const { return options_.team.all; }
  void finish_tensors();
  void start_commit(SliceChecksums checksums);
  void report();

  const RunFolder& folder_;
  const RunOptions& options_;
  const Model& model_;
  const SideFiles& side_files_;
  Trainer& trainer_;
  std::function<void(Json)> on_saved_;
  double disk_bytes_per_second_;
  int64_t bytes_;
  int64_t side_bytes_;  // Of all but the records.
  DiskReserve reserve_;
  double save_seconds_;  // Predicted, until one is measured.
  double begun_seconds_;

  Json facts_;
  std::shared_ptr<const File> tensors_;
  std::unique_ptr<AtomicFolder> folder_in_progress_;
  std::future<double> commit_;  // Gives the time of the flush. Its destructor waits for it.
};

}  // namespace headrace
