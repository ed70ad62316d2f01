#pragma once

#include <condition_variable>
#include <mutex>

#include "base/trace.h"
#include "kv/tier.h"

namespace headrace {

// A sequence's slots of one group on their way up. All layers are asked for at once, in order, and
// each climbs tier by tier alone, so the first can be computed on while the others arrive.
//
// For one thread. The destructor waits for the transfers.
class Restore {
 public:
  // `moves` is by tier, from the nearest.
  Restore(std::span<const std::unique_ptr<Tier>> tiers, std::vector<std::vector<BlockMove>> moves,
          int64_t layers);
  ~Restore() { await_all(); }
  Restore(const Restore&) = delete;
  Restore& operator=(const Restore&) = delete;

  // Asks for the next layer.
  void start_layer();
  void await(int64_t layer);
  // Returns when they began and ended.
  Interval await_all();
  // Their marks are final after await_all().
  const std::vector<std::vector<BlockMove>>& moves() const { return moves_; }

 private:
  // Starts the deepest of these many tiers.
  void climb(int64_t layer, size_t tiers);

  std::span<const std::unique_ptr<Tier>> tiers_;
  std::vector<std::vector<BlockMove>> moves_;
  double start_seconds_;
  int64_t started_ = 0;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<bool> layers_arrived_;
  double end_seconds_ = 0;
};

}  // namespace headrace
