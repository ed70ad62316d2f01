#include "train/disk_needs.h"

#include <fmt/ranges.h>

#include "run/disk_space.h"
#include "train/records.h"

namespace headrace {

DiskNeeds::DiskNeeds(const PlanRequest& request, std::optional<int64_t> disk_bytes)
    : request_(request),
      out_(disk_bytes ? Volume{0, *disk_bytes} : volume_of(request.options.out)),
      scratch_(disk_bytes ? out_ : volume_of(request.scratch_folder)),
      is_local_(!disk_bytes),
      unused_bytes_(total_bytes(request.model.unused_in_checkpoint())),
      export_bytes_(count_values(request.model.trained()) *
                        size_of(request.options.format.precision) +
                    total_bytes(request.model.unused_in_export())) {
  const TrainingOptions& options = request.options;
  const int64_t state_bytes = record_offsets(request.model, options.format).back();
  if (options.rounds) fallback_bytes_ = state_bytes;
  if (!options.saves()) return;
  checkpoint_bytes_ = state_bytes + unused_bytes_;
  checkpoints_ = std::min(options.kept_checkpoints() + 1, options.steps.value_or(INT64_MAX));
}

int64_t DiskNeeds::output_bytes() const {
  return std::max<int64_t>(checkpoints_ * checkpoint_bytes_ - request_.stored_bytes, 0) +
         fallback_bytes_ + unused_bytes_ + export_bytes_ + kSpareDiskBytes;
}

int64_t DiskNeeds::scratch_budget() const {
  const int64_t spare =
      scratch_.free_bytes - (scratch_.id == out_.id ? output_bytes() : kSpareDiskBytes);
  return std::clamp<int64_t>(spare / request_.options.ranks.on_this_host, 0,
                             request_.options.disk_bytes.value_or(INT64_MAX));
}

std::string DiskNeeds::describe_shortage(int64_t scratch_bytes) const {
  const TrainingOptions& options = request_.options;
  if (options.disk_bytes.value_or(scratch_bytes) < scratch_bytes) {
    return describe_excess(scratch_bytes, options.disk_bytes.value_or(0));
  }
  scratch_bytes *= options.ranks.on_this_host;
  const bool together = scratch_.id == out_.id;
  const bool of_out = together || !leaves_room();
  std::vector<std::string> parts;
  std::vector<std::string> remedies = {"Free some"};
  int64_t total = of_out ? output_bytes() : kSpareDiskBytes;
  if ((together || !of_out) && scratch_bytes > 0) {
    total += scratch_bytes;
    parts.push_back(format_size(scratch_bytes) + " of scratch space");
    remedies.emplace_back("name another disk with --disk, raise --ram");
  }
  if (of_out && checkpoints_ > 0) {
    parts.push_back(fmt::format("{} checkpoints of {} (those kept and an unfinished one{})",
                                checkpoints_, format_size(checkpoint_bytes_),
                                request_.stored_bytes > 0 ? ", less what is there" : ""));
    remedies.emplace_back(options.kept_checkpoints() > 1 ? "lower --keep-checkpoints"
                                                         : "use --save-every 0");
  }
  if (of_out && fallback_bytes_ > 0) {
    parts.push_back(format_size(fallback_bytes_) + " to undo a round");
  }
  if (of_out) {
    parts.push_back(format_size(unused_bytes_ + export_bytes_) + " for the trained model");
  }
  const std::filesystem::path& folder = of_out ? options.out : request_.scratch_folder;
  return fmt::format(
      "too little disk: this run needs {}, but {} has {} free\n  That is {}.\n  {}, or choose {}.",
      format_size(total), is_local_ ? folder.string() : "that machine",
      format_size((of_out ? out_ : scratch_).free_bytes), fmt::join(parts, ", "),
      fmt::join(remedies, ", "), of_out ? "another --out" : "a leaner --optimizer");
}

}  // namespace headrace
