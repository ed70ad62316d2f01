#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kv/block_key.h"
#include "models/core/medium.h"

// What goes into the engine and what comes out. Text is the front's business.
namespace headrace {

using RequestId = int64_t;

// Whisper's rules: timestamps come in pairs and never go back, the answer starts with one, and one
// is forced when together they are likelier than any other token.
struct Timestamps {
  TokenId first_id = 0;  // All from here on are timestamps. The one before it turns them off.
  TokenId end_id = 0;    // Those before it are text.
  std::optional<int64_t> max_initial_index;
};

// They apply in this order: the bias, the penalties, the grammar, the timestamps, the temperature,
// top-k, top-p and min-p.
struct Sampling {
  std::vector<std::pair<TokenId, float>> logit_bias;
  float repetition_penalty = 1;  // For the tokens of the prompt too, unlike the next two.
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float temperature = 1;  // 0 takes the most likely token.
  int64_t top_k = 0;      // 0 is all.
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;
  std::vector<TokenId> first_suppressed;  // They cannot start the answer.
  std::optional<Timestamps> timestamps;
};

struct Request {
  std::vector<TokenId> prompt;
  int64_t max_tokens = INT64_MAX;  // The end of the context also ends it.
  Sampling sampling;
  std::vector<TokenId> end_ids;
  // If present, each token comes with its log-probability, and with this many of the likeliest.
  std::optional<int64_t> logprobs;
  // With `logprobs`: the output starts with the prompt's tokens, from this one on, which is
  // never the first. What comes before may be taken from the cache.
  std::optional<int64_t> first_scored;
  // With `logprobs`: these tokens are listed after the likeliest, in this order.
  std::vector<TokenId> watched;
  std::optional<int32_t> adapter;  // An index into the model's.
  bool is_guided = false;
  std::string cache_salt;  // Only requests with the same salt share blocks.
  // For the requests of a planned batch, which start strictly in order: no later one needs more of
  // its tokens than these, so its other blocks are freed when it ends.
  std::optional<int64_t> kept_tokens;
  std::vector<Medium> media;
  // With `logprobs`: that of a drawn token is among those that the settings before the temperature
  // leave.
  bool scores_allowed = false;
};

// Log-probabilities are the model's own, before any setting of Sampling.
struct Token {
  TokenId id = 0;
  float logprob = 0;
  std::vector<std::pair<TokenId, float>> likeliest;
};

enum class Finish : uint8_t { kNotYet, kEndToken, kLength, kFailed };

// What a step adds to a request. The end token is among the tokens.
struct Output {
  RequestId id = 0;
  std::vector<Token> tokens;
  int64_t cached_tokens = 0;
  Finish finish = Finish::kNotYet;
  std::string error;
  int64_t draft_tokens = 0;  // That the step verified.
  int64_t accepted_tokens = 0;
};

struct GuideQuery {
  RequestId id = 0;
  std::optional<TokenId> sampled;  // Absent in a request's first query.
};

struct GuideAnswer {
  std::vector<TokenId> forced;  // They come next, with no sampling.
  // A bit for each token that may follow them, from the lowest of the first byte on. Empty for any.
  std::string allowed;
  std::string error;  // It fails this request alone.
};

// Called for the guided requests that have a new token, before the next is drawn.
using Guide = std::function<std::vector<GuideAnswer>(const std::vector<GuideQuery>&)>;

}  // namespace headrace
