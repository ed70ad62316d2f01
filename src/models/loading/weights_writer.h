#pragma once

#include <map>

#include "formats/safetensors_writer.h"
#include "models/core/model.h"

namespace headrace {

// The files of a model folder other than its weights, by their paths in it.
using SideFiles = std::map<std::string, std::string>;

int64_t total_bytes(const SideFiles& files);
bool stays_in_folder(const std::filesystem::path& name);
// It makes the folders that they need.
void write_side_files(const std::filesystem::path& folder, const SideFiles& files);

// Throws InputError unless the disk of that folder has the room.
void check_room_for_model(const std::filesystem::path& folder, int64_t bytes);

// Writes the weights of a model or an adapter as safetensors, a piece of a parameter at a time. The
// `unused` tensors are copied as they are.
class WeightsWriter {
 public:
  WeightsWriter(const std::filesystem::path& folder, std::span<const Parameter> parameters,
                DType dtype, bool is_adapter, const StoredTensors& unused = {});

  // The values of a parameter in MXFP4 are its bytes.
  void write(size_t index, int64_t first_value, std::span<const std::byte> data);
  void finish() const { writer_.finish(); }

 private:
  std::vector<Parameter> parameters_;
  DType dtype_;
  std::vector<int64_t> tensors_;  // The index of each parameter's tensor.
  SafetensorsWriter writer_;
};

}  // namespace headrace
