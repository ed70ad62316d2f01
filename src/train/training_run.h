#pragma once

#include "run/run.h"
#include "train/language_task.h"
#include "train/run_inputs.h"

namespace headrace {

// One fine-tuning, from a model folder or RUN's last checkpoint to RUN/model. Construct it, fill
// its data, and run it once.
class TrainingRun : public RunInputs {
 public:
  // Checks the device, the model's files and the folders, but reads no weights yet.
  explicit TrainingRun(TrainingOptions options);

  // Plans, loads, trains and exports. `side_files` go beside the weights, and `inputs`, which says
  // what the data and the model were made from, into the recipe. Returns a summary as JSON; after a
  // stop, that is `stopped` and `saved_step` alone.
  std::string run(const SideFiles& side_files, const EventHandler& on_event,
                  Json inputs = Json::object());

 private:
  class Loader;

  RunFolder folder_;
  bool has_started_ = false;
};

}  // namespace headrace
