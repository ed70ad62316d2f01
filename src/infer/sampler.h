#pragma once

#include "infer/request.h"

namespace headrace {

struct Guess {
  TokenId token = 0;
  float belief = 0;
};

// One row of logits, which it may change. Rows can be worked on side by side.
class LogitRow {
 public:
  explicit LogitRow(std::span<float> logits);

  // Nothing else but guess() may be called otherwise.
  bool is_finite() const;

  // Call it first, to have token() give log-probabilities, with this many of the likeliest, and
  // then those that are watched.
  void score(int64_t likeliest, std::span<const TokenId> watched = {});
  Token token(TokenId id) const;

  // Draws what follows `tokens`, of which the first are the prompt. The draw is a function of the
  // seed and the place in the answer. Absent if `allowed` leaves no token. With `scores`, token()
  // then gives log-probabilities as Request::scores_allowed has them.
  std::optional<TokenId> sample(const Sampling& sampling, std::span<const TokenId> tokens,
                                int64_t prompt_tokens, std::string_view allowed,
                                bool scores = false);
  // For a drafter's logits, which may cover fewer tokens: the few that sample() is likeliest to
  // draw from the target's, given the same noise.
  std::vector<Guess> guess(const Sampling& sampling, std::span<const TokenId> tokens,
                           int64_t prompt_tokens, std::string_view allowed);

 private:
  using Candidate = std::pair<TokenId, float>;

  void find_maxima();
  // The largest first, and among equals the lowest id.
  std::vector<Candidate> top(int64_t count) const;
  void restrict(const Sampling& sampling, std::span<const TokenId> tokens, int64_t prompt_tokens,
                std::string_view allowed);
  void penalise(const Sampling& sampling, std::span<const TokenId> tokens, int64_t prompt_tokens);
  void forbid_others(std::string_view allowed);
  void follow(const Timestamps& rules, std::span<const TokenId> answer);
  void normalise();
  std::vector<Candidate> weigh(const Sampling& sampling);

  std::span<float> logits_;
  std::vector<float> maxima_;  // Of each run of logits.
  float largest_ = 0;
  std::vector<float> logprobs_;
  std::vector<Candidate> likeliest_;
};

}  // namespace headrace
