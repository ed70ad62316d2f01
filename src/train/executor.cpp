#include "train/executor.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"
#include "base/trace.h"

namespace headrace {

std::span<std::byte> Buffers::operator[](EntryId id) const {
  const auto use = std::ranges::find(uses_, id, &Use::entry);
  return use != uses_.end() ? lease_[use - uses_.begin()] : std::span<std::byte>();
}

Executor::Executor(const Model& model, const Plan& plan, const Resources& resources)
    : model_(model),
      plan_(plan),
      on_task_(resources.on_task),
      store_(plan.layout.entries, plan.slots, resources.device, resources.ram, resources.vram,
             resources.scratch_folder),
      workspace_(resources.ram),
      pager_(store_, resources.device, disk_) {}

void Executor::run(const Schedule& schedule, const Body& body) {
  pager_.schedule(schedule.uses);
  for (size_t i = 0; i < schedule.tasks.size(); ++i) {
    {
      const Lease lease = pager_.next();
      const Workspace::Scope scope(workspace_);
      const double start_seconds = now_seconds();
      body(schedule.tasks[i], Buffers(schedule.uses[i], lease));
      trace_span(Track::kCompute, describe(schedule.tasks[i]), start_seconds);
    }
    if (on_task_) on_task_(static_cast<double>(i + 1) / static_cast<double>(schedule.tasks.size()));
  }
}

void Executor::divide_activations(std::span<const int64_t> micro_batch_tokens) {
  std::vector<int64_t> part_bytes(micro_batch_tokens.size());
  for (EntryId id = 0; id < std::ssize(plan_.layout.entries); ++id) {
    if (plan_.layout.purposes[id] != Purpose::kActivations) continue;
    const int64_t token_bytes = plan_.layout.entries[id].bytes / plan_.shape.step_tokens;
    std::ranges::transform(micro_batch_tokens, part_bytes.begin(),
                           [&](int64_t tokens) { return tokens * token_bytes; });
    pager_.divide(id, part_bytes);
  }
}

std::string Executor::describe(const Task& task) const {
  constexpr std::array kVerbs = {"load",    "update", "finish gradient", "export",
                                 "forward", "loss",   "backward"};
  const bool of_stage = task.kind >= Task::Kind::kForward;
  return fmt::format(
      "{} {}", kVerbs[static_cast<size_t>(task.kind)],
      of_stage ? model_.stage(task.subject).name() : model_.parameters[task.subject].name);
}

}  // namespace headrace
