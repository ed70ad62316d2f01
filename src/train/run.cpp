#include "train/run.h"

#include <c10/util/ScopeExit.h>

#include "base/checksum.h"
#include "base/trace.h"
#include "ops/open_device.h"
#include "plan/compute_scope.h"
#include "train/objectives/references.h"
#include "train/recipe.h"

namespace headrace {
namespace {

int64_t batch_tokens_of(const Json& recipe) { return recipe.at("options").at("batch-tokens"); }

int64_t bytes_of_checkpoints(const std::filesystem::path& checkpoints) {
  int64_t bytes = 0;
  for (const std::filesystem::path& folder : list_checkpoints(checkpoints)) {
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
      const uintmax_t size = entry.file_size(error);
      bytes += error ? 0 : static_cast<int64_t>(size);
    }
  }
  return bytes;
}

}  // namespace

TrainingRun::TrainingRun(RunOptions options)
    : options_(std::move(options)),
      device_(open_device(options_.device)),
      model_(adapted(open_model(options_.model, options_.weights), options_)),
      folder_(options_.out, options_.disk, options_.model, RunKind::kLanguage, options_.team.all),
      train_data_(folder_.scratch(), model_.vocabulary, options_.hyperparameters.compares()),
      eval_data_(folder_.scratch(), model_.vocabulary, options_.hyperparameters.compares()) {}

Trainer& TrainingRun::trainer() {
  if (!trainer_) fail("TrainingRun: the model has not been loaded");
  return *trainer_;
}

void TrainingRun::adapt_tokens(std::vector<int64_t> tokens) {
  HEADRACE_CHECK(start_seconds_ == 0, "TrainingRun: the adapter is fixed once the run has started");
  options_.lora.tokens = std::move(tokens);
  model_ = adapted(open_model(options_.model, options_.weights), options_);
}

std::string TrainingRun::run(const SideFiles& side_files, const EventHandler& on_event,
                             Json inputs) {
  HEADRACE_CHECK(start_seconds_ == 0, "TrainingRun: a run can be started only once");
  start_seconds_ = now_seconds();
  inputs_ = std::move(inputs);
  const int64_t longest = std::max(train_data_.shape().longest, eval_data_.shape().longest);
  if (train_data_.shape().examples == 0) refuse("there is no example to train on");
  for (const Dataset* data : {&train_data_, &eval_data_}) {
    if (data->shape().examples % data->group_size() != 0) refuse("a pair lacks its second example");
  }
  if (options_.rounds && eval_data_.shape().examples == 0) {
    refuse("--keep-if-better needs --eval-data");
  }
  if (longest > model_.max_positions) {
    refuse("an example has {} tokens, but the model takes {}", longest, model_.max_positions);
  }
  const ComputeScope compute(options_.threads);
  const auto restore = c10::make_scope_exit([this] {
    on_task_ = nullptr;
    kernels_.reset();
    unused_copy_.reset();
  });
  Reporter reporter(on_event);
  try {
    if (const std::optional<Json>& result = folder_.result()) {
      check_finished(result->at("recipe"), reporter);
      return to_text(finished_summary(folder_, *result, reporter));
    }
    std::optional<TraceFile> trace;
    if (options_.trace) trace.emplace(*options_.trace);
    const Json summary = train_and_export(start(reporter), side_files, reporter);
    if (trace && TraceFile::has_failed()) {
      reporter.warn("the trace is incomplete, as a write to it failed");
    }
    return to_text(summary);
  } catch (const Stopped&) {
    return to_text({{"stopped", true}});
  }
}

void TrainingRun::check_finished(const Json& before, Reporter& reporter) {
  recipe_ = recipe_for(options_.batch_tokens.value_or(batch_tokens_of(before)));
  refuse_changes(recipe_changes(before, recipe_), folder_, nullptr);
  read_weights(reporter);
  refuse_changes(recipe_changes(before, recipe_), folder_, nullptr);
}

Progress TrainingRun::start(Reporter& reporter) {
  Progress progress = resume(folder_, RunKind::kLanguage, reporter,
                             [&](const Checkpoint* checkpoint) { load(checkpoint, reporter); });
  if (!group().is_leader()) return progress;
  replace_file(folder_.plan(), to_text(forecast_.json, true) + "\n");
  copy_unused_tensors();
  return progress;
}

// Checkpoints and the export then need nothing of the source, whatever becomes of it.
void TrainingRun::copy_unused_tensors() {
  if (model_.unused_in_export().empty()) return;
  const std::filesystem::path& copy = unused_copy_.emplace(folder_.unused()).path();
  SafetensorsWriter(copy, {}, SafetensorsWriter::kShardBytes, "model", model_.unused).finish();
  model_.unused = read_safetensors_folder(copy);
}

