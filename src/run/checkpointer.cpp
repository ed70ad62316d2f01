#include "run/checkpointer.h"

#include <c10/util/ScopeExit.h>

#include <cmath>

#include "base/system.h"

namespace headrace {

double checkpoint_interval_seconds(double save_seconds) {
  // A workstation is assumed to lose a run about once a day: to a reboot, a full disk or a slip.
  constexpr double kSecondsBetweenFailures = 24 * 3600;
  return std::sqrt(2 * save_seconds * kSecondsBetweenFailures);
}

Checkpointer::Checkpointer(const RunFolder& folder, const RunOptions& options, Task& task,
                           Reporter& reporter)
    : folder_(folder),
      options_(options),
      task_(task),
      reporter_(reporter),
      reserve_(folder, folder.checkpoints() / "*" / Checkpoint::kTensorsName),
      save_seconds_(static_cast<double>(task.facts().checkpoint_bytes) /
                    task.facts().disk_bytes_per_second),
      begun_seconds_(now_seconds()) {
  prune();
}

bool Checkpointer::is_due(int64_t step, int64_t saved_step) const {
  if (const std::optional<int64_t> every = options_.save_every) {
    return *every > 0 && step / *every > saved_step / *every;
  }
  return group().leaders(
      "save", now_seconds() - begun_seconds_ >= checkpoint_interval_seconds(save_seconds_));
}

int64_t Checkpointer::next_bytes() const {
  const TaskFacts& facts = task_.facts();
  return options_.saves() && !is_saving_ ? facts.checkpoint_bytes + facts.side_bytes : 0;
}

void Checkpointer::reserve_next() {
  if (next_bytes() > 0) reserve_.hold(next_bytes());
}

void Checkpointer::begin(Json manifest, bool passing) {
  finish();
  begun_seconds_ = now_seconds();
  manifest_ = std::move(manifest);
  is_passing_ = passing;
  std::string name;
  if (group().is_leader()) {
    reserve_.release();
    folder_in_progress_ = std::make_unique<AtomicFolder>(
        checkpoint_path(folder_.checkpoints(), manifest_.at("step")));
    name = folder_in_progress_->path().filename();
  }
  task_.begin_save(folder_.checkpoints() / group().leaders("checkpoint", name).get<std::string>());
  reserve_.hold_if_free(task_.facts().side_bytes);  // Until the commit.
  is_saving_ = true;
  poll();
}

void Checkpointer::poll() {
  if (!is_saving_) return;
  if (commit_.valid()) {
    if (commit_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) report();
  } else if (group().is_alone() && task_.poll_save()) {
    finish_tensors();
  }
}

void Checkpointer::end_step() { group().is_alone() ? poll() : finish_tensors(); }

void Checkpointer::finish() {
  finish_tensors();
  if (is_saving_) report();
}

void Checkpointer::finish_tensors() {
  if (!is_saving_ || commit_.valid()) return;
  {
    // The task reports progress meanwhile, which must not poll.
    const auto resume_polling = c10::make_scope_exit([this] { is_saving_ = group().is_leader(); });
    is_saving_ = false;
    times_ = task_.finish_save();
  }
  if (!is_saving_) return;
  reserve_.release();
  commit_ = std::async(std::launch::async, [this] {
    const double start_seconds = now_seconds();
    Json manifest = task_.describe_save(folder_in_progress_->path());
    manifest.update(manifest_);
    write_manifest(folder_in_progress_->path(), std::move(manifest));
    // A resume keeps the metrics up to this step, so they must be as safe as the checkpoint is.
    if (exists(folder_.metrics())) sync_path(folder_.metrics());
    sync_path(folder_.path());
    folder_in_progress_->commit();
    const double seconds = now_seconds() - start_seconds;
    if (!is_passing_) prune();
    return seconds;
  });
}

void Checkpointer::prune() const {
  if (group().is_leader()) prune_checkpoints(folder_.checkpoints(), options_.kept_checkpoints());
}

void Checkpointer::report() {
  const double flush_seconds = commit_.get();
  folder_in_progress_.reset();
  is_saving_ = false;
  save_seconds_ = times_.queue_seconds + times_.service_seconds + flush_seconds;
  const int64_t step = manifest_.at("step");
  const int64_t bytes = task_.facts().checkpoint_bytes;
  Json json = {{"step", step},
               {"path", checkpoint_path(folder_.checkpoints(), step).string()},
               {"bytes", bytes},
               {"seconds", save_seconds_},
               {"queue_seconds", times_.queue_seconds},
               {"service_seconds", times_.service_seconds},
               {"flush_seconds", flush_seconds},
               {"bytes_per_second", static_cast<double>(bytes) / save_seconds_},
               {"disk_bytes_per_second", task_.facts().disk_bytes_per_second}};
  if (!options_.save_every) json["interval_seconds"] = checkpoint_interval_seconds(save_seconds_);
  reporter_.send("save", std::move(json));
}

}  // namespace headrace
