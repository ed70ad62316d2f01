#pragma once

#include "infer/speculate/drafter.h"

namespace headrace {

// Guesses that a text goes on as it did where its last tokens came before: in its own context, or
// in an earlier answer.
class NgramDrafter final : public Drafter {
 public:
  void propose(Drafts& drafts, const Prices& prices) override;
  // Its answer serves only those that could share its KV blocks, as the speed of an answer would
  // tell others what is in it.
  void remember(const Sequence& sequence);

 private:
  struct Answer {
    BlockKey root;
    std::vector<TokenId> tokens;
  };

  std::deque<Answer> answers_;  // The latest first.
  int64_t remembered_tokens_ = 0;
};

}  // namespace headrace
