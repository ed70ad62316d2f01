#include <sys/prctl.h>

#include <csignal>

#include "base/error.h"
#include "base/parallel.h"
#include "base/sizes.h"
#include "base/system.h"
#include "bindings/bindings.h"
#include "io/atomic_folder.h"
#include "models/core/model.h"
#include "plan/hardware/machine.h"
#include "plan/hardware/probe.h"
#include "plan/hardware/ram_check.h"

namespace headrace {
namespace {

// The exception classes are Python's own, since the front raises them too.
void translate(std::exception_ptr thrown) {
  const auto raise = [](const char* type, const std::string& message) {
    const py::object text = py::bytes(message).attr("decode")("utf-8", "backslashreplace");
    py::set_error(py::module_::import("headrace.errors").attr(type), text);
  };
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const IndexError& error) {
    raise("RowIndexError", error.what());
  } catch (const InputError& error) {
    raise("InputError", error.what());
  } catch (const RankError& error) {
    raise("RankError", error.what());
  } catch (const TransientError& error) {
    raise("TransientError", error.what());
  } catch (const Error& error) {
    raise("Error", error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    raise("Error", fmt::format("{}: {}", error.path1().string(), error.code().message()));
  }
}

void bind_base(py::module_& module) {
  py::register_local_exception_translator(translate);
  py::enum_<DType>(module, "Precision")
      .value("bf16", DType::kBF16)
      .value("fp16", DType::kF16)
      .value("fp32", DType::kF32);
  py::enum_<WeightFormat> formats(module, "WeightFormat");
  formats.value("bf16", WeightFormat::kPlain);
  for (const WeightFormat format : formats_in({Storage::kSlabs})) {
    formats.value(name_of(format), format);
  }
  module.def("parse_size", parse_size);
  module.def("format_size", format_size);
  module.def("unfinished_name", unfinished_name);
  module.def("replace_file",
             py::overload_cast<const std::filesystem::path&, std::string_view>(replace_file),
             WithoutGil());
  py::class_<Model>(module, "ModelShape")
      .def(py::init(
          [](const std::filesystem::path& config) { return build_model(Config::read(config)); }))
      .def_readonly("family", &Model::family)
      .def_readonly("media_refusal", &Model::media_refusal)
      .def_property_readonly("task",
                             [](const Model& self) {
                               if (!self.head) return "embed";
                               return self.attended_encoder() != nullptr ? "transcribe"
                                                                         : "generate";
                             })
      .def_property_readonly("encoders",
                             [](const Model& self) {
                               std::map<Modality, Encoder> encoders;
                               for (const Encoder& own : self.encoders) {
                                 encoders[own.modality] = own;
                               }
                               return encoders;
                             })
      .def_readonly("vocabulary", &Model::vocabulary)
      .def_readonly("max_positions", &Model::max_positions)
      .def_property_readonly("parameters", &Model::parameter_count)
      .def_property_readonly("active_parameters", &Model::active_parameter_count);
}

void bind_machine(py::module_& module) {
  module.def("resident_bytes", resident_bytes);
  module.def("peak_resident_bytes", peak_resident_bytes);
  module.def("usable_cores", usable_cores);
  module.def("end_with_parent", [] { prctl(PR_SET_PDEATHSIG, SIGKILL); });
  module.def("check_ram", check_ram);
  module.def("forget_peak_ram", forget_peak_ram);
  const auto measure_peak = [](DType dtype, int threads) {
    set_thread_count(threads);
    return probe_peak_flops(dtype);
  };
  module.def("measure_peak", measure_peak, WithoutGil());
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

}  // namespace
}  // namespace headrace

PYBIND11_MODULE(_engine, module) {
  headrace::bind_base(module);
  headrace::bind_machine(module);
  headrace::bind_media(module);
  headrace::bind_convert(module);
  headrace::bind_infer(module);
  headrace::bind_train(module);
  headrace::bind_table(module);
  headrace::bind_graph(module);
  headrace::bind_cluster(module);
}
