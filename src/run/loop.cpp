#include "run/loop.h"

#include <utility>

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

Loop::Loop(const Parts& parts, Progress progress)
    : task_(parts.task),
      options_(parts.options),
      folder_(parts.folder),
      reporter_(parts.reporter),
      progress_(std::move(progress)),
      start_seconds_(parts.start_seconds - progress_.run_seconds) {
  if (std::exchange(progress_.held_out, facts_.held_out) != facts_.held_out && progress_.step > 0) {
    reporter_.note("--eval-data has changed, so earlier held-out losses are of other data");
    const Json before = std::exchange(progress_.losses, Json::object());
    for (const auto& [key, value] : before.items()) {
      if (!key.starts_with("eval_")) progress_.losses[key] = value;
    }
  }
  round_start_ = progress_;
  reporter_.between_actions([this] { checkpointer_.poll(); });
}

// Steps.

void Loop::train() {
  export_reserve_.hold(facts_.export_bytes);
  if (progress_.step == 0 && facts_.eval_every) evaluate_start();
  if (const std::string card = task_.device().pci_bus_id(); !card.empty()) {
    kernel_meter_.emplace(card);
  }
  line_seconds_ = now_seconds();
  totals_ = task_.totals();
  if (!progress_.line.is_null()) finish_step();

  while (progress_.step < facts_.steps) {
    reporter_.stop_if_asked(group());
    checkpointer_.reserve_next();
    take_step();
    checkpointer_.end_step();
    finish_step();
    // A model is about to be written, so a save at the end must be asked for.
    const bool wanted = progress_.step < facts_.steps || options_.save_every;
    // A run that has diverged must not push out its last good checkpoint.
    if (wanted && progress_.skips_in_a_row == 0 &&
        (fallback_ == nullptr || round_start_.step == progress_.step) &&
        checkpointer_.is_due(progress_.step, saved_step_)) {
      begin_save();
    }
  }
  if (checkpointer_.is_saving()) reporter_.begin("save");
  checkpointer_.finish();
}

void Loop::evaluate_start() {
  if (Json scores = task_.evaluate(); !scores.empty()) {
    progress_.losses["eval_loss_before"] = scores["eval_loss"];
    if (fallback_ != nullptr) progress_.losses.update(scores);
    round_start_ = progress_;
    scores["step"] = 0;
    reporter_.send("eval", scores);
  }
  task_.show_samples(0, true);
}

void Loop::take_step() {
  reporter_.begin("train");
  const int64_t step = progress_.step + 1;
  const double rate = LearningRate{options_.learning_rate, options_.decay, options_.warmup_steps,
                                   facts_.schedule_steps}
                          .at(step);
  const Vitals before = vitals_now();
  const double waited_seconds = Group::wait_seconds();
  const StepOutcome outcome = task_.step(step, progress_.updates, progress_.examples, rate);

  progress_.step = step;
  progress_.updates += outcome.skipped ? 0 : 1;
  progress_.examples = outcome.examples;
  progress_.tokens += outcome.items;
  progress_.skips_in_a_row = outcome.skipped ? progress_.skips_in_a_row + 1 : 0;
  progress_.step_seconds += now_seconds() - line_seconds_;
  progress_.losses["loss"] = outcome.loss;
  progress_.line = {{"step", step},
                    {"loss", outcome.loss},
                    {"grad_norm", outcome.gradient_norm},
                    {"learning_rate", rate},
                    {facts_.unit, outcome.items}};
  progress_.line.update(outcome.metrics);
  if (outcome.skipped) progress_.line["skipped"] = true;
  watch(outcome, before);
  if (group().is_alone()) return;
  const double network_seconds = Group::wait_seconds() - waited_seconds;
  progress_.line["network_wait_seconds"] = network_seconds;
  watch_ranks(now_seconds() - before.seconds - network_seconds, outcome.own_items);
}

// A stop in here leaves the line waiting in the progress, and a resume comes back for it.
void Loop::finish_step() {
  const int64_t step = progress_.step;
  const bool is_last = step == facts_.steps;
  const bool ends_round = fallback_ != nullptr && (is_last || task_.ends_round(progress_.examples));
  if (facts_.eval_every && (ends_round || is_last || step % *facts_.eval_every == 0)) {
    const Json scores = task_.evaluate();
    progress_.line.update(scores);
    if (fallback_ == nullptr) progress_.losses.update(scores);
    if (ends_round) judge_round(scores);
    // A round that has been judged cannot be given up.
    task_.show_samples(step, !ends_round);
  }
  Json line = std::exchange(progress_.line, nullptr);
  if (ends_round) round_start_ = progress_;
  write_line(std::move(line));
  check_not_diverged();
}

