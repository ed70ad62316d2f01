#include "bindings/bindings.h"
#include "convert/conversions.h"
#include "models/core/model.h"

namespace headrace {
namespace {

// A model of a Llama-like family, as JSON. Its tensors are whole, and in the model's order.
std::string describe_model(const Model& model) {
  Json description = model.settings;
  description["family"] = model.family;
  description["rope"] = model.ropes.at(0).settings;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.first_row > 0) continue;
    description["tensors"].push_back(Json::array({parameter.name, parameter.tensor_shape()}));
  }
  return to_text(description);
}

// Where each of those tensors lies in a folder, however that spells or stacks them.
StoredTensors find_tensors(Model& model, const std::filesystem::path& folder) {
  attach_weights(model, read_safetensors_folder(folder), folder);
  StoredTensors tensors;
  for (const Parameter& parameter : model.parameters) {
    const auto [whole, is_first] = tensors.try_emplace(parameter.name, parameter.source);
    if (!is_first) whole->second.bytes += parameter.source.bytes;
  }
  return tensors;
}

// Fewer than `count` at the tensor's end.
py::bytes read_bytes(const StoredTensor& tensor, uint64_t offset, uint64_t count) {
  offset = std::min<uint64_t>(offset, tensor.bytes);
  std::string bytes(std::min(count, tensor.bytes - offset), 0);
  tensor.file->buffered().read(tensor.offset + static_cast<int64_t>(offset), bytes.data(),
                               std::ssize(bytes));
  return bytes;
}

}  // namespace

void bind_convert(py::module_& module) {
  using Path = std::filesystem::path;
  py::class_<Conversion>(module, "Conversion")
      .def(py::init<Path, Path, std::optional<int64_t>, std::function<void(double)>>());
  module.def("merge_adapter", merge_adapter, WithoutGil());
  module.def("quantise_model", quantise_model, WithoutGil());
  module.def("compose_model", compose_model, WithoutGil());
  module.def("export_checkpoint", export_checkpoint, WithoutGil());

  py::class_<StoredTensor>(module, "StoredTensor")
      .def_property_readonly("path",
                             [](const StoredTensor& self) { return Path(self.file->name()); })
      .def_readonly("dtype", &StoredTensor::type_name)
      .def_readonly("size", &StoredTensor::bytes)
      .def("read", read_bytes);
  module.def("describe_model", describe_model);
  module.def("find_tensors", find_tensors);
}

}  // namespace headrace
