#pragma once

#include "io/json.h"
#include "models/loading/weights_writer.h"
#include "train/run_kind.h"
#include "train/trainer.h"

// The format of a checkpoint, which docs/run-folder.md describes. Whatever finds one damaged throws
// a DiskError that names a file inside it.
namespace headrace {

// Where each trained parameter's records start in tensors.bin, and then the size of the file.
std::vector<int64_t> record_offsets(const Model& model, const StateFormat& format);

std::filesystem::path checkpoint_path(const std::filesystem::path& checkpoints, int64_t step);

// The finished checkpoints in a folder, newest first.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& checkpoints);

// Removes all but the newest ones.
void prune_checkpoints(const std::filesystem::path& checkpoints, int64_t kept);

// A new tensors.bin in `folder`.
File create_tensors(const std::filesystem::path& folder, File::Caching caching);
// Adds the version, and writes checkpoint.json with its checksum.
void write_manifest(const std::filesystem::path& folder, Json manifest);

// Makes tensors.bin in `folder`, and claims its room. Returns each parameter's range.
std::vector<FileRange> create_records(const std::filesystem::path& folder, const Model& model,
                                      const StateFormat& format);

// The same ranges, for another rank than the one that made them.
std::vector<FileRange> join_records(const std::filesystem::path& folder, const Model& model,
                                    const StateFormat& format);

// The same in any direct file, with room for this rank's slices alone.
std::vector<FileRange> claim_own_records(File in, const Model& model, const Layout& layout);

// Writes all else. `facts` holds `step`, `recipe`, `arithmetic`, `progress` and `keep_checkpoints`.
void describe_checkpoint(const std::filesystem::path& folder, Json facts, const Model& model,
                         const StateFormat& format, const SliceChecksums& checksums,
                         const SideFiles& side_files);

// An open checkpoint. It stays readable if its folder is removed meanwhile.
class Checkpoint {
 public:
  // Reads and checks the manifest. Throws InputError if a later Headrace wrote it, or a run of
  // another kind.
  explicit Checkpoint(std::filesystem::path folder, RunKind kind = RunKind::kLanguage);

  const std::filesystem::path& folder() const { return folder_; }
  const Json& manifest() const { return manifest_; }
  int64_t step() const { return manifest_.at("step"); }
  const File& tensors() const { return *tensors_; }
  StateFormat format() const;

  // A model with no stages, that has just the parameters which were saved.
  Model stored_parameters() const;
  // Each trained parameter's range, with the checksums that its reader must check.
  std::vector<FileRange> records(const Model& model) const;
  SideFiles side_files() const;
  // Those of the source that training does not use. It reads them all, to check them.
  StoredTensors unused_tensors() const;

 private:
  std::filesystem::path folder_;
  Json manifest_;
  std::shared_ptr<const File> tensors_;
};

// Gives `use` each candidate in turn, until one proves whole on every rank. Returns those that
// failed twice. Throws InputError, ending in `remedy`, if all were.
std::vector<std::filesystem::path> use_first_whole(
    const std::vector<std::filesystem::path>& candidates,
    const std::function<void(const Checkpoint&)>& use,
    const std::function<void(const std::string&)>& warn, const std::string& remedy,
    RunKind kind = RunKind::kLanguage, const Group& group = {});

}  // namespace headrace
