#pragma once

#include "comm/group.h"
#include "io/file.h"
#include "run/run_kind.h"

// What every task's checkpoint has, as docs/run-folder.md describes. Whatever finds one damaged
// throws a DiskError that names a file inside it.
namespace headrace {

inline constexpr int64_t kCheckpointVersion = 3;

std::filesystem::path checkpoint_path(const std::filesystem::path& checkpoints, int64_t step);

// The finished checkpoints in a folder, newest first.
std::vector<std::filesystem::path> list_checkpoints(const std::filesystem::path& checkpoints);

// Removes all but the newest ones.
void prune_checkpoints(const std::filesystem::path& checkpoints, int64_t kept);

// A new tensors.bin in `folder`.
File create_tensors(const std::filesystem::path& folder, File::Caching caching);
// Adds the version, and writes checkpoint.json with its checksum.
void write_manifest(const std::filesystem::path& folder, Json manifest);

// An open checkpoint. It stays readable if its folder is removed meanwhile.
class Checkpoint {
 public:
  static constexpr const char* kTensorsName = "tensors.bin";

  // Reads and checks the manifest. Throws InputError if a later Headrace wrote it, or a run of
  // another kind.
  explicit Checkpoint(std::filesystem::path folder, RunKind kind = RunKind::kLanguage);

  const std::filesystem::path& folder() const { return folder_; }
  const Json& manifest() const { return manifest_; }
  int64_t step() const { return manifest_.at("step"); }
  const std::shared_ptr<const File>& tensors() const { return tensors_; }

  // Its other files. The second checks one against its checksum.
  File open(const std::filesystem::path& name) const;
  std::string read(const std::filesystem::path& name, const std::string& sum) const;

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
