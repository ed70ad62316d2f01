#include "models/loading/weights_writer.h"

#include <algorithm>

#include "models/adapters/peft.h"

namespace headrace {
namespace {

std::vector<SafetensorsWriter::Tensor> tensors_of(std::span<const Parameter> parameters,
                                                  DType dtype) {
  std::vector<SafetensorsWriter::Tensor> tensors;
  for (const Parameter& parameter : parameters) {
    if (parameter.first_row > 0) continue;
    tensors.push_back({parameter.name, parameter.tensor_shape(),
                       parameter.is_quantised() ? std::nullopt : std::optional(dtype)});
  }
  return tensors;
}

}  // namespace

int64_t total_bytes(const SideFiles& files) {
  int64_t bytes = 0;
  for (const auto& [name, text] : files) bytes += round_up(std::ssize(text), kDiskPageBytes);
  return bytes;
}

bool stays_in_folder(const std::filesystem::path& name) {
  return name.is_relative() && std::ranges::find(name, "..") == name.end();
}

void write_side_files(const std::filesystem::path& folder, const SideFiles& files) {
  for (const auto& [name, text] : files) {
    if (!stays_in_folder(name)) refuse("\"{}\" is not the name of a file in a model", name);
    const std::filesystem::path path = folder / name;
    std::error_code error;
    create_directories(path.parent_path(), error);
    if (error) fail_on_disk(path.parent_path(), "make this folder", error.value());
    write_checked_file(path, text);
  }
}

void check_room_for_model(const std::filesystem::path& folder, int64_t bytes) {
  if (const int64_t free_bytes = volume_of(folder).free_bytes; free_bytes < bytes) {
    refuse("{}: too little disk: the model needs {}, but {} is free", folder.string(),
           format_size(bytes), format_size(free_bytes));
  }
}

WeightsWriter::WeightsWriter(const std::filesystem::path& folder,
                             std::span<const Parameter> parameters, DType dtype, bool is_adapter,
                             const StoredTensors& unused)
    : parameters_(parameters.begin(), parameters.end()),
      dtype_(dtype),
      writer_(folder, tensors_of(parameters, dtype),
              is_adapter ? INT64_MAX : SafetensorsWriter::kShardBytes,
              is_adapter ? kAdapterWeightsStem : "model", unused) {
  int64_t index = -1;
  for (const Parameter& parameter : parameters) {
    index += parameter.first_row == 0 ? 1 : 0;
    tensors_.push_back(index);
  }
}

void WeightsWriter::write(size_t index, int64_t first_value, std::span<const std::byte> data) {
  const Parameter& parameter = parameters_[index];
  const int64_t row_bytes = parameter.bytes(dtype_) / parameter.shape[0];
  writer_.write(tensors_.at(index),
                parameter.first_row * row_bytes +
                    first_value * (parameter.is_quantised() ? 1 : size_of(dtype_)),
                data);
}

}  // namespace headrace
