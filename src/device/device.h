#pragma once

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/completion.h"
#include "base/region.h"

namespace headrace {

// A point in one of a device's streams.
class Event {
 public:
  virtual ~Event() = default;
  // Blocks until the work that was queued before the point has ended. Throws if the device failed.
  virtual void wait() const = 0;
  // For two points of one device, both of which have passed.
  virtual double seconds_since(const Event& earlier) const = 0;
};

// Null stands for a point that has already passed.
using EventPtr = std::shared_ptr<const Event>;

struct Copy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  int64_t bytes = 0;
  EventPtr after;  // The copy touches neither buffer before this point.
  Completion done;
};

// Where stages compute: memory, a compute stream, and a copy stream in each direction. Of its
// methods only drain() waits for the device. After a failure, all that queues or drains throws.
//
// Copies may be started from any thread, and the rest is for one. It must outlive its memory.
class Device {
 public:
  virtual ~Device() = default;

  // As --device spells it, and as its maker does.
  virtual std::string name() const = 0;
  virtual std::string model() const = 0;
  // Empty unless it is an NVIDIA card.
  virtual std::string pci_bus_id() const { return ""; }
  // Of the tensors that lie in its memory.
  virtual c10::Device torch_device() const { return c10::kCPU; }

  // What the process can have of the device's own memory. With none, host buffers are computed on
  // in place, and nothing is allocated or copied here.
  virtual int64_t memory_bytes() const = 0;
  bool shares_host_memory() const { return memory_bytes() == 0; }
  // Of that, what the driver and the libraries take.
  virtual int64_t reserved_bytes() const { return 0; }

  virtual Region allocate(int64_t bytes) = 0;
  // Host memory that the copy streams can use at full speed. From over kLockedPieceBytes of it,
  // only upload() and download() may copy.
  virtual Region allocate_host(int64_t bytes) { return claim_host_memory(bytes); }
  // For a device on which torch allocates the temporaries: sets `bytes` aside for them, and holds
  // the process to `limit_bytes` in all, for as long as the result lives.
  virtual std::shared_ptr<void> claim_workspace(int64_t /*bytes*/, int64_t /*limit_bytes*/) {
    return nullptr;
  }
  // The most that the process has held of such a device since then.
  virtual int64_t peak_bytes() const { return 0; }

  // These return the end of the copy. They never throw: a failure goes to `done`.
  virtual EventPtr upload(Copy copy) = 0;
  virtual EventPtr download(Copy copy) = 0;

  // Queues `work` on the compute stream. It may be called at once or later, on any thread, and must
  // not wait for the device. What it refers to must live until drain().
  virtual void launch(std::string name, std::function<void()> work) = 0;
  // Holds later compute back until this point.
  virtual void wait_for(const EventPtr& event) = 0;
  // The present end of the compute stream.
  virtual EventPtr record() = 0;
  // Waits for all compute. Even if it throws, no work is called afterwards.
  virtual void drain() = 0;
  // For cleaning up after a failure that has been reported.
  void drain_quietly() noexcept;
  // What all launches up to the last drain() took, with the gaps between their kernels.
  virtual double busy_seconds() const = 0;

  // For the user: a card that could not be used, or a kernel that failed its check.
  std::vector<std::string> warnings;
};

std::unique_ptr<Device> make_cpu_device();

}  // namespace headrace
