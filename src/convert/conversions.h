#pragma once

#include "models/loading/weights_writer.h"

// The commands that write one model folder from another. The folder appears whole or not at all.
namespace headrace {

struct Conversion {
  std::filesystem::path source;
  std::filesystem::path out;
  std::optional<int64_t> ram_bytes;
  // Gets the fraction that is done, after each parameter or slice. It may throw to abort.
  std::function<void(double)> on_progress;
};

// Puts the adapter's changes into the weights. Sums are in fp32, and are rounded once, without bias
// and by the weight's place alone. It takes the memory of a slice of rows and of one module's
// adapter.
void merge_adapter(const Conversion& job, const std::filesystem::path& adapter, DType precision,
                   const SideFiles& side_files, std::optional<int> threads);

// Writes the folder that loads as the model does in that format, with a mark in its config.json,
// and returns its sizes as JSON. It takes the memory of a slice of rows.
std::string quantise_model(const Conversion& job, WeightFormat format, const SideFiles& side_files,
                           std::optional<int> threads);

// Writes the source with these encoders, each behind a new projector, and returns its sizes as
// JSON. All tensors that exist already are copied as they are.
std::string compose_model(const Conversion& job,
                          const std::map<Modality, std::filesystem::path>& encoders,
                          int64_t projector_layers, uint64_t seed, SideFiles side_files);

// The source is a checkpoint, or a run: then it takes that of `step`, or else the newest whole one.
// It takes the memory of one slice, needs neither the source model nor the run's lock, and changes
// nothing in the run. Returns `model`, `checkpoint`, `step` and `warnings` as JSON.
std::string export_checkpoint(const Conversion& job, std::optional<int64_t> step);

}  // namespace headrace
