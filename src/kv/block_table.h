#pragma once

#include "kv/block_index.h"
#include "ops/attention/recurrent.h"

namespace headrace {

// A sequence can go on from the end of any block of full attention. A window or a recurrent state
// takes much more room for that, so it is kept only at resume points, and for this long:
enum class ResumePoint : uint8_t {
  kLikely,    // Like any block.
  kPeriodic,  // In the tiers. In the pool it is the first to give way.
  kPassing,   // Until the sequence has a later one.
};

// The slots of one sequence. The cache fills it in.
struct BlockTable {
  // In one group of blocks.
  struct Held {
    std::vector<Slot> slots;  // By block. Those before `first` are -1.
    int64_t first = 0;
  };
  // A copy of the recurrent state at the end of some blocks.
  struct Snapshot {
    int64_t blocks = 0;
    BlockTokens tokens{};  // Of the last of them.
    ResumePoint kind = ResumePoint::kLikely;
    Slot slot = 0;
  };

  BlockKey root;
  // For each of its media, in order: the block that it starts in, and what with_medium takes.
  std::vector<std::pair<int64_t, std::string>> media;
  std::vector<BlockKey> keys;  // Of its full blocks, as far as they have been needed.
  std::vector<Held> groups;    // Empty unless it is admitted.
  int64_t full = 0;            // The leading blocks that hold all their tokens, or are arriving.
  int64_t promised = 0;        // Others wait for its blocks up to here, and do not compute them.
  int64_t kept = INT64_MAX;    // No later sequence needs its blocks from here on.
  int64_t branch = 0;          // The blocks that it shares with an earlier sequence.
  bool is_looked_up = false;   // In the shared tiers. Once is all, as what is there may be damaged.
  std::vector<BlockKey> loading;  // The blocks of which some group's slot is on its way.
  std::vector<int64_t>
      resume_points;  // The likely ones that it has passed or started from, in blocks.

  // The rest is for a model with recurrent layers.
  Slot state = -1;                  // Its own.
  Slot origin = -1;                 // A snapshot that its next step starts from instead.
  std::vector<Snapshot> snapshots;  // That its next step takes, in order.
  std::optional<Snapshot> passing;

  bool is_restoring() const { return !loading.empty(); }
  // For its next step, of so many tokens from `position` on.
  StateRoute route(int64_t position, int64_t tokens) const {
    StateRoute route;
    if (position > 0) route.from = origin >= 0 ? origin : state;
    for (const Snapshot& snapshot : snapshots) {
      route.stops.push_back({snapshot.blocks * kBlockTokens - position, snapshot.slot});
    }
    route.stops.push_back({tokens, state});
    return route;
  }
};

}  // namespace headrace
