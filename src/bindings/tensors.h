#pragma once

#include <ATen/DLConvertor.h>

#include "bindings/bindings.h"
#include "ops/guest_scope.h"

// Tensors cross as DLPack capsules, which share their memory. Both sides use the same libtorch, and
// so the same current stream.
template <>
struct pybind11::detail::type_caster<at::Tensor> {
  PYBIND11_TYPE_CASTER(at::Tensor, const_name("Capsule"));

  bool load(handle source, bool /*convert*/) {
    if (PyCapsule_IsValid(source.ptr(), "dltensor") == 0) return false;
    value = at::fromDLPack(
        static_cast<DLManagedTensor*>(PyCapsule_GetPointer(source.ptr(), "dltensor")));
    PyCapsule_SetName(source.ptr(), "used_dltensor");
    return true;
  }

  static handle cast(const at::Tensor& tensor, return_value_policy /*policy*/, handle /*parent*/) {
    if (!tensor.defined()) return none().release();
    return PyCapsule_New(at::toDLPack(tensor), "dltensor", [](PyObject* capsule) {
      if (PyCapsule_IsValid(capsule, "dltensor") == 0) return;
      auto* unused = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
      unused->deleter(unused);
    });
  }
};

namespace headrace {

using AsGuest = py::call_guard<py::gil_scoped_release, GuestScope>;

}  // namespace headrace
