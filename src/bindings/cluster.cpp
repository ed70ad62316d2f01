#include "bindings/bindings.h"
#include "cluster/sizing.h"
#include "infer/setup.h"
#include "kv/tiers/redis/pool.h"

namespace headrace {
namespace {

WorkerModel worker_of(const std::string& json) {
  return WorkerModel::of(parse_json_object(json, "its status"));
}

void bind_pool(py::module_& module) {
  using Text = std::string;
  py::class_<PoolAddress>(module, "PoolAddress")
      .def(py::init<Text, int, Text, Text, int, bool, Text, Text, Text>());
  module.def("use_pool", [](ServingOptions& options, const PoolAddress& address) {
    options.shared_tier = pool_at(address);
  });
}

void bind_dispatcher(py::module_& module) {
  using Verdict = Assignment::Verdict;
  py::class_<RoutingPolicy>(module, "RoutingPolicy")
      .def(py::init<double, double, int64_t, int64_t>());
  py::enum_<Verdict>(module, "Verdict")
      .value("accepted", Verdict::kAccepted)
      .value("no_worker", Verdict::kNoWorker)
      .value("late_first_token", Verdict::kLateFirstToken)
      .value("slow_tokens", Verdict::kSlowTokens);
  py::class_<Assignment>(module, "Assignment")
      .def_readonly("verdict", &Assignment::verdict)
      .def_readonly("ticket", &Assignment::ticket)
      .def_readonly("prefill", &Assignment::prefill)
      .def_readonly("worker", &Assignment::worker)
      .def_readonly("first_token_seconds", &Assignment::first_token_seconds)
      .def_readonly("token_seconds", &Assignment::token_seconds);
  py::class_<Arrival>(module, "Arrival")
      .def(py::init([](const std::vector<TokenId>& prompt, const std::string& scope, int64_t tokens,
                       int64_t answers, int64_t context_tokens) {
        return Arrival{Arrival::of(prompt, scope).blocks, tokens, answers, context_tokens};
      }));
  py::class_<Dispatcher>(module, "Dispatcher")
      .def(py::init<RoutingPolicy, int32_t>())
      .def(
          "set_worker",
          [](Dispatcher& self, int32_t index, const std::optional<std::string>& json, bool is_new) {
            self.set_worker(index, json ? std::optional(worker_of(*json)) : std::nullopt, is_new);
          })
      .def("assign", &Dispatcher::assign)
      .def("note_handed_over", &Dispatcher::note_handed_over)
      .def("note_first_token", &Dispatcher::note_first_token)
      .def("note_end", &Dispatcher::note_end);
}

}  // namespace

void bind_cluster(py::module_& module) {
  module.attr("BLOCK_TOKENS") = kBlockTokens;
  module.def("take_fingerprints", take_fingerprints, WithoutGil());
  bind_pool(module);
  bind_dispatcher(module);
  py::class_<TracedRequest>(module, "TracedRequest")
      .def(py::init<double, int64_t, int64_t, std::vector<uint64_t>>());
  module.def("size_cluster", [](std::vector<TracedRequest> trace, const std::string& worker,
                                int32_t workers, int32_t prefill_workers,
                                const RoutingPolicy& policy, double rate) {
    return to_text(size_cluster(std::move(trace),
                                {worker_of(worker), workers, prefill_workers, policy}, rate, [] {
                                  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
                                }));
  });
}

}  // namespace headrace
