#include "infer/setup.h"

#include <fmt/ranges.h>

#include "base/checksum.h"
#include "models/adapters/peft.h"
#include "models/loading/drafts.h"
#include "ops/open_device.h"
#include "plan/hardware/profile.h"
#include "plan/serving/serving_forecast.h"
#include "runtime/compute_scope.h"

namespace headrace {
namespace {

// A dry run names a config, where others name its folder.
ModelFiles files_at(const std::filesystem::path& path) {
  return is_directory(path) ? ModelFiles{path / "config.json", path} : ModelFiles{path};
}

std::optional<Model> open_drafter(const ServingOptions& options, const Model& model,
                                  Speculation kind) {
  const DType precision = options.job.precision;
  if (kind == Speculation::kModel) {
    return open_draft(files_at(options.draft.value()), model, precision);
  }
  if (kind == Speculation::kMtp) return open_mtp_head(files_at(options.model), model, precision);
  std::optional<Model> copy = open_low_bit_copy(files_at(options.model), model);
  for (const std::filesystem::path& folder : options.adapters) {
    if (copy) add_stored_adapter(*copy, folder);
  }
  return copy;
}

// Why decoding is slow, if that is because weights stream, and what would keep them in memory.
std::string advise(const ServingOptions& options, const Model& model, const Hardware& hardware,
                   const ServingSetup& setup) {
  const ServingPlan& plan = setup.plan;
  const Footprint streamed = streamed_bytes(plan, model, hardware);
  const bool reads = streamed.disk_bytes > 0;
  const int64_t bytes = reads ? streamed.disk_bytes : streamed.ram_bytes;
  if (bytes == 0) return "";
  std::vector<std::string> remedies;
  for (const WeightFormat format : {WeightFormat::kInt8, WeightFormat::kFp6, WeightFormat::kInt4}) {
    if (std::ranges::any_of(model.own(), &Parameter::is_stored_quantised)) break;
    const Model smaller = build_model(Config::read(files_at(options.model).config), format);
    const Footprint left =
        streamed_bytes(plan_serving(smaller, options.job, hardware,
                                    {setup.budgets.ram_bytes, setup.budgets.vram_bytes, INT64_MAX,
                                     setup.budgets.baseline_bytes}),
                       smaller, hardware);
    const int64_t still = reads ? left.disk_bytes : left.ram_bytes + left.disk_bytes;
    if (still > 0 && (format != WeightFormat::kInt4 || 3 * still > 2 * bytes)) continue;
    remedies.push_back(
        fmt::format("--weights {}{}", name_of(format), still > 0 ? "" : ", which fits"));
    break;
  }
  remedies.emplace_back(reads ? "more --ram" : "more --vram");
  if (!plan.draft && !model.has_experts()) {
    remedies.emplace_back("--draft with a small model of its family");
  }
  return fmt::format("each pass takes {} of weights from {}. Faster: {}", format_size(bytes),
                     reads ? "disk" : "RAM over the link", fmt::join(remedies, "; or "));
}

ServingSetup set_up(const ServingOptions& options, const Model& model, const Hardware& hardware,
                    Remarks remarks) {
  ServingSetup setup{.budgets = choose_budgets(options, hardware, 0, remarks)};
  setup.budgets.disk_bytes = std::min(options.disk_bytes.value_or(INT64_MAX), hardware.disk.bytes);
  setup.budgets.baseline_bytes += options.front_bytes;
  const CacheLayout layout =
      CacheLayout::of(model, options.job.precision, options.job.has_int8_cache);
  if (options.kv_dir) setup.sites = find_disk_cache(*options.kv_dir, options.kv_bytes, layout);
  setup.budgets.baseline_bytes +=
      lasting_tiers_bytes(model, layout, {.sites = setup.sites, .shared = options.shared_tier});
  setup.plan =
      plan_speculation(model, options.job, drafters_for(options, model), hardware, setup.budgets);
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
  if (options.advises) setup.json["advice"] = advise(options, model, hardware, setup);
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
  const std::string name = to_hex(checksum(absolute(options.model).string() + text));
  return {std::move(model),
          {.config = text,
           .covers_weights = options.takes_fingerprint,
           .memo_folder = cache_folder() / "weight-hashes",
           .has_int8_cache = options.job.has_int8_cache},
          cache_folder() / "expert-heat" / (name + ".json")};
}

// A head or an adapter that cannot be read must not keep a model from answering, unless its drafter
// was asked for.
Drafters drafters_for(const ServingOptions& options, const Model& model) {
  const auto open = [&](Speculation kind) -> std::shared_ptr<const Model> {
    if (!options.speculation && options.answers_are_short) return nullptr;
    try {
      std::optional<Model> opened = open_drafter(options, model, kind);
      return opened ? std::make_shared<const Model>(std::move(*opened)) : nullptr;
    } catch (const InputError&) {
      if (options.speculation) throw;
      return nullptr;
    }
  };
  return {options.speculation, open};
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
