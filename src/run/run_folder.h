#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "comm/group.h"
#include "io/atomic_folder.h"
#include "io/file.h"
#include "io/folder_lock.h"
#include "run/run_kind.h"

namespace headrace {

// The folder that a run writes to, and the one that takes its scratch files.
//
// The constructor makes both, locks the first, and removes what a killed run left unfinished. It
// throws InputError if another process holds the lock, or if the folder has a model that no run of
// ours finished there. A folder that it made and that is still empty at the end is removed again,
// so a refused run leaves nothing behind.
//
// Ranks share the folder, and the leader looks after it.
class RunFolder {
 public:
  static constexpr const char* kModelName = "model";
  static constexpr const char* kCheckpointsName = "checkpoints";
  // The front writes these two.
  static constexpr const char* kDataName = "data.json";
  static constexpr const char* kSamplesName = "samples.jsonl";
  static constexpr const char* kPredictionsName = "predictions.csv";
  static constexpr const char* kEmbeddingsName = "embeddings.npy";

  RunFolder(std::filesystem::path path, const std::optional<std::filesystem::path>& scratch,
            const std::filesystem::path& source_model, RunKind kind = RunKind::kLanguage,
            Group group = {});
  ~RunFolder();
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;

  const Group& group() const { return group_; }
  RunKind kind() const { return kind_; }
  const std::filesystem::path& path() const { return path_; }
  const std::filesystem::path& scratch() const { return scratch_; }
  std::filesystem::path model() const { return path_ / kModelName; }
  std::filesystem::path checkpoints() const { return path_ / kCheckpointsName; }
  std::filesystem::path metrics() const { return path_ / "metrics.jsonl"; }
  // For an AtomicFolder that is never committed: the tensors that go unchanged into the export.
  std::filesystem::path unused() const { return path_ / "unused"; }
  std::filesystem::path plan() const { return path_ / "plan.json"; }
  std::filesystem::path references(bool held_out) const {
    return path_ / (held_out ? "references-held-out.bin" : "references.bin");
  }

  // The `recipe` and `summary` of the run that made the model, if there is one.
  const std::optional<Json>& result() const { return result_; }
  // Writes the result, and puts the model in place. A failure leaves neither.
  void finish(AtomicFolder& model, const Json& recipe, const Json& summary) const;

  // Opens the metrics for appending, with the lines of later steps, and any damage, cut off.
  // Only the leader's are kept.
  File resume_metrics(int64_t last_step) const;

 private:
  std::filesystem::path result_path() const { return path_ / "result.json"; }
  void read_result();
  void take_over();
  void check_is_shared() const;

  Group group_;
  RunKind kind_;
  std::filesystem::path path_;
  std::filesystem::path scratch_;
  std::optional<Json> result_;
  bool made_ = false;
  std::optional<FolderLock> lock_;
};

}  // namespace headrace
