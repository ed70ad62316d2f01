#pragma once

#include <functional>

#include "comm/group.h"
#include "io/disk_backend.h"
#include "memory/pager.h"
#include "ops/tensor.h"
#include "ops/workspace.h"

namespace headrace {

// The buffers of one action, by entry.
class Buffers {
 public:
  explicit Buffers(c10::Device device) : device_(device) {}
  Buffers(std::span<const Use> uses, const Lease& lease, c10::Device device);

  c10::Device device() const { return device_; }
  // Empty if the action does not use the entry.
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
  // Called after every action, while no lease is held, with the fraction of its schedule that is
  // done. It returns true to ask for a stop, and may throw to abort.
  std::function<bool(double)> on_action = nullptr;
  DiskFactory make_disk = make_disk_backend;
  Team team;

  // Memory outside the Store, charged for good.
  Region allocate(Side side, int64_t bytes, std::string_view purpose) const;
};

// Where memory outside the Store comes from: Resources::allocate, or Runtime::borrow.
using Allocator = std::function<Region(Side side, int64_t bytes, std::string_view purpose)>;

// Holds the memory and the disk of a plan, and runs actions on them, for training and inference
// alike. After it has thrown, it can only be destroyed.
class Runtime {
 public:
  Runtime(const std::vector<Entry>& entries, const Slots& slots, int64_t workspace_bytes,
          const Resources& resources);

  // Waits for the pager's next group, which is `uses`, and has `body` called on the side that they
  // name. The host's actions and the device's each keep their order, but may run beside one
  // another.
  // Without any uses, it is the device's.
  void start(std::string name, std::span<const Use> uses, std::function<void(const Buffers&)> body);
  // The same for an action that uses no entry.
  void start(std::string name, Side side, std::function<void(const Buffers&)> body);
  // Queues an action of the device that uses no entry.
  void launch(std::string name, std::function<void()> work);
  // Calls `queue`, which starts actions, and then waits for the device. It also waits if that
  // throws, so actions may refer to the caller's objects.
  void finish_after(const std::function<void()>& queue);
  // Both of the last two, for a chore that keeps the host busy and not the device.
  void run_on_device(std::string name, std::function<void()> work);

  // Schedules the groups, and has `start_one` start the action of each in turn. It waits for the
  // device once, at the end. Returns how many were done, which is fewer than all only if it
  // `may_stop` and was asked to.
  size_t run(std::span<const std::vector<Use>> groups, bool may_stop,
             const std::function<void(size_t)>& start_one);

  // Memory from the room for temporaries, which has it back when the region goes.
  Region borrow(Side side, int64_t bytes);

  const Resources& resources() const { return resources_; }
  Pager& pager() { return pager_; }
  DiskQueue& disk() { return disk_; }
  const Device& device() const { return device_; }
  // Where the device's temporaries are, unless torch allocates them.
  Workspace& workspace() { return simulated_workspace_ ? *simulated_workspace_ : host_workspace_; }
  // A clock that runs while the device has nothing to compute. Only its differences mean anything.
  double wait_seconds() const;
  // What transfers have taken since the last call for that file.
  DiskTimes take_times(const File& file) { return disk_.take_times(file); }
  DiskTimes take_scratch_times();
  int64_t scratch_bytes() const {
    return store_.scratch() != nullptr ? store_.scratch()->size_bytes() : 0;
  }

 private:
  c10::Device device_of(Side side) const {
    return side == Side::kDevice ? device_.torch_device() : c10::kCPU;
  }
  void run_on(Side side, std::string name, Buffers buffers,
              std::function<void(const Buffers&)> body);

  Resources resources_;
  Device& device_ = resources_.device;
  int64_t vram_limit_bytes_ = resources_.vram.limit_bytes();
  double chore_seconds_ = 0;
  Store store_;
  Workspace host_workspace_;
  std::optional<Workspace> simulated_workspace_;
  std::shared_ptr<void> torch_workspace_;
  DiskQueue disk_;
  Pager pager_;
};

}  // namespace headrace
