#include "train/checkpoint/resume.h"

#include <fmt/ranges.h>

#include "io/atomic_folder.h"

namespace headrace {

Progress resume(const RunFolder& folder, RunKind kind, Reporter& reporter,
                const std::function<void(const Checkpoint*)>& load) {
  const Group& group = folder.group();
  Progress progress;
  Json resumed;
  const std::vector<std::filesystem::path> checkpoints = list_checkpoints(folder.checkpoints());
  if (checkpoints.empty()) load(nullptr);
  const std::vector<std::filesystem::path> damaged = use_first_whole(
      checkpoints,
      [&](const Checkpoint& checkpoint) {
        load(&checkpoint);
        progress = checkpoint.manifest().at("progress");
        resumed = {{"step", progress.step}, {"path", checkpoint.folder().string()}};
      },
      std::bind_front(&Reporter::warn, &reporter),
      fmt::format("To start again from step 1, remove {}.", folder.checkpoints().string()), kind,
      group);
  if (!resumed.is_null()) reporter.send("resume", resumed);
  if (group.leaders("resume", progress.step) != progress.step) {
    throw TransientError("the ranks see different checkpoints in " + folder.checkpoints().string());
  }
  if (!group.is_leader()) return progress;
  // Their steps are about to be taken again.
  for (const std::filesystem::path& path : damaged) {
    remove_atomically(path);
    reporter.note(fmt::format("removed {}, which is damaged", path.string()));
  }
  return progress;
}

void refuse_changes(std::vector<std::string> changes, const RunFolder& folder,
                    const Checkpoint* checkpoint) {
  constexpr size_t kShownChanges = 12;
  if (changes.empty()) return;
  if (changes.size() > kShownChanges) {
    changes[kShownChanges - 1] = fmt::format("And {} more.", changes.size() - kShownChanges + 1);
    changes.resize(kShownChanges);
  }
  if (checkpoint == nullptr) {
    refuse(
        "{}: a model is already there, and is never overwritten. It was trained otherwise:\n  {}\n"
        "  Choose another --out.",
        folder.model().string(), fmt::join(changes, "\n  "));
  }
  refuse(
      "{}: this run cannot go on from step {}, as it has changed:\n  {}\n"
      "  Undo that to resume, or choose another --out to start afresh.",
      folder.path().string(), checkpoint->step(), fmt::join(changes, "\n  "));
}

Json finished_summary(const RunFolder& folder, const Json& result, Reporter& reporter) {
  reporter.note("this run has finished already, so nothing was trained");
  Json summary = result.at("summary");
  summary["model"] = folder.model().string();
  return summary;
}

void check_not_diverged(const Progress& progress, bool is_last_step, bool can_fall_back) {
  constexpr int kMaxSkipsInARow = 10;
  if ((progress.skips_in_a_row == kMaxSkipsInARow && !can_fall_back) ||
      (is_last_step && progress.updates + progress.undone_updates == 0)) {
    fail(
        "the loss or the gradient was not finite in the last {} steps\n  Try a lower --lr, with "
        "another --out.",
        progress.skips_in_a_row);
  }
}

}  // namespace headrace
