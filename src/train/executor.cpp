#include "train/executor.h"

#include <algorithm>

#include "base/error.h"

namespace headrace {

Executor::Executor(const Model& model, const Plan& plan, const Resources& resources)
    : Runtime(plan.layout.entries, plan.slots, plan.workspace_bytes, resources),
      model_(model),
      layout_(plan.layout),
      on_action_(resources.on_action) {
  HEADRACE_CHECK(plan.store.remote_bytes == 0, "remote memory can only be planned for");
}

size_t Executor::run(const Schedule& schedule, const Body& body, bool stoppable) {
  const size_t count = schedule.actions.size();
  size_t done = 0;
  finish_after([&] {
    pager().schedule(schedule.uses);
    while (done < count) {
      const Action& action = schedule.actions[done];
      const auto perform = [&body, &action](const Buffers& buffers) { body(action, buffers); };
      if (schedule.uses[done].empty()) {
        start(describe(action), action.kind == Action::Kind::kExport ? Side::kHost : Side::kDevice,
              perform);
      } else {
        start(describe(action), schedule.uses[done], perform);
      }
      const double fraction = static_cast<double>(++done) / static_cast<double>(count);
      if (on_action_ && on_action_(fraction) && stoppable) {
        pager().cancel();
        break;
      }
    }
  });
  return done;
}

void Executor::divide_activations(std::span<const MicroBatch> micro_batches) {
  std::vector<int64_t> part_bytes(micro_batches.size());
  for (EntryId id = 0; id < std::ssize(layout_.entries); ++id) {
    if (layout_.purposes[id] != Purpose::kActivations) continue;
    std::ranges::transform(micro_batches, part_bytes.begin(), [&](const MicroBatch& part) {
      return (layout_.pooled[id] ? part.pooled_tokens() : part.tokens()) * layout_.token_bytes(id);
    });
    pager().divide(id, part_bytes);
  }
}

std::string Executor::describe(const Action& action) const {
  constexpr std::array kVerbs = {"load",          "restore", "update", "save",   "finish gradient",
                                 "hold gradient", "export",  "gather", "reduce", "forward",
                                 "rebuild",       "backward"};
  return fmt::format("{} {}", kVerbs[static_cast<size_t>(action.kind)],
                     action.is_of_visit()
                         ? model_.stage(layout_.visits[action.subject].stage).name()
                         : model_.parameters[action.subject].label());
}

}  // namespace headrace
