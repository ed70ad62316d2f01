#include "kv/block_key.h"

#include <c10/util/hash.h>
#include <fmt/format.h>

namespace headrace {
namespace {

// Clients choose the tokens, so it takes a cryptographic hash to keep one from aiming at another's
// key.
BlockKey digest_of(const std::string& bytes) {
  const std::string hex = c10::sha1(bytes).str();
  return {std::stoull(hex.substr(0, 16), nullptr, 16),
          std::stoull(hex.substr(16, 16), nullptr, 16)};
}

}  // namespace

BlockKey root_key(std::string_view identity, std::string_view salt) {
  return digest_of(fmt::format("root {} {}{}", identity.size(), identity, salt));
}

BlockKey next_key(const BlockKey& previous, std::span<const TokenId> tokens) {
  std::string bytes = "next";
  bytes.append(reinterpret_cast<const char*>(&previous), sizeof previous);
  bytes.append(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes());
  return digest_of(bytes);
}

BlockKey with_medium(const BlockKey& previous, std::string_view medium) {
  return digest_of(fmt::format("medium {} {} {}", previous.high, previous.low, medium));
}

BlockKey shifted(const BlockKey& key, int64_t shift) {
  const uint64_t step = static_cast<uint64_t>(shift) * 0x9e3779b97f4a7c15;
  return {key.high + step, key.low + step};
}

}  // namespace headrace
