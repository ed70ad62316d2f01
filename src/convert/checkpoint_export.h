#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace headrace {

struct CheckpointExport {
  std::filesystem::path run;  // Or one of its checkpoints.
  std::optional<int64_t> step;
  std::filesystem::path out;
  std::optional<int64_t> ram_bytes;
  // Gets the fraction that is done, after each slice. It may throw to abort.
  std::function<void(double)> on_progress = nullptr;
};

// Writes a model folder from a checkpoint: the one that is named, or else the newest whole one. It
// takes the memory of one slice, needs neither the source model nor the run's lock, and changes
// nothing in the run. Returns `model`, `checkpoint`, `step` and `warnings` as JSON.
std::string export_checkpoint(const CheckpointExport& request);

}  // namespace headrace
