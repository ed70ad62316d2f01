#pragma once

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "base/error.h"

// Only ids, options and JSON cross the line to Python, and for tables and graph layers DLPack
// capsules. So the extension needs no `import torch`.
namespace headrace {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

// Python holds a run or a service through this, so that leaving a `with` block frees its memory and
// its locks even while a traceback still refers to it.
template <class Held>
class Handle {
 public:
  explicit Handle(const auto&... arguments) {
    const py::gil_scoped_release unlocked;
    held_ = std::make_unique<Held>(arguments...);
  }
  ~Handle() { close(); }

  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;

  Held& get() const {
    if (!held_) fail("the model is closed");
    return *held_;
  }

  // Its threads may be waiting for the GIL, and must end.
  void close() noexcept {
    std::unique_ptr<Held> closing = std::move(held_);
    PyThreadState* state = PyEval_SaveThread();
    closing.reset();
    PyEval_RestoreThread(state);
  }

 private:
  std::unique_ptr<Held> held_;
};

// A method of what a handle holds, as one of the handle.
template <class Held, class Result, class... Args>
auto of_held(Result (Held::*method)(Args...)) {
  return [method](Handle<Held>& self, Args... args) {
    return (self.get().*method)(std::forward<Args>(args)...);
  };
}

template <class Held, class... Args>
py::class_<Handle<Held>> bind_handle(py::module_& module, const char* name) {
  return py::class_<Handle<Held>>(module, name)
      .def(py::init<const Args&...>())
      .def("close", &Handle<Held>::close);
}

void bind_convert(py::module_& module);
void bind_media(py::module_& module);
void bind_infer(py::module_& module);
void bind_train(py::module_& module);
void bind_table(py::module_& module);
void bind_graph(py::module_& module);
void bind_cluster(py::module_& module);

}  // namespace headrace
