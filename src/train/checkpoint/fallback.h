#pragma once

#include "train/trainer.h"

namespace headrace {

// The weights and optimizer state that a trainer can be put back to, bit for bit. They are a
// checkpoint's records in a file with no name, or before the first update the model's own files.
//
// It shares the trainer's one save with the checkpoints: finish theirs before calling this, and
// call finish() before they begin. The trainer must outlive it.
class Fallback {
 public:
  // Takes the trainer's present state.
  Fallback(Trainer& trainer, const Model& model, const std::filesystem::path& folder);

  // The state is written behind the trainer's next pass.
  void take();
  void finish();
  void restore();

 private:
  Trainer& trainer_;
  std::vector<FileRange> records_;
  Origin origin_;
  bool is_saving_ = false;
};

}  // namespace headrace
