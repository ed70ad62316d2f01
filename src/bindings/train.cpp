#include "bindings/bindings.h"
#include "run/checkpoint.h"
#include "train/dry_run.h"
#include "train/training_run.h"

namespace headrace {
namespace {

using Ids = std::vector<int32_t>;

void bind_options(py::module_& module) {
  py::enum_<Overflow>(module, "Overflow")
      .value("auto", Overflow::kAuto)
      .value("keep", Overflow::kKeep)
      .value("spill", Overflow::kSpill)
      .value("recompute", Overflow::kRecompute);
  py::enum_<Decay>(module, "Decay")
      .value("constant", Decay::kConstant)
      .value("linear", Decay::kLinear)
      .value("cosine", Decay::kCosine);
  py::enum_<Moments>(module, "Optimizer")
      .value("adamw", Moments::kF32)
      .value("adamw_bf16", Moments::kBF16)
      .value("adamw_8bit", Moments::kByte);
  py::class_<ObjectiveOptions>(module, "ObjectiveOptions")
      .def(py::init<std::string, double, double, double>());
  py::class_<LoraOptions>(module, "LoraOptions")
      .def_readwrite("stored", &LoraOptions::stored)
      .def_readwrite("rank", &LoraOptions::rank)
      .def_readwrite("alpha", &LoraOptions::alpha)
      .def_readwrite("dropout", &LoraOptions::dropout)
      .def_readwrite("modules", &LoraOptions::modules)
      .def_readwrite("tokens", &LoraOptions::tokens)
      .def_readwrite("base_name", &LoraOptions::base_name)
      .def_readwrite("base_revision", &LoraOptions::base_revision);
  py::enum_<Treatment>(module, "Treatment")
      .value("frozen", Treatment::kFrozen)
      .value("adapted", Treatment::kAdapted)
      .value("trained", Treatment::kTrained);
  py::class_<Tuning>(module, "Tuning")
      .def(py::init<Treatment, Treatment, Treatment>(), py::arg("encoder"), py::arg("projector"),
           py::arg("llm"));
  py::class_<Rounds>(module, "Rounds").def(py::init<int64_t, double>());
  py::class_<StateFormat>(module, "StateFormat")
      .def_readwrite("precision", &StateFormat::precision)
      .def_readwrite("optimizer", &StateFormat::moments);
  py::class_<Hyperparameters>(module, "Hyperparameters")
      .def_readwrite("weight_decay", &Hyperparameters::weight_decay)
      .def_readwrite("clip", &Hyperparameters::clip)
      .def_readwrite("seed", &Hyperparameters::seed);

  py::class_<Ranks>(module, "Ranks")
      .def_readwrite("count", &Ranks::count)
      .def_readwrite("own", &Ranks::own)
      .def_readwrite("sequence", &Ranks::sequence)
      .def_readwrite("splits_experts", &Ranks::splits_experts)
      .def_readwrite("on_this_host", &Ranks::on_this_host);
  py::class_<Group>(module, "Group").def(py::init()).def(py::init<std::string>());
  py::class_<Team>(module, "Team").def(py::init<Group, Group, std::string>());

  py::class_<RunOptions, MachineOptions>(module, "RunOptions")
      .def(py::init())
      .def_readwrite("out", &RunOptions::out)
      .def_readwrite("steps", &RunOptions::steps)
      .def_readwrite("epochs", &RunOptions::epochs)
      .def_readwrite("shuffle", &RunOptions::shuffle)
      .def_readwrite("learning_rate", &RunOptions::learning_rate)
      .def_readwrite("decay", &RunOptions::decay)
      .def_readwrite("warmup_steps", &RunOptions::warmup_steps)
      .def_readonly("hyperparameters", &RunOptions::hyperparameters)
      .def_readwrite("eval_every", &RunOptions::eval_every)
      .def_readwrite("team", &RunOptions::team)
      .def_readwrite("rounds", &RunOptions::rounds)
      .def_readwrite("save_every", &RunOptions::save_every)
      .def_readwrite("keep_checkpoints", &RunOptions::keep_checkpoints);
  py::class_<TrainingOptions, RunOptions>(module, "TrainingOptions")
      .def(py::init())
      .def_readonly("format", &TrainingOptions::format)
      .def_readwrite("micro_batch_tokens", &TrainingOptions::micro_batch_tokens)
      .def_readwrite("overflow", &TrainingOptions::overflow)
      .def_readwrite("batch_tokens", &TrainingOptions::batch_tokens)
      .def_readonly("lora", &TrainingOptions::lora)
      .def_readwrite("tuning", &TrainingOptions::tuning)
      .def_readonly("ranks", &TrainingOptions::ranks)
      .def_readwrite("max_length", &TrainingOptions::max_length)
      .def_readwrite("objective", &TrainingOptions::objective);
}

// For what is made from options and then filled with data.
template <class Held>
py::class_<Handle<Held>> bind_fed_handle(py::module_& module, const char* name) {
  return bind_handle<Held, TrainingOptions>(module, name)
      .def("append",
           [](Handle<Held>& self, bool held_out, Ids ids, Ids labels, double mark,
              std::vector<Medium> media) {
             Dataset& data = held_out ? self.get().eval_data() : self.get().train_data();
             data.append(Example{.ids = std::move(ids),
                                 .labels = std::move(labels),
                                 .mark = mark,
                                 .media = std::move(media)});
           })
      .def("ask",
           [](Handle<Held>& self, std::vector<Request> requests,
              decltype(SamplePrompts::on_answers) on_answers) {
             self.get().samples() = {std::move(requests), std::move(on_answers)};
           })
      .def_property_readonly("scratch",
                             [](Handle<Held>& self) { return self.get().scratch_folder(); })
      .def("load_media",
           [](Handle<Held>& self, const std::function<std::string(int64_t)>& load,
              int64_t ram_bytes) {
             self.get().load_media(
                 [load](int64_t number) {
                   return std::make_shared<const std::string>(load(number));
                 },
                 ram_bytes);
           })
      .def("adapt_tokens", [](Handle<Held>& self, std::vector<int64_t> tokens) {
        self.get().adapt_tokens(std::move(tokens));
      });
}

}  // namespace

void bind_train(py::module_& module) {
  bind_options(module);
  bind_fed_handle<TrainingRun>(module, "TrainingRun")
      .def(
          "run",
          [](Handle<TrainingRun>& self, const SideFiles& side_files, const EventHandler& on_event,
             const std::string& inputs) {
            return self.get().run(side_files, on_event, Json::parse(inputs));
          },
          WithoutGil());
  bind_fed_handle<DryRun>(module, "DryRun").def("answer", of_held(&DryRun::answer), WithoutGil());
  module.attr("CHECKPOINT_VERSION") = kCheckpointVersion;
  module.def("run_doctor", run_doctor, WithoutGil());
}

}  // namespace headrace
