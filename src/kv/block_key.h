#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/panels.h"

namespace headrace {

using TokenId = int32_t;
using BlockTokens = std::array<TokenId, kBlockTokens>;

// Names a full block of the KV cache by all that decides its contents, in every tier. Caches on
// disk hold these, so the functions below never change.
struct BlockKey {
  uint64_t high = 0;
  uint64_t low = 0;

  bool operator==(const BlockKey&) const = default;

  struct Hash {
    size_t operator()(const BlockKey& key) const { return key.low; }
  };
};

// What comes before a sequence's first block. `identity` stands for the model's content and type.
BlockKey root_key(std::string_view identity, std::string_view salt);

BlockKey next_key(const BlockKey& previous, std::span<const TokenId> tokens);

// What comes before a block in which a medium starts. `medium` stands for its features and place.
BlockKey with_medium(const BlockKey& previous, std::string_view medium);
// Sets apart the keys of what belongs to one block. Shifts add up, and 0 changes nothing.
BlockKey shifted(const BlockKey& key, int64_t shift);

}  // namespace headrace
