#pragma once

#include <deque>
#include <vector>

#include "kv/block_key.h"

namespace headrace {

// What a planned batch asks of the engine in all. Answers are counted at the length that they are
// expected to have.
struct Workload {
  // An answer that may be longer is taken to have this many tokens, until some have ended.
  static constexpr int64_t kUsualAnswer = 256;

  int64_t sequences = 0;
  int64_t prompt_tokens = 0;
  int64_t unshared_tokens = 0;  // Of those, what is left if each shared block is computed once.
  int64_t borrowed_tokens = 0;  // Of those, a guess at what is shared within blocks.
  int64_t answer_tokens = 0;
  int64_t longest_answer = 0;
  int64_t longest_sequence = 0;  // At its limit.
  int64_t blocks = 0;            // With each shared one counted once.
  int64_t most_blocks = 0;       // Likewise, if every answer reaches its limit.

  // These are the caller's to fill.
  int64_t scored_tokens = 0;  // Of prompts that are echoed with their log-probabilities.
  int64_t label_rows = 0;     // If no token is ever fed back: the most rows of logits of a request.
  int64_t sequence_bytes = 0;  // Of RAM, what the caller holds for each sequence that runs.
};

struct BatchOrder {
  std::vector<int64_t> entries;      // Numbered as they were added.
  std::vector<int64_t> kept_tokens;  // For each of those: how many the next one starts with too.
  Workload workload;
};

// Orders the requests of a file so that those with a common prefix are neighbours, at every depth.
// A prefix is then computed once, and can be freed when the last of its neighbours ends. Among
// groups, those that decode most for their prefill come first, so that their steps have later
// prompts to mix with.
//
// It keeps 4 bytes for each block of a prompt. Those are hashes, and a collision costs only time.
class BatchPlanner {
 public:
  // An entry has `answers` for each of its prompts, and is placed by the first. Only entries of
  // one `scope` can share.
  void add(std::span<const std::vector<TokenId>> prompts, std::string_view scope, int64_t answers,
           int64_t max_tokens);

  BatchOrder plan() const;

 private:
  struct Entry {
    int64_t first_hash = 0;
    int64_t hashes = 0;
    int64_t tokens = 0;  // That its prompts take to compute.
    int64_t answer_tokens = 0;
  };

  int64_t shared_blocks(const Entry& a, const Entry& b) const;
  std::vector<int64_t> sorted() const;
  std::vector<int64_t> by_decoding(std::span<const int64_t> sorted) const;

  // Deques, as a vector that grows needs twice its size for a moment.
  std::deque<uint32_t> hashes_;  // Each stands for all tokens up to its block's end.
  std::deque<Entry> entries_;
  std::vector<TokenId> last_prompt_;
  Workload alone_;  // As if no two entries shared anything.
};

}  // namespace headrace
