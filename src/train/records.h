#pragma once

#include "models/loading/weights_writer.h"
#include "run/checkpoint.h"
#include "train/trainer.h"

// A language model in a checkpoint: a record of weights and optimizer state for each slice of each
// trained parameter. docs/run-folder.md describes the format.
namespace headrace {

// Where each trained parameter's records start in tensors.bin, and then the size of the file.
std::vector<int64_t> record_offsets(const Model& model, const StateFormat& format);

// Makes tensors.bin in `folder`, and claims its room. Returns each parameter's range.
std::vector<FileRange> create_records(const std::filesystem::path& folder, const Model& model,
                                      const StateFormat& format);

// The same ranges, for another rank than the one that made them.
std::vector<FileRange> join_records(const std::filesystem::path& folder, const Model& model,
                                    const StateFormat& format);

// The same in any direct file, with room for this rank's slices alone.
std::vector<FileRange> claim_own_records(File in, const Model& model, const Layout& layout);

// Writes all else that the model needs, and returns its keys of the manifest.
Json describe_records(const std::filesystem::path& folder, const Model& model,
                      const StateFormat& format, const SliceChecksums& checksums,
                      const SideFiles& side_files);

// A frozen language model stays in its folder, and this key of the manifest says where. It reads it
// all.
inline constexpr const char* kFrozenKey = "frozen";
Json describe_frozen(const Model& model);

StateFormat format_of(const Checkpoint& checkpoint);
// A model with no stages, that has just the parameters which were saved.
Model stored_parameters(const Checkpoint& checkpoint);
// Each trained parameter's range, found by its name, with the checksums that its reader must check.
std::vector<FileRange> records_of(const Checkpoint& checkpoint, const Model& model);
SideFiles side_files_of(const Checkpoint& checkpoint);
// Those of the source that training does not change. It reads them all, to check them.
StoredTensors unused_tensors(const Checkpoint& checkpoint);

}  // namespace headrace
