#include "train/training_loop.h"

#include "base/checksum.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

// A run that has diverged does not recover, as skipped steps leave the weights as they are.
constexpr int kMaxSkipsInARow = 10;

}  // namespace

TrainingLoop::TrainingLoop(const Parts& parts, Progress progress)
    : parts_(parts),
      progress_(std::move(progress)),
      earlier_seconds_(progress_.run_seconds),
      saved_step_(progress_.step),
      steps_(parts.recipe.at("steps")),
      learning_rate_{parts.options.learning_rate, parts.options.decay, parts.options.warmup_steps,
                     steps_},
      metrics_(parts.folder.resume_metrics(progress_.step - (progress_.line.is_null() ? 0 : 1))),
      watch_(!parts.scenario.hardware.shares_memory()),
      checkpointer_(parts.folder, parts.options, *parts.scenario.model, parts.scenario.hardware,
                    parts.side_files, parts.trainer,
                    [this](Json report) { parts_.reporter.send("save", std::move(report)); }) {
  checkpointer_.prune();
  const std::string held_out = to_hex(parts.eval_data.fingerprint());
  if (std::exchange(progress_.held_out, held_out) != held_out && progress_.step > 0) {
    parts_.reporter.note("--eval-data has changed, so earlier held-out losses are of other data");
    for (const char* key : {"eval_loss_before", "eval_loss"}) progress_.losses.erase(key);
  }
}

void TrainingLoop::run() {
  if (progress_.step == 0 && parts_.eval_data.shape().examples > 0) {
    const double loss = progress_.losses["eval_loss_before"] = held_out_loss();
    parts_.reporter.send("eval", {{"step", 0}, {"eval_loss", loss}});
  }
  at_last_line_ = counters_now();
  moved_ = parts_.trainer.executor().pager().counters();
  if (!progress_.line.is_null()) finish_step();
  while (progress_.step < steps_) {
    if (parts_.reporter.is_stopping()) throw Stopped();
    take_step();
    finish_step();
    // A model is about to be written, so a save at the end must be asked for.
    const bool wanted = progress_.step < steps_ || parts_.options.save_every;
    // A run that has diverged must not push out its last good checkpoint.
    if (wanted && progress_.skips_in_a_row == 0 &&
        checkpointer_.is_due(progress_.step, saved_step_)) {
      begin_save();
    }
  }
  if (checkpointer_.is_saving()) parts_.reporter.begin("save");
  checkpointer_.finish();
}

void TrainingLoop::take_step() {
  parts_.reporter.begin("train");
  const int64_t step = progress_.step + 1;
  const Vitals before = counters_now();
  BatchCursor cursor(parts_.train_data, parts_.scenario.job.batch_tokens,
                     parts_.options.shuffle_seed(), progress_.examples);
  const StepResult result = parts_.trainer.step(cursor.read_next(), learning_rate_.at(step));
  progress_.step = step;
  progress_.updates = parts_.trainer.updates();
  progress_.examples = cursor.taken();
  progress_.tokens += result.tokens;
  progress_.skips_in_a_row = result.skipped ? progress_.skips_in_a_row + 1 : 0;
  progress_.step_seconds += now_seconds() - at_last_line_.seconds;
  progress_.losses["loss"] = result.loss.mean();
  progress_.line = {{"step", step},
                    {"loss", result.loss.mean()},
                    {"grad_norm", result.gradient_norm},
                    {"learning_rate", learning_rate_.at(step)},
                    {"tokens", result.tokens},
                    {"labels", result.loss.labels},
                    {"epoch", cursor.epochs()}};
  if (result.skipped) progress_.line["skipped"] = true;
  watch(result, before);
}

