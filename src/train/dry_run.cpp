#include "train/dry_run.h"

#include "ops/open_device.h"
#include "plan/hardware/doctor.h"
#include "runtime/compute_scope.h"

namespace headrace {
namespace {

constexpr int64_t kUsualExampleTokens = 2048;

// Very many examples of that length.
DataShape assumed_data(const Model& model, int64_t length) {
  const Encoder* attended = model.attended_encoder();
  const int64_t frames = attended != nullptr ? attended->geometry.max_rows : 0;
  DataShape data = DataShape::uniform(int64_t{1} << 30, length + frames);
  if (attended == nullptr) return data;
  for (const auto& [kind, rows] :
       {std::pair(RowKind::kTokens, length), {attended->row_kind(), frames}}) {
    data.rows[kind] = {data.examples * rows, 0, rows,
                       static_cast<double>(rows) / static_cast<double>(data.longest)};
  }
  data.labels = data.examples * (length - 1);
  data.densest = data.rows[RowKind::kTokens].densest;
  return data;
}

}  // namespace

DryRun::DryRun(TrainingOptions options)
    : RunInputs(std::move(options), [](const TrainingOptions& own, bool encoders) {
        return build_model(Config::read(own.model), own.weights, encoders);
      }) {
  open_data(stand_in_for_scratch(options_.out, options_.disk));
  if (options_.out.empty()) options_.out = scratch_folder();
}

std::string DryRun::answer(std::optional<int64_t> example_tokens,
                           const std::optional<std::filesystem::path>& hardware_file, bool sweep,
                           const std::function<void()>& before_probe) {
  settle_model();
  const ComputeScope scope(options_.threads);
  const int64_t usual =
      std::clamp<int64_t>(options_.batch_tokens.value_or(INT64_MAX), 2, kUsualExampleTokens);
  const int64_t length =
      std::clamp<int64_t>(model_.max_positions, 2, example_tokens.value_or(usual));
  const bool has_data = train_data().shape().examples > 0;
  DataShape assumed = assumed_data(model_, length);
  assumed.longest_group = options_.needs().group_size * assumed.longest;
  Forecast forecast = make_forecast({.options = options_,
                                     .model = model_,
                                     .device = *device_,
                                     .scratch_folder = scratch_folder(),
                                     .data = has_data ? &train_data() : nullptr,
                                     .assumed_data = assumed,
                                     .held_out = eval_data().shape(),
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
