#include "train/executor.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/error.h"
#include "base/system.h"
#include "base/trace.h"
#include "ops/kernel_choice.h"

namespace headrace {

Buffers::Buffers(std::span<const Use> uses, const Lease& lease, c10::Device device)
    : device_(device) {
  for (size_t i = 0; i < uses.size(); ++i) buffers_.emplace_back(uses[i].entry, lease[i]);
}

std::span<std::byte> Buffers::operator[](std::optional<EntryId> id) const {
  for (const auto& [entry, buffer] : buffers_) {
    if (entry == id) return buffer;
  }
  return {};
}

Executor::Executor(const Model& model, const Plan& plan, const Resources& resources)
    : model_(model),
      layout_(plan.layout),
      on_task_(resources.on_task),
      device_(resources.device),
      vram_limit_bytes_(resources.vram.limit_bytes()),
      store_(plan.layout.entries, plan.slots, device_, resources.ram, resources.vram,
             resources.scratch_folder),
      host_workspace_(resources.ram),
      disk_(resources.make_disk()),
      pager_(store_, device_, disk_) {
  if (!device_.torch_device().is_cpu()) {
    resources.vram.charge(plan.workspace_bytes, "temporaries");
    torch_workspace_ = device_.claim_workspace(plan.workspace_bytes, vram_limit_bytes_);
  } else if (!device_.shares_host_memory()) {
    simulated_workspace_.emplace(resources.vram);
  }
}

size_t Executor::run(const Schedule& schedule, const Body& body, bool stoppable) {
  // Tasks in the device's queue refer to the caller's objects.
  auto on_failure = c10::make_scope_exit([this] { device_.drain_quietly(); });
  pager_.schedule(schedule.uses);
  const size_t count = schedule.tasks.size();
  size_t done = 0;
  while (done < count) {
    start(schedule.tasks[done], schedule.uses[done], body);
    const double fraction = static_cast<double>(++done) / static_cast<double>(count);
    if (on_task_ && on_task_(fraction) && stoppable) {
      pager_.cancel();
      break;
    }
  }
  device_.drain();
  on_failure.release();
  // The backstop for an allocator that cannot be held to the limit beforehand.
  HEADRACE_CHECK(device_.peak_bytes() <= vram_limit_bytes_,
                 "{} of the device's memory was in use, past the budget of {}\n  Give a smaller "
                 "--micro-batch-tokens.",
                 format_size(device_.peak_bytes()), format_size(vram_limit_bytes_));
  return done;
}

void Executor::start(const Task& task, std::span<const Use> uses, const Body& body) {
  const Lease lease = pager_.next();
  if (uses[0].side == Side::kDevice || device_.shares_host_memory()) {
    launch(describe(task), [&body, &task, buffers = Buffers(uses, lease, device_.torch_device())] {
      body(task, buffers);
    });
    return;
  }
  const Workspace::Scope scope(host_workspace_);
  const double start_seconds = now_seconds();
  body(task, Buffers(uses, lease, c10::kCPU));
  trace_span(Track::kHost, describe(task), start_seconds);
}

void Executor::launch(std::string name, std::function<void()> work) {
  device_.launch(std::move(name), [this, kernels = kernels_in_use(), work = std::move(work)] {
    const KernelScope same_kernels(kernels);
    const Workspace::Scope scope(workspace());
    work();
  });
}

void Executor::run_on_device(std::string name, std::function<void()> work) {
  auto on_failure = c10::make_scope_exit([this] { device_.drain_quietly(); });
  launch(std::move(name), std::move(work));
  device_.drain();
  on_failure.release();
}

double Executor::wait_seconds() const {
  return device_.shares_host_memory() ? pager_.counters().wait_seconds
                                      : now_seconds() - device_.busy_seconds();
}

void Executor::divide_activations(std::span<const int64_t> micro_batch_tokens) {
  std::vector<int64_t> part_bytes(micro_batch_tokens.size());
  for (EntryId id = 0; id < std::ssize(layout_.entries); ++id) {
    if (layout_.purposes[id] != Purpose::kActivations) continue;
    std::ranges::transform(micro_batch_tokens, part_bytes.begin(),
                           [&](int64_t tokens) { return tokens * layout_.token_bytes(id); });
    pager_.divide(id, part_bytes);
  }
}

DiskTimes Executor::take_scratch_times() {
  return store_.scratch() != nullptr ? disk_.take_times(*store_.scratch()) : DiskTimes();
}

std::string Executor::describe(const Task& task) const {
  constexpr std::array kVerbs = {"load",   "restore", "update",  "save",    "finish gradient",
                                 "export", "forward", "rebuild", "backward"};
  return fmt::format("{} {}", kVerbs[static_cast<size_t>(task.kind)],
                     task.is_visit() ? model_.stage(layout_.visits[task.subject].stage).name()
                                     : model_.parameters[task.subject].label());
}

}  // namespace headrace
