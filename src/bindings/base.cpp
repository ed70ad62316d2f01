#include <sys/prctl.h>

#include <csignal>

#include "base/error.h"
#include "base/sizes.h"
#include "base/system.h"
#include "bindings/bindings.h"
#include "formats/weight_format.h"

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

}  // namespace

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
  module.def("resident_bytes", resident_bytes);
  module.def("usable_cores", usable_cores);
  module.def("end_with_parent", [] { prctl(PR_SET_PDEATHSIG, SIGKILL); });
}

}  // namespace headrace

PYBIND11_MODULE(_engine, module) {
  headrace::bind_base(module);
  headrace::bind_kernels(module);
  headrace::bind_models(module);
  headrace::bind_gguf(module);
  headrace::bind_plan(module);
  headrace::bind_infer(module);
  headrace::bind_train(module);
  headrace::bind_table(module);
  headrace::bind_graph(module);
  headrace::bind_cluster(module);
}
