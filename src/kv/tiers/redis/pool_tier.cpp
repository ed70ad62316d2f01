#include "kv/tiers/redis/pool_tier.h"

#include <csignal>
#include <cstring>
#include <future>

#include "base/checksum.h"
#include "base/system.h"
#include "base/trace.h"
#include "kv/tiers/redis/pool_cipher.h"

namespace headrace {
namespace {

constexpr int64_t kKnownBlocks = 32768;
// A block that nobody has used for so long is dropped, even by a server with no limit on its
// memory.
constexpr std::string_view kKeptSeconds = "86400";

// In format 1, it comes before the first layer. Each layer is followed by its checksum.
struct BlockHeader {
  BlockKey key;
  BlockTokens tokens;
};

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

void block_broken_pipes() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

// The server's objection to the commands that a tier needs, if it has one.
std::string objection_of(PoolConnection& server) {
  constexpr std::string_view kName = "headrace:probe";
  const std::vector<std::vector<std::string_view>> commands = {
      {"SET", kName, "1", "EX", "1"}, {"GETRANGE", kName, "0", "0"}, {"EXPIRE", kName, "0"}};
  for (const auto& words : commands) server.send(words);
  std::string objection;
  for (size_t left = commands.size(); left > 0; --left) {
    if (const PoolConnection::Reply reply = server.receive(); reply.is_error) {
      objection = reply.text;
    }
  }
  return objection;
}

}  // namespace

PoolTier::PoolTier(PoolAddress address, BlockPool above)
    : Tier(kKnownBlocks), address_(std::move(address)), above_(std::move(above)) {
  for (Channel* channel : {&asker_, &reader_, &writer_}) channel->thread.post(block_broken_pipes);
  std::async(std::launch::async, [this] {
    block_broken_pipes();
    try {
      asker_.connection = std::make_unique<PoolConnection>(address_);
      set_trouble(objection_of(*asker_.connection), false);
    } catch (const InputError& error) {
      refuse("--kv-pool: {}:{}: {}", address_.host, address_.port, error.what());
    } catch (const Error& error) {
      set_trouble(error.what(), true);
    }
  }).get();
  prober_ = std::jthread(std::bind_front(&PoolTier::probe_while_troubled, this));
}

int64_t PoolTier::ram_bytes(const CacheGroup& group) {
  constexpr int64_t kLibraryBytes = 8 * kMiB;
  return kKnownBlocks * kBlockIndexBytes / 2 + 3 * group.slot_bytes() + kLibraryBytes;
}

// The connections.

void PoolTier::post(Channel& channel, Talk talk, std::function<void(bool)> then) {
  channel.thread.post([this, &channel, talk = std::move(talk), then = std::move(then)] {
    then(!is_down_ && try_talk(channel, talk));
  });
}

bool PoolTier::try_talk(Channel& channel, const Talk& talk) {
  const double start_seconds = now_seconds();
  for (;;) {
    const bool is_old = channel.connection != nullptr;
    try {
      if (!is_old) channel.connection = std::make_unique<PoolConnection>(address_);
      talk(*channel.connection);
      return true;
    } catch (const std::exception& error) {
      channel.connection.reset();
      // The server may only have closed an idle connection, or have been restarted.
      if (is_old && now_seconds() < start_seconds + PoolConnection::kTimeoutSeconds / 2.0) continue;
      set_trouble(error.what(), true);
      return false;
    }
  }
}

void PoolTier::probe_while_troubled(const std::stop_token& stop) {
  block_broken_pipes();
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [this] { return !trouble_.empty(); })) {
    changed_.wait_for(lock, stop, std::chrono::milliseconds(500), [] { return false; });
    if (stop.stop_requested()) return;
    lock.unlock();
    try {
      PoolConnection probe(address_);
      set_trouble(objection_of(probe), false);
    } catch (const std::exception& error) {
      set_trouble(error.what(), true);
    }
    lock.lock();
  }
}

void PoolTier::set_trouble(const std::string& cause, bool is_down) {
  const std::scoped_lock lock(mutex_);
  is_down_ = is_down;
  trouble_ = cause.empty()
                 ? ""
                 : fmt::format("the KV pool at {}:{} {}: {}", address_.host, address_.port,
                               is_down ? "is not used until it answers" : "refuses a command",
                               first_line(cause));
  changed_.notify_all();
}

std::string PoolTier::trouble() const {
  const std::scoped_lock lock(mutex_);
  return trouble_;
}

// The blocks.

std::string PoolTier::name_of(const BlockKey& key) const {
  return fmt::format("headrace:kv2:{}:{}", above_.group.name(), PoolCipher(key).name());
}

std::string PoolTier::plain_name_of(const BlockKey& key) const {
  return fmt::format("headrace:kv1:{}:{}{}", above_.group.name(), to_hex(key.high),
                     to_hex(key.low));
}

std::span<std::byte> PoolTier::layer_of(const BlockMove& move, int64_t layer) const {
  return {above_.at(layer, move.above), static_cast<size_t>(above_.group.layer_bytes)};
}

