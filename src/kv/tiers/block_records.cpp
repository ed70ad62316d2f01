#include "kv/tiers/block_records.h"

#include <algorithm>
#include <cstring>

#include "base/checksum.h"

namespace headrace {
namespace {

// A record is 64-bit words. Its own checksum covers those from the key on.
enum RecordWord : uint8_t {
  kLastUseWord = 0,
  kCheckWord = 1,
  kKeyWord = 2,
  kTokensWord = kKeyWord + 2,
  kLayersWord = kTokensWord + sizeof(BlockTokens) / 8,
};

uint64_t check_of(const std::vector<uint64_t>& words, Slot slot) {
  return checksum(&words[kKeyWord], (std::ssize(words) - kKeyWord) * 8, slot);
}

BlockKey key_in(const std::vector<uint64_t>& words) {
  return {words[kKeyWord], words[kKeyWord + 1]};
}

}  // namespace

BlockRecords::BlockRecords(const std::filesystem::path& path, int64_t layers)
    : file_(File::reopen_private(path, File::Caching::kBuffered)), bytes_(record_bytes(layers)) {}

int64_t BlockRecords::record_bytes(int64_t layers) { return (kLayersWord + layers) * 8; }

BlockRecords::Words BlockRecords::read_words(Slot slot) const {
  Words words(bytes_ / 8);
  try {
    file_.read(slot * bytes_, words.data(), bytes_);
  } catch (const Error&) {
    return {};
  }
  return words[kCheckWord] == check_of(words, slot) ? words : Words();
}

std::vector<BlockRecords::Summary> BlockRecords::scan(int64_t slots) const {
  slots = std::min(slots, file_.size_bytes() / bytes_);
  file_.truncate(slots * bytes_);
  std::vector<Summary> whole;
  for (Slot slot = 0; slot < slots; ++slot) {
    const Words words = read_words(slot);
    if (!words.empty()) whole.push_back({slot, key_in(words), words[kLastUseWord]});
  }
  return whole;
}

bool BlockRecords::read(BlockMove& move) const {
  const Words words = read_words(move.slot);
  if (words.empty() || key_in(words) != move.key ||
      std::memcmp(&words[kTokensWord], move.tokens.data(), sizeof move.tokens) != 0) {
    return false;
  }
  move.checksums.assign(words.begin() + kLayersWord, words.end());
  return true;
}

void BlockRecords::write(const BlockMove& move, uint64_t use) const {
  Words words = {use, 0, move.key.high, move.key.low};
  words.resize(kLayersWord);
  std::memcpy(&words[kTokensWord], move.tokens.data(), sizeof move.tokens);
  words.insert(words.end(), move.checksums.begin(), move.checksums.end());
  words[kCheckWord] = check_of(words, move.slot);
  file_.write(move.slot * bytes_, words.data(), bytes_);
}

void BlockRecords::note_use(Slot slot, uint64_t use) const {
  try_to_write(slot, kLastUseWord, use);
}

void BlockRecords::erase(Slot slot) const { try_to_write(slot, kCheckWord, 0); }

// No answer depends on these writes.
void BlockRecords::try_to_write(Slot slot, int64_t word, uint64_t value) const {
  try {
    file_.write(slot * bytes_ + word * 8, &value, 8);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace headrace