void Loop::judge_round(const Json& scores) {
  const double gain =
      progress_.losses.at("eval_loss").get<double>() - scores.at("eval_loss").get<double>();
  const bool kept = gain > options_.rounds.value_or(Rounds()).least_gain;
  progress_.line.update({{"gain", gain}, {"kept", kept}});
  ++progress_.rounds;
  checkpointer_.finish();
  if (kept) {
    ++progress_.kept_rounds;
    progress_.losses.update(scores);
    if (progress_.step < facts_.steps) fallback_->take();
    return;
  }
  fallback_->restore();
  progress_.skips_in_a_row = 0;
  progress_.undone_updates += progress_.updates - round_start_.updates;
  progress_.updates = round_start_.updates;
}

void Loop::write_line(Json line) {
  const double before_seconds = std::exchange(line_seconds_, now_seconds());
  line["seconds"] = line_seconds_ - before_seconds;
  const Json before = std::exchange(totals_, task_.totals());
  for (const auto& [key, total] : totals_.items()) {
    line[key] = total.is_number_integer()
                    ? Json(total.get<int64_t>() - before.value(key, int64_t{0}))
                    : Json(total.get<double>() - before.value(key, 0.0));
  }
  if (const auto seconds = kernel_meter_ ? kernel_meter_->take_seconds() : std::nullopt) {
    line["kernel_seconds"] = *seconds;
  }
  line.update(peaks());
  metrics_.append(line);
  line.update(speed());
  reporter_.send("step", std::move(line));
}

// A run that has diverged does not recover, as skipped steps change no weight.
void Loop::check_not_diverged() const {
  constexpr int kMaxSkipsInARow = 10;
  if ((progress_.skips_in_a_row == kMaxSkipsInARow && fallback_ == nullptr) ||
      (progress_.step == facts_.steps && progress_.updates + progress_.undone_updates == 0)) {
    fail(
        "the loss or the gradient was not finite in the last {} steps\n  Try a lower --lr, with "
        "another --out.",
        progress_.skips_in_a_row);
  }
}

// The watch.

// The clock and the totals so far.
Vitals Loop::vitals_now() {
  return {.seconds = now_seconds(),
          .wait_seconds = task_.totals().at("wait_seconds"),
          .saving = checkpointer_.is_saving(),
          .used = process_usage()};
}

void Loop::watch(const StepOutcome& outcome, const Vitals& before) {
  const Vitals now = vitals_now();
  add_alarms(watch_.check({.step = progress_.step,
                           .steps_left = facts_.steps - progress_.step,
                           .tokens = outcome.items,
                           .seconds = now.seconds - before.seconds,
                           .wait_seconds = now.wait_seconds - before.wait_seconds,
                           .loss = std::max(outcome.loss, facts_.quiet_below),
                           .gradient_norm = std::max(outcome.gradient_norm, facts_.quiet_below),
                           .saving = before.saving,
                           .used = {now.used.processor_seconds - before.used.processor_seconds,
                                    now.used.major_faults - before.used.major_faults},
                           .scratch = outcome.scratch,
                           .free_bytes = volume_of(folder_.path()).free_bytes +
                                         checkpointer_.reserved_bytes() + facts_.export_bytes,
                           .needed_bytes = checkpointer_.next_bytes() + facts_.export_bytes}));
}

