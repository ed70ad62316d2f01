#pragma once

#include "run/task.h"
#include "train/trainer.h"

namespace headrace {

// The weights and optimizer state that a trainer can be put back to, bit for bit. They are a
// checkpoint's records in a file with no name, or before the first update the model's own files.
class TrainerFallback final : public Fallback {
 public:
  // Takes the trainer's present state. The trainer must outlive it.
  TrainerFallback(Trainer& trainer, const Model& model, const std::filesystem::path& folder);

  void take() override;
  void finish() override;
  void restore() override;

 private:
  Trainer& trainer_;
  std::vector<FileRange> records_;
  Origin origin_;
  bool is_saving_ = false;
};

}  // namespace headrace
