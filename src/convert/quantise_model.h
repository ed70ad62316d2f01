#pragma once

#include "models/loading/weights_writer.h"

namespace headrace {

struct Quantising {
  std::filesystem::path model;
  std::filesystem::path out;
  WeightFormat format = {};
  SideFiles side_files;  // config.json gets its mark here.
  std::optional<int64_t> ram_bytes;
  std::optional<int> threads;
  // Gets the fraction that is done, after each parameter. It may throw to abort.
  std::function<void(double)> on_progress = nullptr;
};

// Writes the folder that loads as the model does in that format, and returns its sizes as JSON. It
// takes the memory of a slice of rows. The folder appears whole or not at all.
std::string quantise_model(const Quantising& job);

}  // namespace headrace
