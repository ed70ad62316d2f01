#pragma once

#include <memory>

#include "run/checkpoint.h"
#include "run/options.h"
#include "run/reporter.h"
#include "run/run_folder.h"
#include "run/task.h"

namespace headrace {

// Brings a task to its first step, from nothing or from a checkpoint. Each may throw Stopped.
class TaskLoader {
 public:
  virtual ~TaskLoader() = default;

  virtual void prepare() {}
  // Throws InputError unless this is the recipe of the run that is asked for.
  virtual void check_finished(const Json& recipe) = 0;
  // If it throws DiskError for a damaged checkpoint, it is called again with an earlier one.
  virtual void load(const Checkpoint* checkpoint) = 0;
  // After that. The loader must outlive the task.
  virtual std::unique_ptr<Task> make_task() = 0;
};

// A whole run: from the folder's last checkpoint, if it has one, to its model. Returns the summary.
// After a stop, that is `stopped` and any `saved_step` alone. What the options leave open and a
// checkpoint says is filled in.
Json run_task(TaskLoader& loader, RunOptions& options, const RunFolder& folder, Reporter& reporter);

}  // namespace headrace
