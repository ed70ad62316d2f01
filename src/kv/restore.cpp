#include "kv/restore.h"

#include "base/system.h"

namespace headrace {

Restore::Restore(std::span<const std::unique_ptr<Tier>> tiers,
                 std::vector<std::vector<BlockMove>> moves, int64_t layers)
    : tiers_(tiers),
      moves_(std::move(moves)),
      start_seconds_(now_seconds()),
      layers_arrived_(layers) {}

void Restore::start_layer() { climb(started_++, tiers_.size()); }

void Restore::climb(int64_t layer, size_t tiers) {
  if (tiers > 0) {
    tiers_[tiers - 1]->load(moves_[tiers - 1], layer, [=, this] { climb(layer, tiers - 1); });
    return;
  }
  const std::scoped_lock lock(mutex_);
  layers_arrived_[layer] = true;
  end_seconds_ = now_seconds();
  arrived_.notify_all();
}

void Restore::await(int64_t layer) {
  std::unique_lock lock(mutex_);
  if (layers_arrived_[layer]) return;
  const double start_seconds = now_seconds();
  arrived_.wait(lock, [&]() -> bool { return layers_arrived_[layer]; });
  trace_span(Track::kWait, "KV blocks", start_seconds);
}

Interval Restore::await_all() {
  for (int64_t layer = 0; layer < started_; ++layer) await(layer);
  return {start_seconds_, end_seconds_};
}

}  // namespace headrace
