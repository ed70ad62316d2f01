#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

// Only ids, options and JSON cross the line to Python, so the extension needs no `import torch`.
namespace headrace {

namespace py = pybind11;

void bind_base(py::module_& module);
void bind_kernels(py::module_& module);
void bind_models(py::module_& module);
void bind_plan(py::module_& module);
void bind_infer(py::module_& module);
void bind_train(py::module_& module);

}  // namespace headrace
