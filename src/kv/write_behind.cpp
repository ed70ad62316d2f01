#include "kv/write_behind.h"

#include <algorithm>
#include <ranges>

namespace headrace {

WriteBehind::~WriteBehind() {
  for (const Batch& batch : batches_) batch.ended.wait();
}

void WriteBehind::add(const BlockKey& key, const BlockTokens& tokens) {
  if (tier_.is_read_only() || tier_.index().find(key) || !owed_.insert(key).second) return;
  if (std::ssize(waiting_) >= above_.slots()) drop_oldest();
  waiting_.emplace_back(key, tokens);
}

void WriteBehind::drop_oldest() {
  owed_.erase(waiting_.front().first);
  waiting_.pop_front();
}

void WriteBehind::start() {
  if (waiting_.empty()) return;
  BlockIndex& index = tier_.index();
  const int64_t wanted = std::min(most_in_flight_ - in_flight_, std::ssize(waiting_));
  tier_.make_room(wanted);
  while (index.slots() == 0 && !waiting_.empty()) drop_oldest();
  std::vector<BlockMove> moves;
  while (!waiting_.empty() && std::ssize(moves) < std::min(wanted, index.available())) {
    const auto& [key, tokens] = waiting_.front();
    const std::optional<Slot> above = above_.find(key);
    if (!above || index.find(key)) {
      drop_oldest();
      continue;
    }
    above_.pin(*above);
    moves.push_back({key, tokens, 0, *above});
    waiting_.pop_front();
  }
  if (moves.empty()) return;
  const std::vector<Slot> slots = index.take(std::ssize(moves));
  for (size_t i = 0; i < slots.size(); ++i) moves[i].slot = slots[i];
  in_flight_ += std::ssize(moves);
  const auto ended = std::make_shared<std::promise<void>>();
  batches_.push_back({std::move(moves), ended->get_future()});
  tier_.store(batches_.back().moves, [ended] { ended->set_value(); });
}

void WriteBehind::finish(bool wait, const std::function<void(const BlockMove&)>& on_stored) {
  for (; !batches_.empty(); batches_.pop_front()) {
    const auto& [moves, ended] = batches_.front();
    if (!wait && ended.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
    ended.wait();
    for (const BlockMove& move : moves | std::views::reverse) {
      if (!move.failed) tier_.index().publish(move.slot, move.key);
      tier_.index().unpin(move.slot);
      above_.unpin(move.above);
    }
    for (const BlockMove& move : moves) {
      owed_.erase(move.key);
      if (!move.failed) on_stored(move);
    }
    in_flight_ -= std::ssize(moves);
  }
}

}  // namespace headrace
