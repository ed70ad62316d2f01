#pragma once

#include "infer/speculate/draft.h"

namespace headrace {

// Turns the logits of a step into tokens. It draws from the target's logits alone, and where a
// draft has the token that was drawn, goes on with that node's row. So a draft decides only how
// many tokens a step gives, and never which.
class Verifier {
 public:
  // The cache and the scheduler must outlive it.
  Verifier(int64_t vocabulary, PrefixCache& cache, Scheduler& scheduler, Guide guide)
      : vocabulary_(vocabulary), cache_(cache), scheduler_(scheduler), guide_(std::move(guide)) {}

  bool has_guide() const { return guide_ != nullptr; }
  // Before a step: gives the guided sequences their forced tokens and their masks. Those whose
  // guide fails are removed, with an output.
  void consult_guide(std::vector<Output>& outputs);

  // An output for each piece, unless its sequence is among the `spoiled`.
  void answer(std::span<Piece> pieces, std::span<float> logits, std::span<const RequestId> spoiled,
              std::vector<Output>& outputs);

  int64_t output_tokens() const { return output_tokens_; }

 private:
  // A sequence on its way through its rows.
  struct Walk {
    Piece& piece;
    int64_t root_row = 0;  // Of the logits.
    // What comes next: so many tokens, with logits for the last of them, which end at a node's row.
    int64_t tokens = 0;
    int64_t logit_rows = 0;
    Output output;
  };

  // Returns an error for each, or none.
  std::vector<std::string> consult(std::span<Sequence* const> sequences);
  std::vector<std::optional<Token>> sample(std::span<Walk* const> walks,
                                           std::span<float> logits) const;
  void advance(Walk& walk, std::span<std::optional<Token>> tokens);
  void follow_drafts(std::vector<Walk*>& walks);
  void end_step(Walk& walk);

  int64_t vocabulary_;
  PrefixCache& cache_;
  Scheduler& scheduler_;
  Guide guide_;
  int64_t output_tokens_ = 0;
};

}  // namespace headrace
