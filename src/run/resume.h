#pragma once

#include "run/checkpoint.h"
#include "run/reporter.h"
#include "run/run_folder.h"

// Going on with a run of any kind.
namespace headrace {

// How far a run has come. A checkpoint holds it.
struct Progress {
  int64_t step = 0;
  int64_t updates = 0;   // The steps that were neither skipped nor undone.
  int64_t examples = 0;  // Taken from the data, over all epochs.
  int64_t tokens = 0;    // Or whatever else the task's unit is.
  int64_t skips_in_a_row = 0;
  double step_seconds = 0;
  double run_seconds = 0;
  std::string held_out;  // The fingerprint of the data that `losses` were scored on.
  Json losses = Json::object();
  // The last step's line of metrics, while it still waits for its evaluation. Else null.
  Json line;
  int64_t rounds = 0;
  int64_t kept_rounds = 0;
  int64_t undone_updates = 0;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Progress, step, updates, examples, tokens,
                                                skips_in_a_row, step_seconds, run_seconds, held_out,
                                                losses, line, rounds, kept_rounds, undone_updates)

// Calls `load` with each of the folder's checkpoints, newest first, until one proves whole, and
// removes those that did not. If there is none, it calls it with null.
Progress resume(const RunFolder& folder, Reporter& reporter,
                const std::function<void(const Checkpoint*)>& load);

}  // namespace headrace
