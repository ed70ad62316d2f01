#pragma once

#include "device/device.h"
#include "kv/tier.h"

namespace headrace {

// Page-locked RAM behind a device's pool. Its copies follow no event: a slot of that pool is only
// given to a move between steps, when the device has nothing queued.
class RamTier final : public Tier {
 public:
  RamTier(Device& device, BlockPool above, BlockPool own)
      : Tier(own.slots), device_(device), above_(std::move(above)), own_(std::move(own)) {}

  const char* name() const override { return "ram"; }
  bool is_pool() const override { return true; }
  void load(std::span<BlockMove> moves, int64_t layer, Done done) override {
    copy(moves, layer, layer + 1, true, std::move(done));
  }
  void store(std::span<BlockMove> moves, Done done) override {
    copy(moves, 0, own_.group.layers, false, std::move(done));
  }

 private:
  void copy(std::span<BlockMove> moves, int64_t first_layer, int64_t end_layer, bool up, Done done);

  Device& device_;
  BlockPool above_;
  BlockPool own_;
};

}  // namespace headrace
