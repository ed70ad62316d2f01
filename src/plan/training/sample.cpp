#include "plan/training/sample.h"

#include <numeric>

namespace headrace {

int32_t sampled_experts(const Model& model) {
  // About twice what the largest dense models have.
  constexpr int64_t kEnoughParameters = 2048;
  int64_t in_a_group_each = 0;
  int32_t group = 0;
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    if (!block->router()) continue;
    const Call first = block->calls({})[1];
    in_a_group_each += std::ssize(first.parameters);
    group = first.end_expert;
  }
  if (group == 0) return 0;
  return group * static_cast<int32_t>(std::max<int64_t>(kEnoughParameters / in_a_group_each, 1));
}

std::vector<ParameterId> representatives(const Model& model, int32_t sampled_experts) {
  std::vector<ParameterId> ids(model.parameters.size());
  std::iota(ids.begin(), ids.end(), 0);
  for (const std::unique_ptr<const Block>& block : model.blocks) {
    const int32_t experts = block->router().value_or(RouterShape()).experts;
    for (int32_t expert = sampled_experts; expert < experts; ++expert) {
      const std::vector<ParameterId> own = block->expert_parameters(expert);
      const std::vector<ParameterId> like = block->expert_parameters(expert % sampled_experts);
      for (size_t i = 0; i < own.size(); ++i) ids[own[i]] = like[i];
    }
  }
  return ids;
}

PlannedBytes whole_footprint(const Layout& layout, const Slots& slots) {
  PlannedBytes total{footprint_of({}, slots)};
  for (size_t id = 0; id < layout.entries.size(); ++id) {
    total.add_entry(layout, id, layout.copies[id]);
  }
  return total;
}

std::vector<double> transfer_weights(const Layout& layout) {
  std::vector<double> weights(layout.copies.begin(), layout.copies.end());
  for (const StageCall& call : layout.calls) {
    if (call.repeats == 1) continue;
    for (const EdgeUse& use : call.backward) {
      if (use.edge >= 0) weights[layout.entry_of(call.stage, use.edge).value()] = call.repeats;
    }
  }
  return weights;
}

void fill_out(Plan& plan, const Model& model, bool saves) {
  if (std::ranges::all_of(plan.layout.copies, [](int32_t copies) { return copies == 1; })) return;
  plan.sample = std::make_shared<const Layout>(std::move(plan.layout));
  const Layout& sample = *plan.sample;
  Layout& whole = plan.layout = make_layout(model, sample.shape, saves);
  const auto copy_home = [&](EntryId to, EntryId from) {
    if (to < 0) return;
    whole.entries[to].home = sample.entries[from].home;
    whole.remote[to] = sample.remote[from];
  };
  for (size_t id = 0; id < whole.parameters.size(); ++id) {
    ParameterEntries& own = whole.parameters[id];
    const ParameterEntries& like = sample.parameters[id];
    copy_home(own.state, like.state);
    copy_home(own.weights, like.weights);
    copy_home(own.gradient, like.gradient);
    copy_home(own.sink.value_or(-1), like.sink.value_or(-1));
    own.update_side = like.update_side;
  }
  // Both end with the same activations.
  for (int32_t back = 1; whole.purposes.end()[-back] == Purpose::kActivations; ++back) {
    copy_home(std::ssize(whole.entries) - back, std::ssize(sample.entries) - back);
  }
}

}  // namespace headrace