void TrainingRun::load(const Checkpoint* checkpoint, Reporter& reporter) {
  trainer_.reset();
  const auto check = [&] {
    if (checkpoint == nullptr) return;
    refuse_changes(recipe_changes(checkpoint->manifest().at("recipe"), recipe_), folder_,
                   checkpoint);
  };
  if (checkpoint != nullptr) {
    if (!options_.keep_checkpoints) {
      options_.keep_checkpoints = checkpoint->manifest().at("keep_checkpoints").get<int64_t>();
    }
    const int64_t recorded = batch_tokens_of(checkpoint->manifest().at("recipe"));
    recipe_ = recipe_for(options_.batch_tokens.value_or(recorded));
    check();
  }
  plan(checkpoint, reporter);
  read_weights(reporter);
  check();
  check_ranks_agree();

  const Origin source{.source_checksums = source_checksums_};
  Origin origin = source;
  if (checkpoint != nullptr) {
    origin.records = checkpoint->records(model_);
    origin.updates = checkpoint->manifest().at("progress").at("updates");
    if (group().is_leader() && checkpoint->manifest().contains("unused")) {
      model_.unused = checkpoint->unused_tensors();
    }
  }
  const int64_t batch_tokens = forecast_.scenario.job.batch_tokens;
  std::optional<References> references;
  if (options_.hyperparameters.compares()) {
    group().leader_first("references", [&] {
      references.emplace(folder_, starting_model_key(recipe_), train_data_, eval_data_,
                         BatchCursor(train_data_, batch_tokens, options_), recipe_.at("steps"),
                         batch_tokens);
    });
  }
  const bool scores = references && references->are_missing();
  reporter.begin("load");
  on_task_ = [&reporter](double fraction) {
    reporter.progress(fraction);
    return reporter.is_stopping();
  };
  const Budgets& limits = forecast_.scenario.budgets;
  const Resources resources{*device_,
                            ram_.emplace("RAM", limits.ram_bytes, limits.baseline_bytes),
                            vram_.emplace("VRAM", limits.vram_bytes, device_->reserved_bytes()),
                            folder_.scratch(),
                            [this](double fraction) { return on_task_ && on_task_(fraction); },
                            options_.make_disk,
                            options_.team};
  trainer_.emplace(model_, forecast_.scenario.plan, resources, options_.hyperparameters,
                   scores ? source : origin);
  if (!scores) return;
  references->compute(*trainer_, reporter);
  if (checkpoint != nullptr) trainer_->restore(origin);
}

void TrainingRun::check_ranks_agree() const {
  Json own = recipe_;
  own["options"].update({{"eval-data", to_hex(eval_data_.fingerprint())},
                         {"eval-every", options_.eval_every.value_or(0)},
                         {"save-every", options_.save_every.value_or(-1)},
                         {"expert-parallel", options_.ranks.splits_experts}});
  const std::vector<std::string> changes = recipe_changes(group().leaders("recipe", own), own);
  if (changes.empty()) return;
  refuse(
      "this is not the run that rank 0 has:\n  {}\n  Give every rank the same command and files.",
      changes.front());
}

void TrainingRun::plan(const Checkpoint* checkpoint, Reporter& reporter) {
  PlanRequest request{.options = options_,
                      .model = model_,
                      .device = *device_,
                      .scratch_folder = folder_.scratch(),
                      .data = &train_data_,
                      .held_out = eval_data_.shape(),
                      .stored_bytes = bytes_of_checkpoints(folder_.checkpoints()),
                      .before_probe = [&] { reporter.begin("probe"); }};
  std::vector<std::string> notes = default_kernels().warnings;
  if (checkpoint != nullptr) {
    const Json& arithmetic = checkpoint->manifest().at("arithmetic");
    request.batch_tokens = batch_tokens_of(recipe_);
    request.micro_batch_tokens = arithmetic.at("micro_batch_tokens");
    request.steps_done = checkpoint->step();
    const std::string recorded = arithmetic.at("kernels");
    kernels_.emplace(kernels_named(recorded));
    if (recorded != name_of(kernels_in_use())) {
      notes.push_back(fmt::format(
          "the checkpoint's {} kernels are not used, so sums round differently", recorded));
    }
    if (const int32_t before = arithmetic.value("ranks", 1); before != group().size()) {
      notes.push_back(fmt::format("the number of ranks was {} and is {}, so sums round differently",
                                  before, group().size()));
    }
    if (const std::string before = arithmetic.value("device", "cpu"); before != device_->name()) {
      notes.push_back(
          fmt::format("the checkpoint is from {}, so sums may round differently", before));
    }
  }
  const bool is_first = forecast_.json.is_null();
  forecast_ = make_forecast(request);
  if (checkpoint == nullptr) {
    recipe_ = recipe_for(forecast_.scenario.job.batch_tokens);
  }
  if (options_.warmup_steps >= recipe_["steps"]) {
    notes.emplace_back("the run ends before its warm-up does");
  }
  if (!is_first) return;
  reporter.send("plan", {{"plan", forecast_.json},
                         {"device", device_->name()},
                         {"device_model", device_->model()},
                         {"kernels", name_of(kernels_in_use())},
                         {"threads", thread_count()},
                         {"scratch", folder_.scratch().string()}});
  for (const std::string& note : notes) reporter.note(note);
}

Json TrainingRun::recipe_for(int64_t batch_tokens) const {
  Json recipe = make_recipe(options_, model_, train_data_, eval_data_, batch_tokens);
  recipe["inputs"] = inputs_;
  return recipe;
}

void TrainingRun::read_weights(Reporter& reporter) {
  if (source_checksums_.empty()) {
    reporter.begin("check");
    source_checksums_ = checksum_weights(model_, [&](double fraction) {
      reporter.progress(fraction);
      if (reporter.is_stopping()) throw Stopped();
    });
  }
  add_weights(recipe_, source_checksums_);
}

Json TrainingRun::train_and_export(Progress progress, SideFiles side_files, Reporter& reporter) {
  for (const Adapter& adapter : model_.adapters) side_files[kAdapterConfigName] = adapter.config;
  TrainingLoop loop({options_, forecast_.scenario, folder_, train_data_, eval_data_, side_files,
                     recipe_, trainer(), reporter, start_seconds_},
                    std::move(progress));
  on_task_ = [&](double fraction) {
    loop.poll();
    reporter.progress(fraction);
    return reporter.is_stopping();
  };
  try {
    loop.run();
    Json summary = loop.export_model();
    summary["model"] = folder_.model().string();
    return group().leaders("summary", summary);
  } catch (const Stopped&) {
    return {{"stopped", true}, {"saved_step", loop.save_now()}};
  }
}

}  // namespace headrace
