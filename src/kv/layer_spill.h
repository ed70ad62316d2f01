#pragma once

#include <future>

#include "device/device.h"
#include "kv/tier.h"

namespace headrace {

// Keeps a group of the KV cache in RAM, behind a pool on the device that holds only a few layers at
// a time. Ahead of each layer's attention, the blocks that it reads are uploaded. Behind it, those
// that it wrote go back. Events order the three streams, so the host waits only at the end of a
// step.
//
// For one thread. The destructor waits for the copies.
class LayerSpill {
 public:
  // The two pools have the same slots.
  LayerSpill(Device& device, BlockPool ring, BlockPool home)
      : device_(device), ring_(std::move(ring)), home_(std::move(home)) {}
  ~LayerSpill();
  LayerSpill(const LayerSpill&) = delete;
  LayerSpill& operator=(const LayerSpill&) = delete;

  // While the device is idle.
  void begin(std::span<const TokenRun> runs);
  // Once all compute before this layer's attention is queued.
  void await(int64_t layer);
  // Once all compute is queued. Throws if a copy failed.
  void finish();

  int64_t moved_bytes() const { return moved_bytes_; }

 private:
  struct Range {
    Slot first = 0;
    Slot end = 0;
  };

  std::vector<Range> ranges_of(const std::vector<bool>& slots) const;
  // Returns the end of the last copy, or `after` if there is none.
  EventPtr copy(int64_t layer, bool up, EventPtr after);

  Device& device_;
  BlockPool ring_;
  BlockPool home_;
  std::vector<Range> read_;
  std::vector<Range> written_;
  std::vector<EventPtr> ready_;  // By layer.
  std::vector<std::future<void>> copies_;
  int64_t moved_bytes_ = 0;
};

}  // namespace headrace
