#include "run/resume.h"

#include <fmt/ranges.h>

#include "io/atomic_folder.h"

namespace headrace {

Progress resume(const RunFolder& folder, Reporter& reporter,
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
      fmt::format("To start again from step 1, remove {}.", folder.checkpoints().string()),
      folder.kind(), group);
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

}  // namespace headrace
