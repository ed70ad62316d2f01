#include "bindings/bindings.h"
#include "plan/hardware/machine.h"
#include "plan/hardware/ram_check.h"

namespace headrace {

void bind_plan(py::module_& module) {
  module.def("check_ram", check_ram);
  module.def("forget_peak_ram", forget_peak_ram);
  py::class_<MachineOptions>(module, "MachineOptions")
      .def_readwrite("model", &MachineOptions::model)
      .def_readwrite("weights", &MachineOptions::weights)
      .def_readwrite("device", &MachineOptions::device)
      .def_readwrite("threads", &MachineOptions::threads)
      .def_readwrite("ram_bytes", &MachineOptions::ram_bytes)
      .def_readwrite("reserved_ram_bytes", &MachineOptions::reserved_ram_bytes)
      .def_readwrite("vram_bytes", &MachineOptions::vram_bytes)
      .def_readwrite("disk_bytes", &MachineOptions::disk_bytes)
      .def_readwrite("disk", &MachineOptions::disk)
      .def_readwrite("trace", &MachineOptions::trace);
}

}  // namespace headrace
