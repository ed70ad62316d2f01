#include "train/dry_run.h"

#include "ops/open_device.h"
#include "plan/hardware/doctor.h"
#include "runtime/compute_scope.h"

namespace headrace {
namespace {

constexpr int64_t kUsualExampleTokens = 2048;

}  // namespace

DryRun::DryRun(TrainingOptions options)
    : options_(std::move(options)),
      device_(open_device(options_.device)),
      model_(adapted(build_model(Config::read(options_.model), options_.weights), options_)),
      scratch_folder_(stand_in_for_scratch(options_.out, options_.disk)),
      train_data_(scratch_folder_, model_.vocabulary, options_.needs(),
                  std::min(options_.max_length, model_.max_positions)),
      eval_data_(scratch_folder_, model_.vocabulary, options_.needs(),
                 std::min(options_.max_length, model_.max_positions)) {
  if (options_.out.empty()) options_.out = scratch_folder_;
}

void DryRun::adapt_tokens(std::vector<int64_t> tokens) {
  options_.lora.tokens = std::move(tokens);
  model_ = adapted(build_model(Config::read(options_.model), options_.weights), options_);
}

std::string DryRun::answer(std::optional<int64_t> example_tokens,
                           const std::optional<std::filesystem::path>& hardware_file, bool sweep,
                           const std::function<void()>& before_probe) {
  const ComputeScope scope(options_.threads);
  const int64_t usual =
      std::clamp<int64_t>(options_.batch_tokens.value_or(INT64_MAX), 2, kUsualExampleTokens);
  const int64_t length =
      std::clamp<int64_t>(model_.max_positions, 2, example_tokens.value_or(usual));
  const bool has_data = train_data_.shape().examples > 0;
  DataShape assumed = DataShape::uniform(int64_t{1} << 30, length);
  assumed.longest_group = options_.needs().group_size * length;
  Forecast forecast = make_forecast({.options = options_,
                                     .model = model_,
                                     .device = *device_,
                                     .scratch_folder = scratch_folder_,
                                     .data = has_data ? &train_data_ : nullptr,
                                     .assumed_data = assumed,
                                     .held_out = eval_data_.shape(),
                                     .is_dry_run = true,
                                     .hardware_file = hardware_file,
                                     .before_probe = before_probe});
  if (sweep) forecast.json["sweep"] = sweep_memory(forecast.scenario);
  return to_text(forecast.json);
}

std::string run_doctor(const RunOptions& options) {
  const ComputeScope scope(options.threads);
  return to_text(examine_machine(*open_device(options.device),
                                 stand_in_for_scratch(options.out, options.disk)));
}

}  // namespace headrace
