#include "train/checkpoint/checkpointer.h"

#include <cmath>

#include "base/system.h"

namespace headrace {

double checkpoint_interval_seconds(double save_seconds) {
  // A workstation is assumed to lose a run about once a day: to a reboot, a full disk or a slip.
  constexpr double kSecondsBetweenFailures = 24 * 3600;
  return std::sqrt(2 * save_seconds * kSecondsBetweenFailures);
}

bool is_save_due(const RunOptions& options, int64_t step, int64_t saved_step,
                 double unsaved_seconds, double save_seconds) {
  if (const std::optional<int64_t> every = options.save_every) {
    return *every > 0 && step / *every > saved_step / *every;
  }
  return unsaved_seconds >= checkpoint_interval_seconds(save_seconds);
}

Checkpointer::Checkpointer(const RunFolder& folder, const RunOptions& options, const Model& model,
                           const Hardware& hardware, const SideFiles& side_files, Trainer& trainer,
                           std::function<void(Json)> on_saved)
    : folder_(folder),
      options_(options),
      model_(model),
      side_files_(side_files),
      trainer_(trainer),
      on_saved_(std::move(on_saved)),
      disk_bytes_per_second_(hardware.disk.write_bytes_per_second),
      bytes_(record_offsets(model, options.format).back()),
      side_bytes_(total_bytes(side_files) + total_bytes(model.unused_in_export())),
      reserve_(folder, folder.checkpoints() / "*" / "tensors.bin"),
      save_seconds_(static_cast<double>(bytes_) / disk_bytes_per_second_),
      begun_seconds_(now_seconds()) {}

bool Checkpointer::is_due(int64_t step, int64_t saved_step) const {
  return group().leaders("save", is_save_due(options_, step, saved_step,
                                             now_seconds() - begun_seconds_, save_seconds_));
}

void Checkpointer::reserve_next() {
  if (next_bytes() > 0) reserve_.hold(next_bytes());
}

void Checkpointer::begin(Json facts) {
  finish();
  begun_seconds_ = now_seconds();
  facts_ = std::move(facts);
  std::vector<FileRange> records;
  std::string name;
  if (group().is_leader()) {
    reserve_.release();
    folder_in_progress_ =
        std::make_unique<AtomicFolder>(checkpoint_path(folder_.checkpoints(), facts_.at("step")));
    records = create_records(folder_in_progress_->path(), model_, options_.format);
    reserve_.hold_if_free(side_bytes_);  // Until the commit.
    name = folder_in_progress_->path().filename();
  }
  name = group().leaders("checkpoint", name);
  if (!group().is_leader()) {
    records = join_records(folder_.checkpoints() / name, model_, options_.format);
  }
  tensors_ = records.front().file;
  trainer_.begin_save(std::move(records));
}

void Checkpointer::poll() {
  if (!is_saving()) return;
  if (commit_.valid()) {
    if (commit_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) report();
  } else if (auto checksums = group().is_alone() ? trainer_.poll_save() : std::nullopt) {
    start_commit(std::move(*checksums));
  }
}

void Checkpointer::end_pass() {
  if (!group().is_alone()) finish_tensors();
}

void Checkpointer::finish() {
  finish_tensors();
  if (is_saving()) report();
}

void Checkpointer::finish_tensors() {
  if (!is_saving() || commit_.valid()) return;
  SliceChecksums checksums = trainer_.finish_save();
  // The trainer's tasks poll, and so may have got there first.
  if (!is_saving() || commit_.valid()) return;
  if (!group().is_leader()) tensors_->sync();
  for (const Json& theirs : group().exchange("checksums", checksums)) {
    for (size_t id = 0; id < checksums.size(); ++id) {
      for (size_t slice = 0; slice < checksums[id].size(); ++slice) {
        checksums[id][slice] |= theirs.at(id).at(slice).get<uint64_t>();
      }
    }
  }
  if (group().is_leader()) {
    start_commit(std::move(checksums));
    return;
  }
  trainer_.executor().take_times(*tensors_);
  tensors_.reset();
}

void Checkpointer::start_commit(SliceChecksums checksums) {
  reserve_.release();
  commit_ = std::async(std::launch::async, [this, checksums = std::move(checksums)] {
    const double start_seconds = now_seconds();
    describe_checkpoint(folder_in_progress_->path(), facts_, model_, options_.format, checksums,
                        side_files_);
    // A resume keeps the metrics up to this step, so they must be as safe as the checkpoint is.
    if (exists(folder_.metrics())) sync_path(folder_.metrics());
    sync_path(folder_.path());
    folder_in_progress_->commit();
    const double seconds = now_seconds() - start_seconds;
    prune();
    return seconds;
  });
}

void Checkpointer::prune() const {
  if (group().is_leader()) prune_checkpoints(folder_.checkpoints(), options_.kept_checkpoints());
}

void Checkpointer::report() {
  const double flush_seconds = commit_.get();
  const DiskTimes times = trainer_.executor().take_times(*tensors_);
  folder_in_progress_.reset();
  tensors_.reset();
  save_seconds_ = times.queue_seconds + times.service_seconds + flush_seconds;
  const int64_t step = facts_.at("step");
  Json json = {{"step", step},
               {"path", checkpoint_path(folder_.checkpoints(), step).string()},
               {"bytes", bytes_},
               {"seconds", save_seconds_},
               {"queue_seconds", times.queue_seconds},
               {"service_seconds", times.service_seconds},
               {"flush_seconds", flush_seconds},
               {"bytes_per_second", static_cast<double>(bytes_) / save_seconds_},
               {"disk_bytes_per_second", disk_bytes_per_second_}};
  if (!options_.save_every) json["interval_seconds"] = checkpoint_interval_seconds(save_seconds_);
  on_saved_(std::move(json));
}

}  // namespace headrace
