#include <fmt/ranges.h>

#include "base/checksum.h"
#include "convert/conversions.h"
#include "io/atomic_folder.h"
#include "plan/hardware/ram_check.h"
#include "run/run_folder.h"
#include "train/records.h"

namespace headrace {
namespace {

std::vector<std::filesystem::path> candidates_for(const std::filesystem::path& source,
                                                  std::optional<int64_t> step) {
  const std::string run = source.string();
  std::error_code missing;
  if (!is_directory(source, missing)) refuse("{}: no such folder", run);
  if (exists(source / "tensors.bin") || exists(source / "checkpoint.json")) {
    if (step) refuse("{}: this is one checkpoint already, so --step has no meaning", run);
    return {source};
  }
  std::filesystem::path folder = source / RunFolder::kCheckpointsName;
  if (!exists(folder)) folder = source;
  std::vector<std::filesystem::path> all = list_checkpoints(folder);
  if (all.empty()) {
    const std::filesystem::path model = source / RunFolder::kModelName;
    refuse("{}: there is no checkpoint here\n  {}", run,
           exists(model) ? fmt::format("The run's finished model is {}.", model.string())
                         : "RUN is the --out of `headrace train`, once that has saved.");
  }
  if (!step) return all;
  const std::filesystem::path wanted = checkpoint_path(folder, *step);
  if (std::ranges::count(all, wanted) > 0) return {wanted};
  std::vector<std::string> names(all.size());
  std::ranges::transform(all, names.begin(), [](const auto& path) { return path.filename(); });
  refuse("{}: there is no checkpoint of step {}\n  There are: {}.", run, *step,
         fmt::join(names, ", "));
}

void write_model(const Checkpoint& checkpoint, const Conversion& job) {
  const SideFiles side_files = side_files_of(checkpoint);
  Model model = stored_parameters(checkpoint);
  model.unused = unused_tensors(checkpoint);
  const StateFormat format = format_of(checkpoint);
  const std::vector<FileRange> records = records_of(checkpoint, model);
  const int64_t total = model.parameter_count();
  check_room_for_model(job.out, total * size_of(format.precision) + total_bytes(model.unused));

  const int64_t slice = slice_values_of(model);
  check_ram(record_bytes(slice, format) + 8 * kMiB, job.ram_bytes);

  AtomicFolder folder(job.out);
  WeightsWriter writer(folder.path(), model.parameters, format.precision,
                       side_files.contains(kAdapterConfigName), model.unused);
  const Region buffer = map_host_memory(record_bytes(slice, format));
  int64_t done = 0;
  for (ParameterId id = 0; id < std::ssize(records); ++id) {
    const FileRange& range = records[id];
    for (int64_t index = 0; index < std::ssize(range.checksums); ++index) {
      const int64_t values = std::min(slice, model.parameters[id].size() - index * slice);
      const int64_t bytes = record_bytes(values, format);
      const int64_t offset = range.offset + index * record_bytes(slice, format);
      range.file->read(offset, buffer.get(), round_up(bytes, kDiskPageBytes));
      if (checksum(buffer.get(), bytes) != range.checksums[index]) {
        throw checksum_mismatch(*range.file, offset, model.parameters[id].label());
      }
      writer.write(id, index * slice,
                   {buffer.get(), static_cast<size_t>(values * size_of(format.precision))});
      done += values;
      job.on_progress(static_cast<double>(done) / static_cast<double>(total));
    }
  }
  writer.finish();
  write_side_files(folder.path(), side_files);
  folder.commit();
}

}  // namespace

std::string export_checkpoint(const Conversion& job, std::optional<int64_t> step) {
  check_vacant(job.out);
  Json result = {{"model", job.out.string()}, {"warnings", Json::array()}};
  const auto use = [&](const Checkpoint& checkpoint) {
    write_model(checkpoint, job);
    result.update({{"checkpoint", checkpoint.folder().string()}, {"step", checkpoint.step()}});
  };
  // A live run may remove a checkpoint between its being listed and its being opened.
  constexpr int kAttempts = 5;
  for (int attempt = 1; !result.contains("step"); ++attempt) {
    const std::vector<std::filesystem::path> candidates = candidates_for(job.source, step);
    try {
      use_first_whole(
          candidates, use, [&](const std::string& text) { result["warnings"].push_back(text); },
          "Nothing was written.");
    } catch (const InputError&) {
      if (attempt == kAttempts || exists(candidates.back())) throw;
      result["warnings"].clear();
    }
  }
  return to_text(result);
}

}  // namespace headrace
