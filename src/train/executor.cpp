#include "train/executor.h"

#include <algorithm>

#include "base/error.h"

namespace headrace {

Executor::Executor(const Model& model, const Plan& plan, const Resources& resources)
    : Runtime(plan.layout.entries, plan.slots, plan.workspace_bytes, resources),
      model_(model),
      layout_(plan.layout),
      on_task_(resources.on_task) {}

size_t Executor::run(const Schedule& schedule, const Body& body, bool stoppable) {
  const size_t count = schedule.tasks.size();
  size_t done = 0;
  finish_after([&] {
    pager().schedule(schedule.uses);
    while (done < count) {
      const Task& task = schedule.tasks[done];
      const auto perform = [&body, &task](const Buffers& buffers) { body(task, buffers); };
      if (schedule.uses[done].empty()) {
        start(describe(task), task.kind == Task::Kind::kExport ? Side::kHost : Side::kDevice,
              perform);
      } else {
        start(describe(task), schedule.uses[done], perform);
      }
      const double fraction = static_cast<double>(++done) / static_cast<double>(count);
      if (on_task_ && on_task_(fraction) && stoppable) {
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

std::string Executor::describe(const Task& task) const {
  constexpr std::array kVerbs = {"load",          "restore", "update", "save",   "finish gradient",
                                 "hold gradient", "export",  "gather", "reduce", "forward",
                                 "rebuild",       "backward"};
  return fmt::format("{} {}", kVerbs[static_cast<size_t>(task.kind)],
                     task.is_of_visit() ? model_.stage(layout_.visits[task.subject].stage).name()
                                        : model_.parameters[task.subject].label());
}

}  // namespace headrace