void Loop::watch_ranks(double busy_seconds, int64_t items) {
  const std::string& name = options_.team.name;
  Json& line = progress_.line;
  std::vector<Pace::Share> shares;
  for (const Json& rank :
       group().exchange("step", {{"name", name},
                                 {"busy_seconds", busy_seconds},
                                 {facts_.unit, items},
                                 {"peak_ram_bytes", peak_resident_bytes()},
                                 {"warnings", line.value("warnings", Json::array())}})) {
    shares.push_back({rank.at("name"), rank.at("busy_seconds"), rank.at(facts_.unit)});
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

void Loop::add_alarms(const std::vector<Alarm>& alarms) {
  for (const Alarm& alarm : alarms) {
    progress_.line["warnings"].push_back({{"signal", alarm.signal}, {"text", alarm.text}});
  }
}

// Saving and exporting.

// Before the first update, the start is as good as a checkpoint, unless rounds were undone.
void Loop::begin_save(bool passing) {
  if ((progress_.updates == 0 && fallback_ == nullptr) || progress_.step == saved_step_ ||
      !has_state_) {
    return;
  }
  if (fallback_ != nullptr) fallback_->finish();
  progress_.run_seconds = now_seconds() - start_seconds_;
  metrics_.flush();
  checkpointer_.begin({{"step", progress_.step},
                       {"recipe", facts_.recipe},
                       {"progress", progress_},
                       {"keep_checkpoints", options_.kept_checkpoints()}},
                      passing);
  saved_step_ = progress_.step;
}

int64_t Loop::save_now() {
  // With --save-every 0, a run that has taken all its steps was still promised a model.
  if (options_.saves() || progress_.step == facts_.steps) {
    export_reserve_.release();
    reporter_.begin("save");
    if (fallback_ != nullptr && round_start_.step != progress_.step) {
      checkpointer_.finish();
      fallback_->restore();
      progress_ = round_start_;
    }
    begin_save();
    checkpointer_.finish();
  }
  return saved_step_;
}

// Returns whether it is a checkpoint that --save-every did not ask for.
bool Loop::save_before_export() {
  const bool passing = options_.save_every && saved_step_ != progress_.step;
  // A run without checkpoints was not asked for their room, and holds that of its model.
  const bool has_room =
      options_.saves() || volume_of(folder_.path()).free_bytes >= facts_.checkpoint_bytes + kMiB;
  if (has_room) begin_save(passing);
  checkpointer_.finish();
  has_state_ = false;
  return passing && has_room;
}

Json Loop::export_model() {
  const bool has_passing_checkpoint = facts_.export_frees_state && save_before_export();
  reporter_.begin("export");
  export_reserve_.release();
  std::optional<AtomicFolder> model;
  Json failure = failure_of([&] {
    if (group().is_leader()) model.emplace(folder_.model());
  });
  bool is_whole = false;
  Json result = facts_.summary;
  if (group().leaders("export", failure).is_null()) {
    const std::exception_ptr unwritten = task_.export_model(model ? model->path() : "", result);
    failure = failure_of([&] {
      if (unwritten) std::rethrow_exception(unwritten);
      if (!model) return;
      is_whole = true;
      result.update(summary());
      folder_.finish(*model, facts_.recipe, result);
    });
  }
  failure = group().leaders("exported", failure);
  metrics_.flush();
  if (failure.is_null()) {
    if (has_passing_checkpoint && group().is_leader()) {
      remove_atomically(checkpoint_path(folder_.checkpoints(), saved_step_));
      std::error_code not_empty;
      remove(folder_.checkpoints(), not_empty);
    }
    return result;
  }
  if (!is_whole) model.reset();
  const std::string text = failure["text"].get<std::string>() + "\n  " + save_instead(model);
  if (!group().is_leader()) throw RankError(text);
  if (failure["transient"]) throw TransientError(text);
  throw Error(text);
}

// Returns where the weights are now, for the user.
std::string Loop::save_instead(std::optional<AtomicFolder>& whole_model) {
  reporter_.begin("save");
  const Json failure = failure_of([&] {
    if (!has_state_ && saved_step_ != progress_.step) fail("the disk had no room for one");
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

Json Loop::summary() const {
  Json summary = progress_.losses;
  summary.update({{"steps", facts_.steps},
                  {"skipped_steps", progress_.step - progress_.updates - progress_.undone_updates},
                  {facts_.unit, progress_.tokens},
                  {"seconds", now_seconds() - start_seconds_}});
  if (fallback_ != nullptr) {
    summary.update({{"rounds", progress_.rounds}, {"kept_rounds", progress_.kept_rounds}});
  }
  summary.update(speed());
  summary.update(peaks());
  return summary;
}

Json Loop::speed() const {
  return {{facts_.unit + "_per_second",
           static_cast<double>(progress_.tokens) / progress_.step_seconds}};
}

Json Loop::peaks() const {
  Json json = {{"peak_ram_bytes", peak_resident_bytes()}};
  if (const int64_t bytes = task_.device().peak_bytes(); bytes > 0) json["peak_vram_bytes"] = bytes;
  return json;
}

}  // namespace headrace
