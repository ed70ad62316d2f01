#include "infer/setup.h"

#include "models/adapters/peft.h"
#include "ops/open_device.h"
#include "plan/hardware/profile.h"
#include "plan/serving/serving_forecast.h"
#include "runtime/compute_scope.h"

namespace headrace {
namespace {

ServingSetup set_up(const ServingOptions& options, const Model& model, const Hardware& hardware,
                    Remarks remarks) {
  ServingSetup setup{.budgets = choose_budgets(options, hardware, 0, remarks)};
  setup.budgets.disk_bytes = std::min(options.disk_bytes.value_or(INT64_MAX), hardware.disk.bytes);
  setup.budgets.baseline_bytes += options.front_bytes;
  const CacheLayout layout = CacheLayout::of(model, options.job.precision);
  if (options.kv_dir) setup.sites = find_disk_cache(*options.kv_dir, options.kv_bytes, layout);
  setup.budgets.baseline_bytes +=
      lasting_tiers_bytes(model, layout, {.sites = setup.sites, .shared = options.shared_tier});
  setup.plan = plan_serving(model, options.job, hardware, setup.budgets);
  if (!options.job.context_tokens && setup.plan.context_tokens < model.max_positions) {
    remarks.notes.push_back(fmt::format(
        "the cache holds {} of the model's {} tokens of context. Give --max-length to make room",
        setup.plan.context_tokens, model.max_positions));
  }
  if (!model.encoders.empty() && setup.plan.media_rows == 0 && !options.job.takes_media) {
    remarks.notes.emplace_back(
        "the budget leaves no room for the model's vision tower, so it takes text alone");
  }
  setup.json = to_json(setup.plan, model);
  setup.json.update(to_json(setup.budgets, hardware, remarks));
  int64_t disk_bytes = 0;
  for (const DiskCacheSite& site : setup.sites) disk_bytes += site.max_bytes;
  setup.json["kv_disk_bytes"] = disk_bytes;
  setup.json["kv_disk_tokens"] = setup.sites.empty() ? 0 : setup.sites[0].max_slots * kBlockTokens;
  return setup;
}

}  // namespace

ServedModel open_served_model(const ServingOptions& options) {
  const std::filesystem::path config = options.model / "config.json";
  const std::string text = to_text(read_json_object(config));
  Model model = open_model(options.model, options.weights);
  HEADRACE_CHECK(text == to_text(read_json_object(config)),
                 "{}: the file has changed while it was read\n  Start again.", config.string());
  for (const std::filesystem::path& folder : options.adapters) add_stored_adapter(model, folder);
  return {std::move(model), {text, options.takes_fingerprint, cache_folder() / "weight-hashes"}};
}

std::vector<std::string> take_fingerprints(const ServingOptions& options,
                                           const std::function<void(double)>& on_progress) {
  ServedModel served = open_served_model(options);
  served.identity.covers_weights = true;
  served.identity.covers_encoders = options.job.takes_media.value_or(true);
  ModelIdentity identity(served.model, options.job.precision, served.identity);
  identity.read_weights(on_progress);
  std::vector<std::string> identities = identity.finish();
  return fingerprints_of(std::move(identities), identity.of_encoders());
}

ServingSetup set_up_serving(const ServingOptions& options, const Model& model,
                            const Device& device) {
  const std::filesystem::path scratch = options.disk.value_or(cache_folder());
  Remarks remarks{.warnings = device.warnings};
  std::ranges::copy(default_kernels().warnings, std::back_inserter(remarks.warnings));
  ServingSetup setup = set_up(options, model, describe_machine(device, scratch), remarks);
  setup.scratch_folder = setup.plan.disk_bytes > 0 ? choose_scratch(scratch, scratch) : scratch;
  return setup;
}

std::string dry_run_serving(const ServingOptions& options,
                            const std::optional<std::filesystem::path>& hardware_file,
                            const std::function<void()>& before_probe) {
  const std::unique_ptr<Device> device = open_device(options.device);
  Model model = build_model(Config::read(options.model), options.weights);
  for (const std::filesystem::path& folder : options.adapters) add_stored_adapter(model, folder);
  if (!model.head) refuse("a model that embeds texts has no steps to predict");
  const ComputeScope scope(options.threads);
  const std::filesystem::path scratch = stand_in_for_scratch(cache_folder(), options.disk);
  std::optional<HardwareFile> file;
  if (hardware_file) file.emplace(*hardware_file);
  Hardware hardware = describe_machine(*device, scratch);
  if (file) file->apply_to(hardware);
  ServingSetup setup =
      set_up(options, model, hardware, {.is_dry_run = true, .warnings = device->warnings});
  if (!file || !file->is_complete()) {
    profile_machine(*device,
                    {scratch, {options.job.precision}, ProbeSize::kLarge, false, before_probe},
                    hardware);
    if (file) file->apply_to(hardware);
  }
  setup.json.update(predict_serving(setup.plan, model, hardware));
  return to_text(setup.json);
}

}  // namespace headrace
