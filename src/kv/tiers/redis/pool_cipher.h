#pragma once

#include <array>
#include <string>

#include "kv/block_key.h"

namespace headrace {

// Encrypts a block for the pool. Its name there and its secret both follow from its key, which only
// those can compute who have the model, the salt and all tokens up to the block's end. So engines
// share blocks without sharing a secret, and the server and its files hold no prompt.
class PoolCipher {
 public:
  // A nonce before a layer's bytes, and a tag after them.
  static constexpr int64_t kNonceBytes = 12;
  static constexpr int64_t kTagBytes = 16;
  static constexpr int64_t kAddedBytes = kNonceBytes + kTagBytes;

  explicit PoolCipher(const BlockKey& key);

  // In hex.
  std::string name() const;
  // Appends to `value`.
  void seal(int64_t layer, std::span<const std::byte> plain, std::string& value) const;
  // Whether `sealed` is this layer of this block. If not, `plain` may hold anything.
  bool open(int64_t layer, std::string_view sealed, std::span<std::byte> plain) const;

 private:
  static constexpr size_t kSecretBytes = 16;

  std::array<unsigned char, 2 * kSecretBytes> digest_{};  // The secret, and then the name.
};

}  // namespace headrace
