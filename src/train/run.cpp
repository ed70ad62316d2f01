#include "train/run.h"

#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <malloc.h>

#include "base/error.h"
#include "base/parallel.h"
#include "base/sizes.h"
#include "base/system.h"
#include "base/trace.h"
#include "io/atomic_folder.h"
#include "io/json.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

// A run that has diverged does not recover, as skipped steps leave the weights as they are.
constexpr int kMaxSkipsInARow = 10;
// Side files, metrics and the file system's own needs.
constexpr int64_t kSpareDiskBytes = 32 * kMiB;

void write_text(const File& file, const std::string& text) {
  file.write(file.size_bytes(), text.data(), std::ssize(text));
}

// Paths need not be UTF-8.
std::string to_text(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace

// Sends events, and gathers the summary.
class TrainingRun::Reporter {
 public:
  explicit Reporter(const EventHandler& on_event) : on_event_(on_event) {}

  void send(const char* event, Json fields) {
    fields["event"] = event;
    on_event_(to_text(fields));
    sent_seconds_ = now_seconds();
  }

  void begin(const char* phase) {
    phase_ = phase;
    send("progress", {{"phase", phase_}, {"fraction", 0}});
  }

  void progress(double fraction) {
    if (now_seconds() - sent_seconds_ >= 0.1) {
      send("progress", {{"phase", phase_}, {"fraction", fraction}});
    }
  }

  Json summary;

 private:
  const EventHandler& on_event_;
  const char* phase_ = "";
  double sent_seconds_ = 0;
};

TrainingRun::TrainingRun(RunOptions options)
    : options_(std::move(options)),
      device_(open_device(options_.device)),
      model_(open_model(options_.model)),
      folder_(options_.out, options_.disk, options_.model),
      train_data_(folder_.scratch(), model_.vocabulary),
      eval_data_(folder_.scratch(), model_.vocabulary) {}

Trainer& TrainingRun::trainer() {
  if (!trainer_) fail("TrainingRun: the model has not been loaded");
  return *trainer_;
}

std::string TrainingRun::run(const std::map<std::string, std::string>& side_files,
                             const EventHandler& on_event) {
  HEADRACE_CHECK(!trainer_, "TrainingRun: a run can be started only once");
  const double start_seconds = now_seconds();
  const int64_t longest = std::max(train_data_.longest(), eval_data_.longest());
  if (train_data_.size() == 0) refuse("there is no example to train on");
  if (longest > model_.max_positions) {
    refuse("an example has {} tokens, but the model takes {}", longest, model_.max_positions);
  }
  std::optional<TraceFile> trace;
  if (options_.trace) trace.emplace(*options_.trace);

  // ATen has little to do here, and its idle threads would spin on the cores that ours need.
  const int threads = options_.threads.value_or(usable_cores());
  const auto restore = c10::make_scope_exit([this, before = at::get_num_threads()] {
    at::set_num_threads(before);
    on_task_ = nullptr;
  });
  set_thread_count(threads);
  at::set_num_threads(1);
  const KernelChoice& kernels = default_kernels();
  if (kernels.kernels == nullptr) at::set_num_threads(threads);

  malloc_trim(0);
  const int64_t baseline_bytes = resident_bytes();
  const Budgets limits = budgets(baseline_bytes);
  const int64_t most_tokens = std::max(train_data_.tokens(), eval_data_.tokens());
  const Job job{options_.precision, std::clamp(options_.batch_tokens, longest, most_tokens),
                longest, options_.micro_batch_tokens, options_.overflow};
  plan_ = make_plan(model_, job, {device_->shares_host_memory(), threads, baseline_bytes}, limits);
  const int64_t steps = count_steps();

  Reporter reporter(on_event);
  std::vector<std::string> notes = model_.notes;
  notes.insert(notes.end(), kernels.warnings.begin(), kernels.warnings.end());
  if (options_.warmup_steps >= steps) notes.emplace_back("the run ends before its warm-up does");
  const std::string plan_text = plan_json(plan_, model_);
  reporter.send("plan", {{"plan", Json::parse(plan_text)},
                         {"device", device_->name()},
                         {"kernels", kernels.name()},
                         {"threads", threads},
                         {"ram_limit_bytes", limits.ram_bytes},
                         {"scratch", folder_.scratch().string()},
                         {"steps", steps},
                         {"notes", notes}});
  reporter.begin("load");
  on_task_ = [&reporter](double fraction) { reporter.progress(fraction); };
  const Resources resources{*device_, ram_.emplace("RAM", limits.ram_bytes, baseline_bytes),
                            vram_.emplace("VRAM", limits.vram_bytes), folder_.scratch(),
                            [this](double fraction) {
                              if (on_task_) on_task_(fraction);
                            }};
  trainer_.emplace(model_, plan_, resources, options_.hyperparameters);
  write_text(folder_.create("plan.json"), plan_text);

  train(steps, reporter);
  reporter.begin("export");
  export_model(side_files);
  reporter.summary.update({{"model", folder_.model().string()},
                           {"steps", steps},
                           {"seconds", now_seconds() - start_seconds},
                           {"peak_ram_bytes", peak_resident_bytes()}});
  return to_text(reporter.summary);
}

Budgets TrainingRun::budgets(int64_t baseline_bytes) const {
  const Volume out = volume_of(folder_.path());
  const Volume scratch = volume_of(folder_.scratch());
  const int64_t export_bytes =
      model_.parameter_count() * size_of(options_.precision) + kSpareDiskBytes;
  if (out.free_bytes < export_bytes) {
    refuse("{}: too little disk: the trained model needs {}, but {} is free",
           folder_.path().string(), format_size(export_bytes), format_size(out.free_bytes));
  }
  const int64_t free_bytes =
      scratch.free_bytes - (scratch.id == out.id ? export_bytes : kSpareDiskBytes);
  const bool capped = options_.disk_bytes && *options_.disk_bytes < free_bytes;
  const int64_t disk_bytes =
      std::max<int64_t>(capped ? options_.disk_bytes.value_or(0) : free_bytes, 0);
  // A cap above what the machine has cannot make room.
  const int64_t available_bytes = available_ram_bytes() - (out.in_memory ? export_bytes : 0);
  return {
      .ram_bytes = std::min(options_.ram_bytes.value_or(baseline_bytes + available_bytes / 8 * 7),
                            baseline_bytes + available_bytes),
      .vram_bytes = options_.vram_bytes.value_or(0),
      .disk_bytes = disk_bytes,
      .disk_limit = capped ? fmt::format("--disk-size allows {}", format_size(disk_bytes))
                           : fmt::format("{} has {} to spare", folder_.scratch().string(),
                                         format_size(disk_bytes))};
}

int64_t TrainingRun::count_steps() const {
  if (options_.steps && !options_.epochs) return *options_.steps;
  BatchCursor cursor(train_data_, options_.batch_tokens, options_.shuffle_seed);
  int64_t steps = 0;
  for (; cursor.epochs() < options_.epochs.value_or(1) && steps != options_.steps; ++steps) {
    cursor.advance();
  }
  return steps;
}

void TrainingRun::train(int64_t steps, Reporter& reporter) {
  const File metrics = folder_.create("metrics.jsonl");
  const bool evaluating = eval_data_.size() > 0;
  if (evaluating) {
    const double loss = reporter.summary["eval_loss_before"] = held_out_loss(reporter);
    reporter.send("eval", {{"step", 0}, {"eval_loss", loss}});
  }
  const LearningRate learning_rate{options_.learning_rate, options_.decay, options_.warmup_steps,
                                   steps};
  BatchCursor cursor(train_data_, options_.batch_tokens, options_.shuffle_seed);
  int64_t tokens = 0;
  int64_t skipped = 0;
  int skips_in_a_row = 0;
  double step_seconds = 0;
  double line_seconds = now_seconds();
  double waited_seconds = trainer().counters().wait_seconds;
  for (int64_t step = 1; step <= steps; ++step) {
    reporter.begin("train");
    const StepResult result = trainer().step(cursor.read_next(), learning_rate.at(step));
    step_seconds += now_seconds() - line_seconds;
    tokens += result.tokens;
    skipped += result.skipped ? 1 : 0;
    skips_in_a_row = result.skipped ? skips_in_a_row + 1 : 0;
    reporter.summary["loss"] = result.loss.mean();

    Json line = {{"step", step},
                 {"loss", result.loss.mean()},
                 {"grad_norm", result.gradient_norm},
                 {"learning_rate", learning_rate.at(step)},
                 {"tokens", result.tokens},
                 {"labels", result.loss.labels},
                 {"epoch", cursor.epochs()}};
    if (result.skipped) line["skipped"] = true;
    if (evaluating && (step == steps || step % options_.eval_every.value_or(steps) == 0)) {
      line["eval_loss"] = reporter.summary["eval_loss"] = held_out_loss(reporter);
    }
    const double now = now_seconds();
    const double waited = trainer().counters().wait_seconds;
    line.update({{"seconds", now - std::exchange(line_seconds, now)},
                 {"wait_seconds", waited - std::exchange(waited_seconds, waited)},
                 {"peak_ram_bytes", peak_resident_bytes()}});
    write_text(metrics, line.dump() + "\n");
    line["tokens_per_second"] = reporter.summary["tokens_per_second"] =
        static_cast<double>(tokens) / step_seconds;
    reporter.send("step", line);
    if (skips_in_a_row == kMaxSkipsInARow ||
        (step == steps && skips_in_a_row > 0 && skipped == steps)) {
      fail("the loss or the gradient was not finite in the last {} steps\n  Try a lower --lr.",
           skips_in_a_row);
    }
  }
  reporter.summary.update({{"tokens", tokens}, {"skipped_steps", skipped}});
}

double TrainingRun::held_out_loss(Reporter& reporter) {
  reporter.begin("eval");
  Loss total;
  for (BatchCursor cursor(eval_data_, options_.batch_tokens, std::nullopt); cursor.epochs() < 1;) {
    const Loss loss = trainer().evaluate(cursor.read_next());
    total = {total.sum + loss.sum, total.labels + loss.labels};
  }
  return total.mean();
}

void TrainingRun::export_model(const std::map<std::string, std::string>& side_files) {
  AtomicFolder model(folder_.model());
  trainer().export_weights(model.path());
  for (const auto& [name, text] : side_files) write_text(File::create(model.path() / name), text);
  model.commit();
}

}  // namespace headrace
