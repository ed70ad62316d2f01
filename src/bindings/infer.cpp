#include "bindings/bindings.h"
#include "infer/service.h"

namespace headrace {
namespace {

void bind_requests(py::module_& module) {
  py::class_<Timestamps>(module, "Timestamps")
      .def(py::init<TokenId, TokenId, std::optional<int64_t>>());
  py::class_<Sampling>(module, "Sampling")
      .def_readwrite("first_suppressed", &Sampling::first_suppressed)
      .def_readwrite("timestamps", &Sampling::timestamps)
      .def_readwrite("logit_bias", &Sampling::logit_bias)
      .def_readwrite("repetition_penalty", &Sampling::repetition_penalty)
      .def_readwrite("presence_penalty", &Sampling::presence_penalty)
      .def_readwrite("frequency_penalty", &Sampling::frequency_penalty)
      .def_readwrite("temperature", &Sampling::temperature)
      .def_readwrite("top_k", &Sampling::top_k)
      .def_readwrite("top_p", &Sampling::top_p)
      .def_readwrite("min_p", &Sampling::min_p)
      .def_readwrite("seed", &Sampling::seed);
  py::class_<Request>(module, "Request")
      .def(py::init())
      .def_readwrite("prompt", &Request::prompt)
      .def_readwrite("max_tokens", &Request::max_tokens)
      .def_readonly("sampling", &Request::sampling)
      .def_readwrite("end_ids", &Request::end_ids)
      .def_readwrite("logprobs", &Request::logprobs)
      .def_readwrite("first_scored", &Request::first_scored)
      .def_readwrite("watched", &Request::watched)
      .def_readwrite("kept_tokens", &Request::kept_tokens)
      .def_readwrite("adapter", &Request::adapter)
      .def_readwrite("media", &Request::media)
      .def_readwrite("scores_allowed", &Request::scores_allowed)
      .def_readwrite("is_guided", &Request::is_guided)
      .def_readwrite("cache_salt", &Request::cache_salt);
  py::class_<Token>(module, "Token")
      .def_readonly("id", &Token::id)
      .def_readonly("logprob", &Token::logprob)
      .def_readonly("likeliest", &Token::likeliest);
  py::enum_<Finish>(module, "Finish")
      .value("not_yet", Finish::kNotYet)
      .value("end_token", Finish::kEndToken)
      .value("length", Finish::kLength)
      .value("failed", Finish::kFailed);
  py::class_<Output>(module, "Output")
      .def_readonly("id", &Output::id)
      .def_readonly("tokens", &Output::tokens)
      .def_readonly("cached_tokens", &Output::cached_tokens)
      .def_readonly("finish", &Output::finish)
      .def_readonly("error", &Output::error)
      .def_readonly("draft_tokens", &Output::draft_tokens)
      .def_readonly("accepted_tokens", &Output::accepted_tokens);
  py::class_<GuideQuery>(module, "GuideQuery")
      .def_readonly("id", &GuideQuery::id)
      .def_readonly("sampled", &GuideQuery::sampled);
  py::class_<GuideAnswer>(module, "GuideAnswer")
      .def(py::init<std::vector<TokenId>, std::string, std::string>());
}

void bind_serving_options(py::module_& module) {
  py::class_<ServingJob>(module, "ServingJob")
      .def_readwrite("precision", &ServingJob::precision)
      .def_readwrite("context_tokens", &ServingJob::context_tokens)
      .def_readwrite("step_tokens", &ServingJob::step_tokens)
      .def_readwrite("sequences", &ServingJob::sequences)
      .def_readwrite("takes_media", &ServingJob::takes_media)
      .def_readwrite("has_int8_cache", &ServingJob::has_int8_cache)
      .def_readwrite("cache_tokens", &ServingJob::cache_tokens);
  py::enum_<Speculation> speculation(module, "Speculation");
  for (const Speculation kind : {Speculation::kOff, Speculation::kNgram, Speculation::kMtp,
                                 Speculation::kSelf, Speculation::kModel}) {
    speculation.value(name_of(kind), kind);
  }
  py::class_<DraftHooks>(module, "DraftHooks")
      .def_readwrite("is_eager", &DraftHooks::is_eager)
      .def_readwrite("listener", &DraftHooks::listener);
  py::class_<ServingOptions, MachineOptions>(module, "ServingOptions")
      .def(py::init())
      .def_readonly("job", &ServingOptions::job)
      .def_readwrite("adapters", &ServingOptions::adapters)
      .def_readwrite("kv_dir", &ServingOptions::kv_dir)
      .def_readwrite("kv_bytes", &ServingOptions::kv_bytes)
      .def_readwrite("always_loads", &ServingOptions::always_loads)
      .def_readwrite("takes_fingerprint", &ServingOptions::takes_fingerprint)
      .def_readwrite("writes_through", &ServingOptions::writes_through)
      .def_readwrite("speculation", &ServingOptions::speculation)
      .def_readwrite("draft", &ServingOptions::draft)
      .def_readwrite("answers_are_short", &ServingOptions::answers_are_short)
      .def_readwrite("advises", &ServingOptions::advises)
      .def_readonly("draft_hooks", &ServingOptions::draft_hooks)
      .def_readwrite("front_bytes", &ServingOptions::front_bytes);
}

// pybind11's own conversion takes several times as long as the planning does.
std::vector<TokenId> ids_of(const py::list& listed) {
  std::vector<TokenId> ids(listed.size());
  PyObject** item = PySequence_Fast_ITEMS(listed.ptr());
  for (TokenId *id = ids.data(), *end = id + ids.size(); id != end; ++id) {
    *id = static_cast<TokenId>(PyLong_AsLong(*item++));
  }
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  return ids;
}

void bind_batches(py::module_& module) {
  py::class_<Workload>(module, "Workload")
      .def_readonly("sequences", &Workload::sequences)
      .def_readonly("prompt_tokens", &Workload::prompt_tokens)
      .def_readonly("unshared_tokens", &Workload::unshared_tokens)
      .def_readwrite("scored_tokens", &Workload::scored_tokens)
      .def_readwrite("label_rows", &Workload::label_rows)
      .def_readwrite("sequence_bytes", &Workload::sequence_bytes);
  py::class_<BatchOrder>(module, "BatchOrder")
      .def("__len__", [](const BatchOrder& order) { return order.entries.size(); })
      .def("__getitem__",
           [](const BatchOrder& order, size_t place) {
             return std::pair(order.entries.at(place), order.kept_tokens[place]);
           })
      .def_readonly("workload", &BatchOrder::workload);
  py::class_<BatchPlanner>(module, "BatchPlanner")
      .def(py::init())
      .def("add",
           [](BatchPlanner& planner, const std::vector<py::list>& listed, const std::string& scope,
              int64_t answers, int64_t max_tokens) {
             std::vector<std::vector<TokenId>> prompts(listed.size());
             std::ranges::transform(listed, prompts.begin(), ids_of);
             planner.add(prompts, scope, answers, max_tokens);
           })
      .def("plan", &BatchPlanner::plan);
}

}  // namespace

void bind_infer(py::module_& module) {
  bind_requests(module);
  bind_serving_options(module);
  bind_batches(module);
  using Self = const Handle<Service>&;
  bind_handle<Service, ServingOptions, Guide, std::function<void(double)>, std::optional<Workload>>(
      module, "Service")
      .def("plan", [](Self self) { return self.get().plan_json(); })
      .def("submit", of_held(&Service::submit))
      .def("hold", of_held(&Service::hold))
      .def("cancel", of_held(&Service::cancel))
      .def("fileno", [](Self self) { return self.get().descriptor(); })
      .def("take", of_held(&Service::take))
      .def("statistics", [](Self self) { return self.get().statistics(); });
  module.def("dry_run_serving", dry_run_serving, WithoutGil());
}

}  // namespace headrace