void TrainingLoop::finish_step() {
  const int64_t step = progress_.step;
  if (parts_.eval_data.shape().examples > 0 &&
      (step == steps_ || step % parts_.options.eval_every.value_or(steps_) == 0)) {
    const double loss = held_out_loss();
    progress_.line["eval_loss"] = progress_.losses["eval_loss"] = loss;
  }
  Json line = std::exchange(progress_.line, nullptr);
  const Vitals before = std::exchange(at_last_line_, counters_now());
  const Pager::Counters moved = std::exchange(moved_, parts_.trainer.executor().pager().counters());
  line.update({{"seconds", at_last_line_.seconds - before.seconds},
               {"wait_seconds", at_last_line_.wait_seconds - before.wait_seconds},
               {"disk_read_bytes", moved_.disk_read_bytes - moved.disk_read_bytes},
               {"disk_written_bytes", moved_.disk_write_bytes - moved.disk_write_bytes},
               {"peak_ram_bytes", peak_resident_bytes()}});
  add_device_peak(line);
  metrics_.append(to_text(line) + "\n");
  line["tokens_per_second"] = summary()["tokens_per_second"];
  parts_.reporter.send("step", line);
  if (progress_.skips_in_a_row == kMaxSkipsInARow || (step == steps_ && progress_.updates == 0)) {
    fail(
        "the loss or the gradient was not finite in the last {} steps\n  Try a lower --lr, with "
        "another --out.",
        progress_.skips_in_a_row);
  }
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
  const int64_t model_bytes =
      parts_.scenario.model->parameter_count() * size_of(parts_.options.format.precision);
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
                      .free_bytes = volume_of(parts_.folder.path()).free_bytes,
                      .needed_bytes = checkpointer_.next_bytes() + model_bytes};
  for (const Alarm& alarm : watch_.check(vitals)) {
    progress_.line["warnings"].push_back({{"signal", alarm.signal}, {"text", alarm.text}});
  }
}

double TrainingLoop::held_out_loss() {
  parts_.reporter.begin("eval");
  Loss total;
  BatchCursor cursor(parts_.eval_data, parts_.scenario.job.batch_tokens, std::nullopt);
  while (cursor.epochs() < 1) {
    if (parts_.reporter.is_stopping()) throw Stopped();
    const Loss loss = parts_.trainer.evaluate(cursor.read_next());
    total = {total.sum + loss.sum, total.labels + loss.labels};
  }
  return total.mean();
}

// Before the first update, the source model is as good as a checkpoint.
void TrainingLoop::begin_save() {
  if (progress_.updates == 0 || progress_.step == saved_step_) return;
  progress_.run_seconds = summary()["seconds"];
  checkpointer_.begin({{"step", progress_.step},
                       {"recipe", parts_.recipe},
                       {"arithmetic",
                        {{"micro_batch_tokens", parts_.scenario.plan.layout.shape.chunk_tokens},
                         {"device", parts_.trainer.executor().device().name()},
                         {"kernels", name_of(kernels_in_use())},
                         {"threads", parts_.scenario.hardware.host.threads}}},
                       {"progress", progress_},
                       {"keep_checkpoints", parts_.options.kept_checkpoints()}});
  saved_step_ = progress_.step;
}

int64_t TrainingLoop::save_now() {
  if (parts_.options.saves()) {
    parts_.reporter.begin("save");
    begin_save();
    checkpointer_.finish();
  }
  return saved_step_;
}

Json TrainingLoop::summary() const {
  Json summary = progress_.losses;
  summary.update(
      {{"steps", steps_},
       {"skipped_steps", progress_.step - progress_.updates},
       {"batch_tokens", parts_.scenario.job.batch_tokens},
       {"tokens", progress_.tokens},
       {"tokens_per_second", static_cast<double>(progress_.tokens) / progress_.step_seconds},
       {"seconds", earlier_seconds_ + now_seconds() - parts_.start_seconds},
       {"peak_ram_bytes", peak_resident_bytes()}});
  add_device_peak(summary);
  return summary;
}

void TrainingLoop::add_device_peak(Json& json) const {
  const int64_t bytes = parts_.trainer.executor().device().peak_bytes();
  if (bytes > 0) json["peak_vram_bytes"] = bytes;
}

}  // namespace headrace
