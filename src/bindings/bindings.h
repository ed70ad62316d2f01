#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

// Only ids, options and JSON cross the line to Python, and for tables and graph layers DLPack
// capsules. So the extension needs no `import torch`.
namespace headrace {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Python holds a run through this, so that leaving a `with` block frees its memory and its lock
// even while a traceback still refers to it.
template <class Held>
struct Handle {
  std::optional<Held> held;

  Held& get() {
    if (!held) throw py::value_error("it is closed");
    return *held;
  }
};

// A method of what a handle holds, as one of the handle.
template <class Held, class Result, class... Args>
auto of_held(Result (Held::*method)(Args...)) {
  return [method](Handle<Held>& self, Args... args) {
    return (self.get().*method)(std::forward<Args>(args)...);
  };
}

template <class Held, class Options>
py::class_<Handle<Held>> bind_handle(py::module_& module, const char* name) {
  return py::class_<Handle<Held>>(module, name)
      .def(py::init([](const Options& options) {
        const py::gil_scoped_release unlocked;
        auto handle = std::make_unique<Handle<Held>>();
        handle->held.emplace(options);
        return handle;
      }))
      .def("close", [](Handle<Held>& self) { self.held.reset(); });
}

void bind_convert(py::module_& module);
void bind_infer(py::module_& module);
void bind_train(py::module_& module);
void bind_table(py::module_& module);
void bind_graph(py::module_& module);
void bind_cluster(py::module_& module);

}  // namespace headrace
