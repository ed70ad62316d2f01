#pragma once

#include <condition_variable>

#include "base/worker.h"
#include "kv/tier.h"
#include "kv/tiers/redis/pool_connection.h"

namespace headrace {

// Blocks on a Valkey or Redis server that several engines share. docs/kv-cache.md has the format.
// The index holds what this engine last saw there, and its slots are only names.
//
// Whatever goes wrong with the server is a miss. It is then left alone, so that nothing waits for
// it twice, until it answers a probe in the background. No transfer may be in flight at
// destruction.
class PoolTier final : public Tier {
 public:
  // Throws InputError if the server answers, and refuses the password or is not trusted.
  PoolTier(PoolAddress address, BlockPool above);

  // What it takes of the RAM.
  static int64_t ram_bytes(const CacheGroup& group);

  const char* name() const override { return "pool"; }
  bool is_shared() const override { return true; }
  void look_up(std::span<const BlockKey> keys) override;
  void load(std::span<BlockMove> moves, int64_t layer, Done done) override;
  void store(std::span<BlockMove> moves, Done done) override;
  std::string trouble() const override;

 private:
  // So that neither a question nor a read stands behind a write.
  struct Channel {
    std::unique_ptr<PoolConnection> connection;
    Workers thread{1};
  };

  using Talk = std::function<void(PoolConnection&)>;

  // Calls `then` with whether the talk has been had to its end. It may be started twice.
  void post(Channel& channel, Talk talk, std::function<void(bool)> then);
  bool try_talk(Channel& channel, const Talk& talk);
  void probe_while_troubled(const std::stop_token& stop);
  void set_trouble(const std::string& cause, bool is_down);
  std::string name_of(const BlockKey& key) const;
  std::span<std::byte> layer_of(const BlockMove& move, int64_t layer) const;
  std::string value_of(const BlockMove& move) const;
  // Returns those that the server does not have in this format.
  std::vector<BlockMove*> read_layer(PoolConnection& server, std::span<BlockMove> moves,
                                     int64_t layer) const;
  // Format 1 is not encrypted. It is read, but neither written nor kept alive.
  std::string plain_name_of(const BlockKey& key) const;
  void read_plain_layer(PoolConnection& server, std::span<BlockMove* const> moves,
                        int64_t layer) const;

  PoolAddress address_;
  BlockPool above_;
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::string trouble_;
  std::atomic<bool> is_down_ = false;
  Channel asker_;
  Channel reader_;
  Channel writer_;
  std::jthread prober_;
};

}  // namespace headrace
