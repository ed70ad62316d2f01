#pragma once

#include <functional>

#include "memory/pager.h"
#include "ops/workspace.h"
#include "plan/plan.h"
#include "plan/schedule.h"

namespace headrace {

// The leased buffers of one task, by entry.
class Buffers {
 public:
  Buffers(std::span<const Use> uses, const Lease& lease) : uses_(uses), lease_(lease) {}

  // Empty if the task does not use the entry.
  std::span<std::byte> operator[](EntryId id) const;

 private:
  std::span<const Use> uses_;
  const Lease& lease_;
};

// Where a plan is carried out.
struct Resources {
  Device& device;
  Budget& ram;
  Budget& vram;
  std::filesystem::path scratch_folder;
  // Called after every task with the fraction of its schedule that is done. It may throw to stop.
  std::function<void(double)> on_task = nullptr;
};

// Holds the memory and the disk of a plan, and runs schedules on them. After it has thrown, it can
// only be destroyed.
class Executor {
 public:
  using Body = std::function<void(const Task&, const Buffers&)>;

  Executor(const Model& model, const Plan& plan, const Resources& resources);

  // Calls `body` for each task in turn, once its buffers have arrived.
  void run(const Schedule& schedule, const Body& body);

  // Gives every activation one part for each of these micro-batches.
  void divide_activations(std::span<const int64_t> micro_batch_tokens);

  Pager& pager() { return pager_; }
  Workspace& workspace() { return workspace_; }

 private:
  std::string describe(const Task& task) const;

  const Model& model_;
  const Plan& plan_;
  std::function<void(double)> on_task_;
  Store store_;
  Workspace workspace_;
  DiskQueue disk_;
  Pager pager_;
};

}  // namespace headrace
