#pragma once

#include "models/loading/weights_writer.h"

namespace headrace {

struct Merge {
  std::filesystem::path model;
  std::filesystem::path adapter;
  std::filesystem::path out;
  DType precision = DType::kBF16;
  SideFiles side_files;
  std::optional<int64_t> ram_bytes;
  std::optional<int> threads;
  // Gets the fraction that is done, after each parameter. It may throw to abort.
  std::function<void(double)> on_progress = nullptr;
};

// Writes the model folder whose weights have the adapter's changes in them. Sums are in fp32, and
// are rounded once, without bias and by the weight's place alone. It takes the memory of a slice of
// rows and of one module's adapter. The folder appears whole or not at all.
void merge_adapter(const Merge& merge);

}  // namespace headrace
