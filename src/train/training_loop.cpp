#include "train/training_loop.h"

#include "base/checksum.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

// Null, or its `text` and whether it is `transient`, so that ranks can share it.
Json failure_of(const std::function<void()>& work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return {{"text", error.what()},
            {"transient", dynamic_cast<const TransientError*>(&error) != nullptr}};
  }
}

}  // namespace

TrainingLoop::TrainingLoop(const Parts& parts, Progress progress)
    : parts_(parts),
      progress_(std::move(progress)),
      earlier_seconds_(progress_.run_seconds),
      saved_step_(progress_.step),
      steps_(parts.recipe.at("steps")),
      learning_rate_{parts.options.learning_rate, parts.options.decay, parts.options.warmup_steps,
                     steps_},
      metrics_(parts.folder, progress_.step - (progress_.line.is_null() ? 0 : 1), parts.reporter),
      export_bytes_(
          count_values(parts.scenario.model->trained()) * size_of(parts.options.format.precision) +
          total_bytes(parts.scenario.model->unused_in_export()) + total_bytes(parts.side_files)),
      export_reserve_(parts.folder, parts.folder.model()),
      watch_(!parts.scenario.hardware.shares_memory()),
      checkpointer_(parts.folder, parts.options, *parts.scenario.model, parts.scenario.hardware,
                    parts.side_files, parts.trainer,
                    [this](Json report) { parts_.reporter.send("save", std::move(report)); }) {
  checkpointer_.prune();
  const std::string held_out = to_hex(parts.eval_data.fingerprint());
  if (std::exchange(progress_.held_out, held_out) != held_out && progress_.step > 0) {
    parts_.reporter.note("--eval-data has changed, so earlier held-out losses are of other data");
    const Json before = std::exchange(progress_.losses, Json::object());
    for (const auto& [key, value] : before.items()) {
      if (!key.starts_with("eval_")) progress_.losses[key] = value;
    }
  }
  if (parts.options.rounds) {
    fallback_.emplace(parts.trainer, *parts.scenario.model, parts.folder.path());
    round_start_ = progress_;
  }
}

void TrainingLoop::check_for_stop() {
  parts_.reporter.agree_on_stop(group());
  if (parts_.reporter.is_stopping()) throw Stopped();
}

void TrainingLoop::run() {
  export_reserve_.hold(export_bytes_);
  if (progress_.step == 0 && parts_.eval_data.shape().examples > 0) {
    Json scores = score_held_out();
    progress_.losses["eval_loss_before"] = scores["eval_loss"];
    if (fallback_) progress_.losses.update(scores);
    round_start_ = progress_;
    scores["step"] = 0;
    parts_.reporter.send("eval", scores);
  }
  busy_seconds_ = parts_.trainer.busy_seconds();
  if (const std::string card = parts_.trainer.executor().device().pci_bus_id(); !card.empty()) {
    kernel_meter_.emplace(card);
  }
  at_last_line_ = counters_now();
  moved_ = parts_.trainer.executor().pager().counters();
  if (!progress_.line.is_null()) finish_step();
  while (progress_.step < steps_) {
    check_for_stop();
    checkpointer_.reserve_next();
    take_step();
    checkpointer_.end_pass();
    finish_step();
    // A model is about to be written, so a save at the end must be asked for.
    const bool wanted = progress_.step < steps_ || parts_.options.save_every;
    // A run that has diverged must not push out its last good checkpoint.
    if (wanted && progress_.skips_in_a_row == 0 &&
        (!fallback_ || round_start_.step == progress_.step) &&
        checkpointer_.is_due(progress_.step, saved_step_)) {
      begin_save();
    }
  }
  if (checkpointer_.is_saving()) parts_.reporter.begin("save");
  checkpointer_.finish();
}

Json TrainingLoop::export_model() {
  parts_.reporter.begin("export");
  export_reserve_.release();
  std::optional<AtomicFolder> model;
  Json failure = failure_of([&] {
    if (group().is_leader()) model.emplace(parts_.folder.model());
  });
  bool is_whole = false;
  Json result;
  if (group().leaders("export", failure).is_null()) {
    const std::exception_ptr unwritten = parts_.trainer.try_export(model ? model->path() : "");
    failure = failure_of([&] {
      if (unwritten) std::rethrow_exception(unwritten);
      if (!model) return;
      write_side_files(model->path(), parts_.side_files);
      is_whole = true;
      result = summary();
      parts_.folder.finish(*model, parts_.recipe, result);
    });
  }
  failure = group().leaders("exported", failure);
  metrics_.flush();
  if (failure.is_null()) return result;
  if (!is_whole) model.reset();
  const std::string text = failure["text"].get<std::string>() + "\n  " + save_instead(model);
  if (!group().is_leader()) throw RankError(text);
  if (failure["transient"]) throw TransientError(text);
  throw Error(text);
}

