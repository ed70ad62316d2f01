#include "kv/tiers/joint_tier.h"

#include <future>
#include <numeric>

#include "base/sizes.h"

namespace headrace {

JointLayout::JointLayout(const Model& model, const CacheLayout& layout)
    : extents_(layout.groups.size()) {
  std::vector<int64_t> state_bytes;
  int64_t band_bytes = 0;
  for (size_t stage = 0; stage < model.blocks.size(); ++stage) {
    const auto [group, layer, is_borrowed] = layout.places[stage];
    if (const std::optional<RecurrentShape> state = model.blocks[stage]->state_shape()) {
      band_bytes = state->band_values() * 4;
      state_bytes.push_back(state->state_values() * 4);
      joint_.layer_bytes = std::max(joint_.layer_bytes, round_up(band_bytes, kDiskPageBytes));
    } else if (group >= 0 && !is_borrowed) {
      extents_[group].push_back({{0, joint_.layers++, 0, layout.groups[group].layer_bytes}});
      joint_.layer_bytes = std::max(joint_.layer_bytes, layout.groups[group].layer_bytes);
    }
  }
  if (band_bytes == 0) return;
  joint_.layers = std::max<int64_t>(joint_.layers, 1);
  const int64_t page_bytes = round_down(joint_.layer_bytes, band_bytes);
  state_pieces_ =
      ceil_div(std::reduce(state_bytes.begin(), state_bytes.end()), page_bytes * joint_.layers);
  int64_t at = 0;
  for (const int64_t bytes : state_bytes) {
    std::vector<Extent>& own = extents_.back().emplace_back();
    for (const int64_t end = at + bytes; at < end; at += own.back().bytes) {
      const int64_t page = at / page_bytes;
      own.push_back({1 + page % state_pieces_, page / state_pieces_, at % page_bytes,
                     std::min(end, (page + 1) * page_bytes) - at});
    }
  }
}

JointStore::JointStore(JointLayout of, const std::function<std::unique_ptr<Tier>(BlockPool)>& make)
    : layout(std::move(of)),
      buffer{layout.joint(), 1, map_host_memory(layout.joint().layer_bytes), 1},
      tier(make(buffer)) {}

// It asks for the first piece of every key, and for the others only where that is found.
void JointTier::look_up(std::span<const BlockKey> keys) {
  const bool is_state = above_.group.kind == CacheGroup::Kind::kState;
  const auto are_found = [&](std::span<const BlockKey> pieces) {
    return std::ranges::all_of(
        pieces, [&](const BlockKey& key) { return store_->tier->index().find(key).has_value(); });
  };
  keys = keys.first(std::min<size_t>(keys.size(), index().available()));
  std::vector<BlockKey> firsts;
  for (const BlockKey& key : keys) firsts.push_back(joint_key(key, is_state ? 1 : 0));
  store_->tier->look_up(firsts);
  for (size_t block = keys.size(); block-- > 0;) {
    std::vector<BlockKey> pieces = {firsts[block]};
    if (is_state && are_found(pieces)) {
      while (std::ssize(pieces) < store_->layout.state_pieces()) {
        pieces.push_back(shifted(pieces.back(), 1));
      }
      store_->tier->look_up(pieces);
    }
    are_found(pieces) ? index().touch(keys[block]) : index().drop(keys[block]);
  }
}

void JointTier::load(std::span<BlockMove> moves, int64_t layer, Done done) {
  if (moves.empty()) {
    done();
    return;
  }
  store_->reader.post([this, moves, layer, done = std::move(done)] {
    for (BlockMove& move : moves) {
      if (!read(move, layer)) move.fail();
    }
    done();
  });
}

bool JointTier::read(const BlockMove& move, int64_t layer) const {
  Tier& tier = *store_->tier;
  std::byte* to = above_.at(layer, move.above);
  for (const JointLayout::Extent& extent : store_->layout.extents(group_, layer)) {
    BlockMove piece{joint_key(move.key, extent.piece), move.tokens};
    // Only a shared tier's index changes, and its slots mean nothing.
    if (!tier.is_shared()) piece.slot = tier.index().find(piece.key).value_or(0);
    if (!tier.vouch(piece)) return false;
    const auto loaded = std::make_shared<std::promise<void>>();
    const std::future<void> ended = loaded->get_future();
    tier.load({&piece, 1}, extent.layer, [loaded] { loaded->set_value(); });
    ended.wait();
    if (piece.failed) return false;
    to = std::copy_n(store_->buffer.at(0, 0) + extent.offset, extent.bytes, to);
  }
  return true;
}

}  // namespace headrace
