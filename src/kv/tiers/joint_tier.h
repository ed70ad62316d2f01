#pragma once

#include "base/error.h"
#include "base/worker.h"
#include "kv/tier.h"

// Earlier releases stored the layers of all groups in one block, and cut recurrent states into
// pieces of a block's size. docs/kv-cache.md has that layout. It is read here, and never written.

namespace headrace {

class JointLayout {
 public:
  // Where the next bytes of a group's layer are.
  struct Extent {
    int64_t piece = 0;  // The shift of its key: 0 for the block itself.
    int64_t layer = 0;
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  JointLayout(const Model& model, const CacheLayout& layout);

  // What a tier that holds such blocks is made for.
  const CacheGroup& joint() const { return joint_; }
  const std::vector<Extent>& extents(size_t group, int64_t layer) const {
    return extents_[group][layer];
  }
  int64_t state_pieces() const { return state_pieces_; }

 private:
  CacheGroup joint_;
  int64_t state_pieces_ = 0;
  std::vector<std::vector<std::vector<Extent>>> extents_;
};

// A tier of joint blocks, which the groups share. Their layers pass through `buffer`, one at a
// time.
struct JointStore {
  JointStore(JointLayout of, const std::function<std::unique_ptr<Tier>(BlockPool)>& make);

  JointLayout layout;
  BlockPool buffer;
  std::unique_ptr<Tier> tier;
  Workers reader{1};
};

// One group's view of that. What it loads is then stored anew, in the group's own tiers.
class JointTier final : public Tier {
 public:
  static constexpr int64_t kKnownBlocks = 8192;

  JointTier(std::shared_ptr<JointStore> store, size_t group, BlockPool above)
      : Tier(kKnownBlocks), store_(std::move(store)), group_(group), above_(std::move(above)) {}

  const char* name() const override { return store_->tier->name(); }
  bool is_shared() const override { return true; }
  bool is_read_only() const override { return true; }
  void look_up(std::span<const BlockKey> keys) override;
  void load(std::span<BlockMove> moves, int64_t layer, Done done) override;
  void store(std::span<BlockMove> /*moves*/, Done /*done*/) override {
    fail("JointTier: it is read-only");
  }

 private:
  BlockKey joint_key(const BlockKey& key, int64_t piece) const {
    return shifted(key, above_.group.number + piece);
  }
  bool read(const BlockMove& move, int64_t layer) const;

  std::shared_ptr<JointStore> store_;
  size_t group_;
  BlockPool above_;
};

}  // namespace headrace
