#include "bindings/bindings.h"
#include "train/run.h"

namespace headrace {

void bind_train(py::module_& module) {
  py::enum_<Overflow>(module, "Overflow")
      .value("auto", Overflow::kAuto)
      .value("spill", Overflow::kSpill)
      .value("recompute", Overflow::kRecompute);
  py::enum_<Decay>(module, "Decay")
      .value("constant", Decay::kConstant)
      .value("linear", Decay::kLinear)
      .value("cosine", Decay::kCosine);

  py::class_<Hyperparameters>(module, "Hyperparameters")
      .def_readwrite("weight_decay", &Hyperparameters::weight_decay)
      .def_readwrite("clip", &Hyperparameters::clip);

  py::class_<RunOptions>(module, "RunOptions")
      .def(py::init())
      .def_readwrite("model", &RunOptions::model)
      .def_readwrite("out", &RunOptions::out)
      .def_readwrite("device", &RunOptions::device)
      .def_readwrite("threads", &RunOptions::threads)
      .def_readwrite("ram_bytes", &RunOptions::ram_bytes)
      .def_readwrite("vram_bytes", &RunOptions::vram_bytes)
      .def_readwrite("disk_bytes", &RunOptions::disk_bytes)
      .def_readwrite("disk", &RunOptions::disk)
      .def_readwrite("trace", &RunOptions::trace)
      .def_readwrite("precision", &RunOptions::precision)
      .def_readwrite("micro_batch_tokens", &RunOptions::micro_batch_tokens)
      .def_readwrite("overflow", &RunOptions::overflow)
      .def_readwrite("steps", &RunOptions::steps)
      .def_readwrite("epochs", &RunOptions::epochs)
      .def_readwrite("batch_tokens", &RunOptions::batch_tokens)
      .def_readwrite("shuffle_seed", &RunOptions::shuffle_seed)
      .def_readwrite("learning_rate", &RunOptions::learning_rate)
      .def_readwrite("decay", &RunOptions::decay)
      .def_readwrite("warmup_steps", &RunOptions::warmup_steps)
      .def_readonly("hyperparameters", &RunOptions::hyperparameters)
      .def_readwrite("eval_every", &RunOptions::eval_every);

  using Ids = std::vector<int32_t>;
  // Python holds the run through this, so that leaving a `with` block frees its memory and its
  // lock even while a traceback still refers to it.
  struct Handle {
    std::optional<TrainingRun> run;

    TrainingRun& get() {
      if (!run) throw py::value_error("the run is closed");
      return *run;
    }
  };
  py::class_<Handle>(module, "TrainingRun")
      .def(py::init([](const RunOptions& options) {
        auto handle = std::make_unique<Handle>();
        handle->run.emplace(options);
        return handle;
      }))
      .def("close", [](Handle& self) { self.run.reset(); })
      .def("append",
           [](Handle& self, bool held_out, Ids ids, Ids labels) {
             (held_out ? self.get().eval_data() : self.get().train_data())
                 .append({std::move(ids), std::move(labels)});
           })
      .def(
          "run",
          [](Handle& self, const std::map<std::string, std::string>& side_files,
             const EventHandler& on_event) { return self.get().run(side_files, on_event); },
          py::call_guard<py::gil_scoped_release>())
      .def("logits", [](Handle& self, const Ids& ids) {
        const Tensor logits = self.get().trainer().logits(ids);
        return py::bytes(static_cast<const char*>(logits.data_ptr()), logits.nbytes());
      });
}

}  // namespace headrace
