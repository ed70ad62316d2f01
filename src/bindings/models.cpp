#include "bindings/bindings.h"
#include "models/core/model.h"

namespace headrace {

void bind_models(py::module_& module) {
  py::class_<Model>(module, "ModelShape")
      .def(py::init(
          [](const std::filesystem::path& config) { return build_model(Config::read(config)); }))
      .def_readonly("vocabulary", &Model::vocabulary)
      .def_readonly("max_positions", &Model::max_positions)
      .def_property_readonly("parameters", &Model::parameter_count)
      .def_property_readonly("active_parameters", &Model::active_parameter_count);
}

}  // namespace headrace
