#pragma once

#include "device/device.h"
#include "infer/cache_memory.h"
#include "infer/speculate/speculator.h"
#include "plan/hardware/machine.h"
#include "plan/serving/speculation_plan.h"

// From options to a plan for inference on this machine.
namespace headrace {

struct ServingOptions : MachineOptions {
  ServingJob job;
  std::vector<std::filesystem::path> adapters;  // PEFT folders. A request names one by its index.
  std::optional<std::filesystem::path> kv_dir;
  std::optional<int64_t> kv_bytes;
  bool always_loads = false;
  SharedTier shared_tier;
  bool takes_fingerprint = false;  // The plan then has those of its identities.
  bool writes_through = false;     // A request ends only once its blocks are in every tier.
  int64_t front_bytes = 0;  // Of the RAM, what the caller will come to need for text and requests.

  std::optional<Speculation> speculation;  // By default it is planned.
  std::optional<std::filesystem::path>
      draft;                       // For Speculation::kModel. It is of the kind that `model` is.
  bool answers_are_short = false;  // No drafter is worth loading for them.
  bool advises = false;            // The plan says what would stream less.
  DraftHooks draft_hooks;
};

struct ServingSetup {
  ServingPlan plan;
  Budgets budgets;
  std::filesystem::path scratch_folder;  // It may not exist.
  std::vector<DiskCacheSite> sites;
  Json json;  // As `plan --json` prints it, but for the speeds.
};

struct ServedModel {
  Model model;  // With its adapters.
  ModelIdentity::Options identity;
  std::filesystem::path heat_file;
};

ServedModel open_served_model(const ServingOptions& options);

// Those that the options allow. Both must outlive them.
Drafters drafters_for(const ServingOptions& options, const Model& model);

// The "fingerprints" that a service's plan would have. It reads the weights, unless it remembers
// their hashes.
std::vector<std::string> take_fingerprints(const ServingOptions& options,
                                           const std::function<void(double)>& on_progress);

// Probes nothing. Throws InputError for a budget that cannot work.
ServingSetup set_up_serving(const ServingOptions& options, const Model& model,
                            const Device& device);

// `headrace plan --task serve`, as JSON. `options.model` is a config.json.
std::string dry_run_serving(const ServingOptions& options,
                            const std::optional<std::filesystem::path>& hardware_file,
                            const std::function<void()>& before_probe);

}  // namespace headrace
