#include "kv/tier.h"

#include "base/checksum.h"

namespace headrace {

// The seed ties the bytes to their key and their layer.
uint64_t BlockPool::checksum_of(const BlockMove& move, int64_t layer) const {
  return checksum(at(layer, move.above), group.layer_bytes, move.key.high + layer);
}

void Tier::for_each_run(std::span<BlockMove> moves, int64_t first, int64_t end, int64_t boundary,
                        Done done,
                        const std::function<void(std::span<BlockMove>, int64_t, Done)>& start) {
  const auto open = std::make_shared<std::atomic<int64_t>>(1);
  const Done one_less = [open, done = std::move(done)] {
    if (--*open == 0) done();
  };
  for (int64_t layer = first; layer < end; ++layer) {
    for (size_t begin = 0, next = 1; begin < moves.size(); ++next) {
      if (next < moves.size() && moves[next].slot == moves[next - 1].slot + 1 &&
          moves[next].above == moves[next - 1].above + 1 && moves[next].slot % boundary != 0) {
        continue;
      }
      ++*open;
      start(moves.subspan(begin, next - begin), layer, one_less);
      begin = next;
    }
  }
  one_less();
}

}  // namespace headrace
