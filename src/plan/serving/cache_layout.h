#pragma once

#include <string>
#include <vector>

#include "base/sizes.h"
#include "models/core/model.h"

namespace headrace {

// What the indexes of a cache take for each slot of each tier.
inline constexpr int64_t kBlockIndexBytes = 320;

// Layers that keep the same kind of thing. A group has its own pool, size of slot, block tables and
// rule of retention. A slot holds a KV block of all its layers, or their state at a block's end.
struct CacheGroup {
  enum class Kind : uint8_t { kFull, kWindow, kState, kEncoder };

  Kind kind = Kind::kFull;
  int64_t window = 0;
  int64_t layers = 0;
  int64_t layer_bytes = 0;  // Of one slot. Direct I/O can move it.
  // Sets its stored keys and names apart. It is 0 if the model keeps one group of blocks and no
  // more.
  int64_t number = 0;
  bool is_int8 = false;

  int64_t slot_bytes() const { return layers * layer_bytes; }
  // The rule of retention: a sequence that goes on at `position` needs no slot of an earlier block.
  int64_t first_needed(int64_t position) const;
  // The most slots that a sequence needs to take one more token.
  int64_t most_needed() const;
  // In the names of what is stored, so it never changes.
  std::string name() const;
};

// The slots of a pool, for each kind of group.
struct CacheSize {
  int64_t blocks = 0;
  int64_t window_blocks = blocks;
  int64_t states = 2;  // A sequence has its own, and one that it starts from or leaves behind.

  int64_t encodings = 0;
  int64_t draft_states = 0;  // Beside `states`: those after drafted tokens.

  int64_t of(const CacheGroup& group) const {
    return std::array{blocks, window_blocks, states + draft_states,
                      encodings}[static_cast<size_t>(group.kind)];
  }
};

struct CachePlace {
  static constexpr int32_t kEncoderGroup = -2;

  int32_t group = -1;  // If the stage keeps nothing.
  int32_t layer = 0;
  bool is_borrowed = false;  // An earlier stage fills it.
};

struct CacheLayout {
  std::vector<CacheGroup> groups;  // In the order of their kinds.
  std::vector<CachePlace> places;  // By stage.
  // For cross-attention. A slot holds the blocks of all the rows of one medium, and never leaves
  // the pool: computing it again takes the medium, which its request has.
  std::optional<CacheGroup> encoder;
  int64_t encoder_blocks = 0;  // In a layer of such a slot.

  // With `is_int8`, the keys and values of tokens are.
  static CacheLayout of(const Model& model, DType precision, bool is_int8 = false);

  bool has_states() const {
    return !groups.empty() && groups.back().kind == CacheGroup::Kind::kState;
  }
  bool is_int8() const { return std::ranges::any_of(groups, &CacheGroup::is_int8); }
  // All but that of the states.
  std::span<const CacheGroup> paged() const {
    return std::span(groups).first(groups.size() - (has_states() ? 1 : 0));
  }
  // Whether pools of so many layers can stand in for the whole, with the layers taking turns.
  bool can_take_turns(int64_t pool_layers) const;
  int64_t layers() const;

  // With up to `pool_layers` of each group.
  int64_t bytes(const CacheSize& size, int64_t pool_layers = INT64_MAX) const;
  int64_t slots(const CacheSize& size) const;
  // Of all layers' keys and values, which is what the tiers keep.
  int64_t block_bytes() const { return bytes({1, 1, 0}); }
  int64_t state_bytes() const { return bytes({0, 0, 1}); }
  // Of the widest window, or 0.
  int64_t window_blocks() const;
  // Of so many sequences, and of a step's chunk of a prompt.
  int64_t window_slots(int64_t sequences, int64_t step_tokens) const {
    return sequences * window_blocks() + ceil_div(step_tokens, kBlockTokens);
  }
  // States that are so many blocks apart take no more room than those blocks.
  int64_t state_period() const;
};

}  // namespace headrace
