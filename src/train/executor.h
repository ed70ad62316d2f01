#pragma once

#include <functional>

#include "memory/pager.h"
#include "ops/workspace.h"
#include "plan/plan.h"
#include "train/options.h"

namespace headrace {

// The buffers of one task, by entry.
class Buffers {
 public:
  Buffers(std::span<const Use> uses, const Lease& lease, c10::Device device);

  c10::Device device() const { return device_; }
  // Empty if the task does not use the entry.
  std::span<std::byte> operator[](std::optional<EntryId> id) const;
  Tensor view(std::optional<EntryId> id, at::IntArrayRef shape, DType dtype) const {
    return view_bytes((*this)[id], shape, dtype, device_);
  }

 private:
  std::vector<std::pair<EntryId, std::span<std::byte>>> buffers_;
  c10::Device device_;
};

// Where a plan is carried out.
struct Resources {
  Device& device;
  Budget& ram;
  Budget& vram;
  std::filesystem::path scratch_folder;
  // Called after every task, while no lease is held, with the fraction of its schedule that is
  // done. It returns true to ask for a stop, and may throw to abort.
  std::function<bool(double)> on_task = nullptr;
  DiskFactory make_disk = make_disk_backend;
};

// Holds the memory and the disk of a plan, and runs schedules on them. After it has thrown, it can
// only be destroyed.
class Executor {
 public:
  using Body = std::function<void(const Task&, const Buffers&)>;

  Executor(const Model& model, const Plan& plan, const Resources& resources);

  // Calls `body` for each task, once its buffers have arrived. The host's tasks and the device's
  // each keep their order, but may run beside one another. It waits for the device once, at the
  // end. Returns how many were done, which is fewer than all only if it is `stoppable` and was
  // asked to stop.
  size_t run(const Schedule& schedule, const Body& body, bool stoppable);

  // Runs `work` as a task of the device would run, and waits for it.
  void run_on_device(std::string name, std::function<void()> work);

  // Gives every activation one part for each of these micro-batches.
  void divide_activations(std::span<const int64_t> micro_batch_tokens);

  Pager& pager() { return pager_; }
  const Device& device() const { return device_; }
  // Where the device's temporaries are, unless torch allocates them.
  Workspace& workspace() { return simulated_workspace_ ? *simulated_workspace_ : host_workspace_; }
  // A clock that runs while the device has nothing to compute. Only its differences mean anything.
  double wait_seconds() const;
  // What transfers have taken since the last call for that file.
  DiskTimes take_times(const File& file) { return disk_.take_times(file); }
  DiskTimes take_scratch_times();

 private:
  void start(const Task& task, std::span<const Use> uses, const Body& body);
  void launch(std::string name, std::function<void()> work);
  std::string describe(const Task& task) const;

  const Model& model_;
  const Layout& layout_;
  std::function<bool(double)> on_task_;
  Device& device_;
  int64_t vram_limit_bytes_;
  Store store_;
  Workspace host_workspace_;
  std::optional<Workspace> simulated_workspace_;
  std::shared_ptr<void> torch_workspace_;
  DiskQueue disk_;
  Pager pager_;
};

}  // namespace headrace