// Returns where the weights are now, for the user.
std::string TrainingLoop::save_instead(std::optional<AtomicFolder>& whole_model) {
  parts_.reporter.begin("save");
  const Json failure = failure_of([&] {
    begin_save();
    checkpointer_.finish();
  });
  if (failure.is_null()) {
    return fmt::format("Step {} is saved, and the same command writes the model from it.",
                       saved_step_);
  }
  std::string text = "Nor could a checkpoint be saved: " + failure["text"].get<std::string>();
  if (whole_model) {
    whole_model->abandon();
    text += fmt::format("\n  The model is in {}. Move it elsewhere, as the next run removes that.",
                        whole_model->path().string());
  }
  return text;
}

BatchCursor TrainingLoop::cursor() const {
  return {parts_.train_data, parts_.scenario.job.batch_tokens, parts_.options, progress_.examples};
}

void TrainingLoop::take_step() {
  parts_.reporter.begin("train");
  const int64_t step = progress_.step + 1;
  const Vitals before = counters_now();
  const double waited_seconds = Group::wait_seconds();
  BatchCursor cursor = this->cursor();
  const StepResult result = parts_.trainer.step(cursor.read_next(), learning_rate_.at(step));
  progress_.step = step;
  progress_.updates = parts_.trainer.updates();
  progress_.examples = cursor.taken();
  progress_.tokens += result.tokens;
  progress_.skips_in_a_row = result.skipped ? progress_.skips_in_a_row + 1 : 0;
  progress_.step_seconds += now_seconds() - at_last_line_.seconds;
  progress_.losses["loss"] = result.loss.mean();
  progress_.line = {{"step", step},
                    {"grad_norm", result.gradient_norm},
                    {"learning_rate", learning_rate_.at(step)},
                    {"tokens", result.tokens},
                    {"labels", result.loss.labels},
                    {"epoch", cursor.epochs()}};
  progress_.line.update(result.loss.to_json(""));
  if (result.skipped) progress_.line["skipped"] = true;
  watch(result, before);
  if (group().is_alone()) return;
  const double network_seconds = Group::wait_seconds() - waited_seconds;
  progress_.line["network_wait_seconds"] = network_seconds;
  watch_ranks(now_seconds() - before.seconds - network_seconds, result.own_tokens);
}

void TrainingLoop::watch_ranks(double busy_seconds, int64_t tokens) {
  const std::string& name = parts_.options.team.name;
  Json& line = progress_.line;
  std::vector<Pace::Share> shares;
  for (const Json& rank :
       group().exchange("step", {{"name", name},
                                 {"busy_seconds", busy_seconds},
                                 {"tokens", tokens},
                                 {"peak_ram_bytes", peak_resident_bytes()},
                                 {"warnings", line.value("warnings", Json::array())}})) {
    shares.push_back({rank.at("name"), rank.at("busy_seconds"), rank.at("tokens")});
    Json& figures = line["ranks"].emplace_back(rank);
    figures.erase("name");
    figures.erase("warnings");
    for (Json warning : rank.at("warnings")) {
      // Every rank sees the same loss and norm.
      if (shares.size() == 1 || warning["signal"] == "loss" || warning["signal"] == "grad_norm") {
        continue;
      }
      warning["text"] =
          fmt::format("{}: {}", shares.back().name, warning["text"].get<std::string>());
      line["warnings"].push_back(std::move(warning));
    }
  }
  add_alarms(pace_.check(shares));
}

void TrainingLoop::add_alarms(const std::vector<Alarm>& alarms) {
  for (const Alarm& alarm : alarms) {
    progress_.line["warnings"].push_back({{"signal", alarm.signal}, {"text", alarm.text}});
  }
}

void TrainingLoop::finish_step() {
  const int64_t step = progress_.step;
  const bool ends_round = fallback_ && (step == steps_ || cursor().is_between_rounds());
  if (parts_.eval_data.shape().examples > 0 &&
      (ends_round || step == steps_ || step % parts_.options.eval_every.value_or(steps_) == 0)) {
    const Json scores = score_held_out();
    progress_.line.update(scores);
    if (!fallback_) {
      progress_.losses.update(scores);
    } else if (ends_round) {
      judge_round(*fallback_, scores);
    }
  }
  Json line = std::exchange(progress_.line, nullptr);
  if (ends_round) round_start_ = progress_;
  const Vitals before = std::exchange(at_last_line_, counters_now());
  const Pager::Counters moved = std::exchange(moved_, parts_.trainer.executor().pager().counters());
  line.update({{"seconds", at_last_line_.seconds - before.seconds},
               {"wait_seconds", at_last_line_.wait_seconds - before.wait_seconds},
               {"disk_read_bytes", moved_.disk_read_bytes - moved.disk_read_bytes},
               {"disk_written_bytes", moved_.disk_write_bytes - moved.disk_write_bytes},
               {"peak_ram_bytes", peak_resident_bytes()},
               {"peak_disk_bytes", parts_.trainer.executor().scratch_bytes()}});
  add_device_peak(line);
  if (const auto seconds = kernel_meter_ ? kernel_meter_->take_seconds() : std::nullopt) {
    line["kernel_seconds"] = *seconds;
  }
  for (const auto& [phase, seconds] : parts_.trainer.busy_seconds()) {
    line[phase + "_seconds"] = seconds - std::exchange(busy_seconds_[phase], seconds);
  }
  metrics_.append(line);
  line["tokens_per_second"] = summary()["tokens_per_second"];
  parts_.reporter.send("step", line);
  check_not_diverged(progress_, step == steps_, fallback_.has_value());
}

