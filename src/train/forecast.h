#pragma once

#include "device/device.h"
#include "plan/training/advice.h"
#include "train/data/dataset.h"
#include "train/options.h"

namespace headrace {

// A run that is about to start, or that a user only asks about.
struct PlanRequest {
  const TrainingOptions& options;
  const Model& model;
  Device& device;
  std::filesystem::path scratch_folder;  // It exists.
  const Dataset* data = nullptr;
  DataShape assumed_data;  // If there is none.
  DataShape held_out;

  // Of a run that goes on from a checkpoint.
  std::optional<int64_t> batch_tokens;
  std::optional<int64_t> micro_batch_tokens;
  int64_t steps_done = 0;
  int64_t stored_bytes = 0;  // What its checkpoints take already.

  bool is_dry_run = false;
  std::optional<std::filesystem::path> hardware_file;
  std::function<void()> before_probe = nullptr;
};

struct Forecast {
  Scenario scenario;
  Json json;  // As `plan --json` prints it.
  std::optional<ServingJob> sampling;
};

// From options to budgets, a hardware profile and a plan, and on to what the whole run will take.
// Throws InputError for a budget that cannot work, before it probes if memory is the cause.
Forecast make_forecast(const PlanRequest& request);

}  // namespace headrace
