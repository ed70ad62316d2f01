#include "infer/call_weights.h"

namespace headrace {

CallWeights::CallWeights(const ServingPlan& plan, ModelRuntime& runtime,
                         std::span<const StageCall* const> calls)
    : model_(runtime.model()), plan_(plan), runtime_(runtime), views_(model_.parameters.size()) {
  const Home nearest = runtime.device().shares_host_memory() ? Home::kRam : Home::kDevice;
  const auto is_near = [&](const Use& use) { return plan.entries[use.entry].home == nearest; };
  runtime.finish_after([&] {
    runtime.pager().cancel();
    for (const StageCall* call : calls) {
      if (!std::ranges::all_of(call->uses, is_near)) continue;
      runtime.pager().schedule({&call->uses, 1});
      runtime.start("keep weights", call->uses,
                    [this, call, &weights = resident_[call]](const Buffers& buffers) {
                      fill(*call, buffers, true, weights);
                    });
    }
  });
}

void CallWeights::fill(const StageCall& call, const Buffers& buffers, bool with_adapters,
                       Weights& weights) {
  for (const ParameterId id : call.parameters) {
    if (id >= std::ssize(model_.own()) && !with_adapters) continue;
    const std::span<std::byte> bytes = buffers[plan_.parameters[id].weights];
    if (!views_[id].value.defined() || views_[id].value.data_ptr() != bytes.data()) {
      views_[id] = runtime_.view(id, bytes, buffers.device());
    }
    weights.set(id, views_[id]);
  }
}

const Weights& CallWeights::of(const StageCall& call, const Buffers& buffers, const StepRows& rows,
                               bool has_all_rows, Weights& room) {
  const auto kept = resident_.find(&call);
  if (kept == resident_.end()) {
    fill(call, buffers, !rows.adapted.empty(), room);
  } else if (rows.adapted.empty()) {
    return kept->second;
  } else {
    room = kept->second;
  }
  for (const auto& [index, own] : rows.adapted) {
    const Reach reach = has_all_rows ? own.tokens : own.logit_rows;
    if (reach.end > reach.begin) model_.adapters[index].apply(call.parameters, room, reach);
  }
  return room;
}

}  // namespace headrace
