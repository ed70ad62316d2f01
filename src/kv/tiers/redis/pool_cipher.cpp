#include "kv/tiers/redis/pool_cipher.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>
#include <openssl/rand.h>

#include <algorithm>
#include <memory>

#include "base/error.h"

namespace headrace {
namespace {

using CipherContext = std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)>;

void check_crypto(int result) { HEADRACE_CHECK(result == 1, "OpenSSL cannot use AES-GCM"); }

// All but the tag, which also covers the layer's number.
CipherContext run_cipher(bool encrypts, const unsigned char* secret, const unsigned char* nonce,
                         int64_t layer, const void* from, void* to, size_t bytes) {
  CipherContext context(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free);
  if (!context) throw std::bad_alloc();
  int done = 0;
  check_crypto(EVP_CipherInit_ex(context.get(), EVP_aes_128_gcm(), nullptr, secret, nonce,
                                 encrypts ? 1 : 0));
  check_crypto(EVP_CipherUpdate(context.get(), nullptr, &done,
                                reinterpret_cast<const unsigned char*>(&layer), sizeof layer));
  check_crypto(EVP_CipherUpdate(context.get(), static_cast<unsigned char*>(to), &done,
                                static_cast<const unsigned char*>(from), static_cast<int>(bytes)));
  return context;
}

}  // namespace

PoolCipher::PoolCipher(const BlockKey& key) {
  std::string text = "headrace:kv2";
  text.append(reinterpret_cast<const char*>(&key), sizeof key);
  check_crypto(
      EVP_Digest(text.data(), text.size(), digest_.data(), nullptr, EVP_sha256(), nullptr));
}

std::string PoolCipher::name() const {
  return fmt::format("{:02x}", fmt::join(std::span(digest_).subspan(kSecretBytes), ""));
}

void PoolCipher::seal(int64_t layer, std::span<const std::byte> plain, std::string& value) const {
  const size_t start = value.size();
  value.resize(start + plain.size() + kAddedBytes);
  auto* nonce = reinterpret_cast<unsigned char*>(&value[start]);
  unsigned char* tag = nonce + kNonceBytes + plain.size();
  // Random, as engines with other kernels store other bytes under the same secret.
  check_crypto(RAND_bytes(nonce, kNonceBytes));
  const CipherContext context = run_cipher(true, digest_.data(), nonce, layer, plain.data(),
                                           nonce + kNonceBytes, plain.size());
  int done = 0;
  check_crypto(EVP_CipherFinal_ex(context.get(), tag, &done));
  check_crypto(EVP_CIPHER_CTX_ctrl(context.get(), EVP_CTRL_AEAD_GET_TAG, kTagBytes, tag));
}

bool PoolCipher::open(int64_t layer, std::string_view sealed, std::span<std::byte> plain) const {
  if (sealed.size() != plain.size() + kAddedBytes) return false;
  const auto* nonce = reinterpret_cast<const unsigned char*>(sealed.data());
  const CipherContext context = run_cipher(false, digest_.data(), nonce, layer, nonce + kNonceBytes,
                                           plain.data(), plain.size());
  std::array<unsigned char, kTagBytes> tag{};
  std::copy_n(nonce + kNonceBytes + plain.size(), kTagBytes, tag.begin());
  check_crypto(EVP_CIPHER_CTX_ctrl(context.get(), EVP_CTRL_AEAD_SET_TAG, kTagBytes, tag.data()));
  int done = 0;
  return EVP_CipherFinal_ex(context.get(), tag.data(), &done) == 1;
}

}  // namespace headrace
