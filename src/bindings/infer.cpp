#include "bindings/bindings.h"
#include "infer/service.h"

namespace headrace {
namespace {

void bind_requests(py::module_& module) {
  py::class_<Sampling>(module, "Sampling")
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
      .def_readonly("error", &Output::error);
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
      .def_readwrite("cache_tokens", &ServingJob::cache_tokens);
  py::class_<ServingOptions, MachineOptions>(module, "ServingOptions")
      .def(py::init())
      .def_readonly("job", &ServingOptions::job)
      .def_readwrite("adapters", &ServingOptions::adapters)
      .def_readwrite("kv_dir", &ServingOptions::kv_dir)
      .def_readwrite("kv_bytes", &ServingOptions::kv_bytes)
      .def_readwrite("always_loads", &ServingOptions::always_loads)
      .def_readwrite("takes_fingerprint", &ServingOptions::takes_fingerprint)
      .def_readwrite("writes_through", &ServingOptions::writes_through)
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

// The engine's thread takes the GIL to call the guide, so it must not be joined with the GIL held.
class ServiceHandle {
 public:
  ServiceHandle(const ServingOptions& options, Guide guide,
                const std::function<void(double)>& on_progress,
                const std::optional<Workload>& workload) {
    const py::gil_scoped_release unlocked;
    service_ = std::make_unique<Service>(options, std::move(guide), on_progress, workload);
  }
  ~ServiceHandle() { close(); }
  ServiceHandle(const ServiceHandle&) = delete;
  ServiceHandle& operator=(const ServiceHandle&) = delete;

  void close() noexcept {
    std::unique_ptr<Service> closing = std::move(service_);
    PyThreadState* state = PyEval_SaveThread();
    closing.reset();
    PyEval_RestoreThread(state);
  }

  Service* operator->() const {
    if (!service_) fail("the model is closed");
    return service_.get();
  }

 private:
  std::unique_ptr<Service> service_;
};

}  // namespace

void bind_infer(py::module_& module) {
  bind_requests(module);
  bind_serving_options(module);
  bind_batches(module);
  using Self = const ServiceHandle&;
  py::class_<ServiceHandle>(module, "Service")
      .def(py::init<const ServingOptions&, Guide, const std::function<void(double)>&,
                    const std::optional<Workload>&>())
      .def("close", &ServiceHandle::close)
      .def("plan", [](Self self) { return self->plan_json(); })
      .def("submit",
           [](Self self, std::vector<std::pair<RequestId, Request>> requests) {
             self->submit(std::move(requests));
           })
      .def("hold", [](Self self, bool holds) { self->hold(holds); })
      .def("cancel", [](Self self, RequestId id) { self->cancel(id); })
      .def("fileno", [](Self self) { return self->descriptor(); })
      .def("take", [](Self self) { return self->take(); })
      .def("statistics", [](Self self) { return self->statistics(); });
  module.def("dry_run_serving", dry_run_serving, WithoutGil());
}

}  // namespace headrace