void TrainingLoop::judge_round(Fallback& fallback, const Json& scores) {
  const double gain =
      progress_.losses.at("eval_loss").get<double>() - scores.at("eval_loss").get<double>();
  const bool kept = gain > parts_.options.rounds.value_or(Rounds()).least_gain;
  progress_.line.update({{"gain", gain}, {"kept", kept}});
  ++progress_.rounds;
  checkpointer_.finish();
  if (kept) {
    ++progress_.kept_rounds;
    progress_.losses.update(scores);
    if (progress_.step < steps_) fallback.take();
    return;
  }
  fallback.restore();
  progress_.skips_in_a_row = 0;
  progress_.undone_updates += progress_.updates - parts_.trainer.updates();
  progress_.updates = parts_.trainer.updates();
}

// The clock and the totals so far.
Vitals TrainingLoop::counters_now() {
  return {.seconds = now_seconds(),
          .wait_seconds = parts_.trainer.executor().wait_seconds(),
          .saving = checkpointer_.is_saving(),
          .used = process_usage()};
}

void TrainingLoop::watch(const StepResult& result, const Vitals& before) {
  const Vitals now = counters_now();
  const Vitals vitals{.step = progress_.step,
                      .steps_left = steps_ - progress_.step,
                      .tokens = result.tokens,
                      .seconds = now.seconds - before.seconds,
                      .wait_seconds = now.wait_seconds - before.wait_seconds,
                      .loss = result.loss.mean(),
                      .gradient_norm = result.gradient_norm,
                      .saving = before.saving,
                      .used = {now.used.processor_seconds - before.used.processor_seconds,
                               now.used.major_faults - before.used.major_faults},
                      .scratch = parts_.trainer.executor().take_scratch_times(),
                      .free_bytes = volume_of(parts_.folder.path()).free_bytes +
                                    checkpointer_.reserved_bytes() + export_bytes_,
                      .needed_bytes = checkpointer_.next_bytes() + export_bytes_};
  add_alarms(watch_.check(vitals));
}

Json TrainingLoop::score_held_out() {
  parts_.reporter.begin("eval");
  Loss total;
  BatchCursor cursor(parts_.eval_data, parts_.scenario.job.batch_tokens, std::nullopt);
  while (cursor.epochs() < 1) {
    check_for_stop();
    total += parts_.trainer.evaluate(cursor.read_next());
  }
  return total.to_json("eval_");
}

// Before the first update, the source model is as good as a checkpoint, unless rounds were undone.
void TrainingLoop::begin_save() {
  if ((progress_.updates == 0 && !fallback_) || progress_.step == saved_step_) return;
  if (fallback_) fallback_->finish();
  progress_.run_seconds = summary()["seconds"];
  checkpointer_.begin({{"step", progress_.step},
                       {"recipe", parts_.recipe},
                       {"arithmetic",
                        {{"micro_batch_tokens", parts_.scenario.plan.layout.shape.chunk_tokens},
                         {"device", parts_.trainer.executor().device().name()},
                         {"kernels", name_of(kernels_in_use())},
                         {"ranks", group().size()},
                         {"threads", parts_.scenario.hardware.host.threads}}},
                       {"progress", progress_},
                       {"keep_checkpoints", parts_.options.kept_checkpoints()}});
  saved_step_ = progress_.step;
}

int64_t TrainingLoop::save_now() {
  // With --save-every 0, a run that has taken all its steps was still promised a model.
  if (parts_.options.saves() || progress_.step == steps_) {
    export_reserve_.release();
    parts_.reporter.begin("save");
    if (fallback_ && round_start_.step != progress_.step) {
      checkpointer_.finish();
      fallback_->restore();
      progress_ = round_start_;
    }
    begin_save();
    checkpointer_.finish();
  }
  return saved_step_;
}

Json TrainingLoop::summary() const {
  Json summary = progress_.losses;
  summary.update(
      {{"steps", steps_},
       {"skipped_steps", progress_.step - progress_.updates - progress_.undone_updates},
       {"batch_tokens", parts_.scenario.job.batch_tokens},
       {"tokens", progress_.tokens},
       {"tokens_per_second", static_cast<double>(progress_.tokens) / progress_.step_seconds},
       {"seconds", earlier_seconds_ + now_seconds() - parts_.start_seconds},
       {"peak_ram_bytes", peak_resident_bytes()}});
  if (fallback_) {
    summary.update({{"rounds", progress_.rounds}, {"kept_rounds", progress_.kept_rounds}});
  }
  add_device_peak(summary);
  return summary;
}

void TrainingLoop::add_device_peak(Json& json) const {
  const int64_t bytes = parts_.trainer.executor().device().peak_bytes();
  if (bytes > 0) json["peak_vram_bytes"] = bytes;
}

}  // namespace headrace