void PoolTier::look_up(std::span<const BlockKey> keys) {
  keys = keys.first(std::min<size_t>(keys.size(), index().available()));
  // The talk may outlast this call, as finding a host has no timeout.
  const auto found = std::make_shared<std::vector<bool>>(keys.size());
  const auto ended = std::make_shared<std::promise<bool>>();
  std::future<bool> answer = ended->get_future();
  const auto ask = [this, found,
                    asked = std::vector(keys.begin(), keys.end())](PoolConnection& server) {
    for (const BlockKey& key : asked) {
      server.send({"EXPIRE", name_of(key), kKeptSeconds});
      server.send({"GETRANGE", plain_name_of(key), "0", "0"});
    }
    for (auto&& is_there : *found) {
      const bool is_sealed = server.receive().integer == 1;
      is_there = server.receive().text.size() == 1 || is_sealed;
    }
  };
  bool has_answer = !is_down_ && !keys.empty();
  if (has_answer) {
    post(asker_, ask, [ended](bool whole) { ended->set_value(whole); });
    const auto patience = std::chrono::seconds(2 * PoolConnection::kTimeoutSeconds);
    const bool is_late = answer.wait_for(patience) != std::future_status::ready;
    if (is_late) set_trouble("it answers too slowly", true);
    has_answer = !is_late && answer.get();
  }
  for (size_t block = keys.size(); block-- > 0;) {
    if (has_answer && (*found)[block]) {
      index().touch(keys[block]);
    } else {
      index().drop(keys[block]);
    }
  }
}

std::vector<BlockMove*> PoolTier::read_layer(PoolConnection& server, std::span<BlockMove> moves,
                                             int64_t layer) const {
  const int64_t bytes = above_.group.layer_bytes + PoolCipher::kAddedBytes;
  const std::string first = std::to_string(layer * bytes);
  const std::string last = std::to_string((layer + 1) * bytes - 1);
  for (const BlockMove& move : moves) server.send({"GETRANGE", name_of(move.key), first, last});
  std::vector<BlockMove*> absent;
  for (BlockMove& move : moves) {
    const std::string_view sealed = server.receive().text;
    if (sealed.empty()) {
      absent.push_back(&move);
    } else if (!PoolCipher(move.key).open(layer, sealed, layer_of(move, layer))) {
      move.fail();
    }
  }
  return absent;
}

void PoolTier::read_plain_layer(PoolConnection& server, std::span<BlockMove* const> moves,
                                int64_t layer) const {
  const int64_t bytes = above_.group.layer_bytes + 8;
  const int64_t end = int64_t{sizeof(BlockHeader)} + (layer + 1) * bytes;
  const int64_t begin = layer == 0 ? 0 : end - bytes;
  const auto take = [&](const BlockMove& move, std::string_view text) {
    if (std::ssize(text) != end - begin) return false;
    if (layer == 0 && !text.starts_with(bytes_of(BlockHeader{move.key, move.tokens}))) return false;
    text.remove_prefix(text.size() - bytes);
    std::memcpy(above_.at(layer, move.above), text.data(), above_.group.layer_bytes);
    return text.ends_with(bytes_of(above_.checksum_of(move, layer)));
  };
  for (const BlockMove* move : moves) {
    server.send(
        {"GETRANGE", plain_name_of(move->key), std::to_string(begin), std::to_string(end - 1)});
  }
  for (BlockMove* move : moves) {
    if (!take(*move, server.receive().text)) move->fail();
  }
}

void PoolTier::load(std::span<BlockMove> moves, int64_t layer, Done done) {
  if (moves.empty()) {
    done();
    return;
  }
  const auto read = [this, moves, layer](PoolConnection& server) {
    const double start_seconds = now_seconds();
    read_plain_layer(server, read_layer(server, moves, layer), layer);
    trace_span(Track::kDiskRead, "KV pool", start_seconds,
               std::ssize(moves) * above_.group.layer_bytes);
  };
  post(reader_, read, [moves, done = std::move(done)](bool whole) {
    if (!whole) std::ranges::for_each(moves, &BlockMove::fail);
    done();
  });
}

std::string PoolTier::value_of(const BlockMove& move) const {
  const PoolCipher cipher(move.key);
  std::string value;
  value.reserve(above_.group.layers * (above_.group.layer_bytes + PoolCipher::kAddedBytes));
  for (int64_t layer = 0; layer < above_.group.layers; ++layer) {
    cipher.seal(layer, layer_of(move, layer), value);
  }
  return value;
}

void PoolTier::store(std::span<BlockMove> moves, Done done) {
  const auto write = [this, moves](PoolConnection& server) {
    for (const BlockMove& move : moves) {
      server.send({"SET", name_of(move.key), value_of(move), "EX", kKeptSeconds});
    }
    std::string refusal;
    for (BlockMove& move : moves) {
      const PoolConnection::Reply reply = server.receive();
      if (!reply.is_error) continue;
      refusal = reply.text;
      move.fail();
    }
    if (!refusal.empty()) set_trouble(refusal, false);
  };
  post(writer_, write, [moves, done = std::move(done)](bool whole) {
    if (!whole) std::ranges::for_each(moves, &BlockMove::fail);
    done();
  });
}

SharedTier pool_at(const PoolAddress& address) {
  return {
      [address](BlockPool above) { return std::make_unique<PoolTier>(address, std::move(above)); },
      PoolTier::ram_bytes};
}

}  // namespace headrace
