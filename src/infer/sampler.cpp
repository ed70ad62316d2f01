#include "infer/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "base/random.h"
#include "base/sizes.h"
#include "ops/tensor.h"

namespace headrace {
namespace {

constexpr int64_t kLogitRun = 256;
// Colder than this, dividing by the temperature could overflow.
constexpr float kGreedyTemperature = 1e-5F;

constexpr int64_t kHeats = 256;
constexpr int64_t kGreedyGuesses = 8;
constexpr int64_t kDrawnGuesses = 32;
// About how far a drafter's logits are from its target's.
constexpr float kDraftersError = 0.7F;
constexpr double kLeastBelief = 4e-3;

using Weighted = std::pair<TokenId, float>;

bool ranks_higher(const Weighted& a, const Weighted& b) {
  return a.second != b.second ? a.second > b.second : a.first < b.first;
}

// Folds side by side, which the compiler turns into vector instructions.
template <class Total, class Combine>
Total fold(std::span<const float> values, Total start, Combine combine) {
  constexpr size_t kSideBySide = 16;
  std::array<Total, kSideBySide> lanes;
  lanes.fill(start);
  size_t at = 0;
  for (; at + kSideBySide <= values.size(); at += kSideBySide) {
    for (size_t i = 0; i < kSideBySide; ++i) lanes[i] = combine(lanes[i], values[at + i]);
  }
  for (; at < values.size(); ++at) start = combine(start, values[at]);
  return std::accumulate(lanes.begin(), lanes.end(), start, combine);
}

float largest_of(std::span<const float> values) {
  return fold(values, -INFINITY,
              [](float most, float value) { return value > most ? value : most; });
}

// Turns each value into exp((value - largest) / temperature), and returns their sum.
double exponentiate(std::span<float> values, float largest, float temperature) {
  view_bytes(std::as_writable_bytes(values), {-1}, DType::kF32)
      .sub_(largest)
      .div_(temperature)
      .exp_();
  return fold(values, 0.0, std::plus());
}

double total_weight(std::span<const Weighted> candidates) {
  double total = 0;
  for (const Weighted& candidate : candidates) total += candidate.second;
  return total;
}

// Keeps the fewest of the heaviest that weigh `wanted` together, without sorting them.
void keep_nucleus(std::vector<Weighted>& candidates, double wanted) {
  auto first = candidates.begin();
  auto end = candidates.end();
  while (end - first > 1) {
    const auto middle = first + (end - first) / 2;
    std::nth_element(first, middle, end, ranks_higher);
    const double heavier = total_weight({first, middle});
    if (heavier >= wanted) {
      end = middle;
    } else {
      wanted -= heavier;
      first = middle;
    }
  }
  candidates.erase(end, candidates.end());
}

// Each runner takes an exponential time over its weight, and so wins with the chance that a draw
// gives it. Unlike a draw by running sums, two races with nearly the same weights then have the
// same winner, which is what lets a drafter foresee a draw. Tokens first run in heats, as most
// weigh too little to be worth a time of their own.
class Race {
 public:
  Race(const Sampling& sampling, int64_t place) : key_(random_bits(sampling.seed, place)) {}

  double time_of(int64_t runner) const {
    return -std::log((static_cast<double>(random_bits(key_, runner) >> 12) + 0.5) * 0x1p-52);
  }

  TokenId winner(std::span<const Weighted> candidates) const {
    std::array<double, kHeats> heats{};
    for (const auto& [id, weight] : candidates) heats[id % kHeats] += weight;
    for (int64_t heat = 0; heat < kHeats; ++heat) heats[heat] /= time_of(heat);
    const int64_t heat = std::ranges::max_element(heats) - heats.begin();
    std::pair<double, TokenId> best{0, candidates[0].first};
    for (const auto& [id, weight] : candidates) {
      if (id % kHeats == heat) best = std::max(best, {weight / time_of(kHeats + id), id});
    }
    return best.second;
  }

 private:
  uint64_t key_;
};

}  // namespace

LogitRow::LogitRow(std::span<float> logits) : logits_(logits) { find_maxima(); }

bool LogitRow::is_finite() const { return std::isfinite(largest_); }

void LogitRow::find_maxima() {
  maxima_.clear();
  for (size_t first = 0; first < logits_.size(); first += kLogitRun) {
    maxima_.push_back(
        largest_of(logits_.subspan(first, std::min<size_t>(kLogitRun, logits_.size() - first))));
  }
  largest_ = largest_of(maxima_);
}

// At least `count` logits reach the count-th of the maxima, so runs below that are not read.
std::vector<Weighted> LogitRow::top(int64_t count) const {
  if (count == 0) return {};
  float floor = std::numeric_limits<float>::lowest();
  if (count <= std::ssize(maxima_)) {
    std::vector<float> ranked = maxima_;
    std::ranges::nth_element(ranked, ranked.begin() + count - 1, std::greater());
    floor = std::max(floor, ranked[count - 1]);
  }
  std::vector<Weighted> found;
  for (int64_t run = 0; run < std::ssize(maxima_); ++run) {
    const int64_t end = maxima_[run] >= floor ? (run + 1) * kLogitRun : 0;
    for (int64_t id = run * kLogitRun; id < std::min(end, std::ssize(logits_)); ++id) {
      if (logits_[id] >= floor) found.emplace_back(id, logits_[id]);
    }
  }
  const auto end = found.begin() + std::min(count, std::ssize(found));
  std::partial_sort(found.begin(), end, found.end(), ranks_higher);
  return {found.begin(), end};
}

void LogitRow::normalise() {
  logprobs_.assign(logits_.begin(), logits_.end());
  const auto log_total = static_cast<float>(std::log(exponentiate(logprobs_, largest_, 1)));
  std::ranges::transform(logits_, logprobs_.begin(),
                         [&](float logit) { return logit - largest_ - log_total; });
}

void LogitRow::score(int64_t likeliest, std::span<const TokenId> watched) {
  normalise();
  likeliest_ = top(likeliest);
  for (const TokenId id : watched) likeliest_.emplace_back(id, 0);
  for (auto& [id, value] : likeliest_) value = logprobs_[id];
}

Token LogitRow::token(TokenId id) const {
  return {id, logprobs_.empty() ? 0 : logprobs_[id], likeliest_};
}

void LogitRow::penalise(const Sampling& sampling, std::span<const TokenId> tokens,
                        int64_t prompt_tokens) {
  std::vector<bool> seen(logits_.size());
  for (const TokenId id : sampling.repetition_penalty != 1 ? tokens : tokens.first(0)) {
    if (id >= std::ssize(seen) || seen[id]) continue;
    seen[id] = true;
    float& logit = logits_[id];
    logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
  }
  seen.assign(logits_.size(), false);
  for (const TokenId id : tokens.subspan(prompt_tokens)) {
    if (id >= std::ssize(seen)) continue;
    logits_[id] -= sampling.frequency_penalty + (seen[id] ? 0 : sampling.presence_penalty);
    seen[id] = true;
  }
}

void LogitRow::forbid_others(std::string_view allowed) {
  for (size_t first = 0; first < logits_.size(); first += 8) {
    const unsigned bits = first / 8 < allowed.size() ? static_cast<uint8_t>(allowed[first / 8]) : 0;
    for (size_t id = first; bits != 0xff && id < std::min(first + 8, logits_.size()); ++id) {
      if ((bits >> (id - first) & 1) == 0) logits_[id] = -INFINITY;
    }
  }
}

void LogitRow::follow(const Timestamps& rules, std::span<const TokenId> answer) {
  const auto forbid = [&](int64_t begin, int64_t end) {
    end = std::min(end, std::ssize(logits_));
    if (begin < end) std::fill(logits_.begin() + begin, logits_.begin() + end, -INFINITY);
  };
  const auto is_time = [&](TokenId id) { return id >= rules.first_id; };
  forbid(rules.first_id - 1, rules.first_id);
  if (answer.empty()) {
    forbid(0, rules.first_id);
    if (rules.max_initial_index) forbid(rules.first_id + *rules.max_initial_index + 1, INT64_MAX);
    return;
  }
  const bool closes = is_time(answer.back()) && answer.size() > 1 && !is_time(answer.end()[-2]);
  if (is_time(answer.back())) closes ? forbid(0, rules.end_id) : forbid(rules.first_id, INT64_MAX);
  const auto backwards = answer | std::views::reverse;
  if (const auto last = std::ranges::find_if(backwards, is_time); last != backwards.end()) {
    forbid(rules.first_id, *last + (closes ? 0 : 1));
  }
  const float likeliest = largest_of(logits_.first(rules.first_id));
  double times = 0;
  for (const float logit : logits_.subspan(rules.first_id)) times += std::exp(logit - likeliest);
  if (times > 1) forbid(0, rules.first_id);
}

// The likeliest token weighs 1.
std::vector<Weighted> LogitRow::weigh(const Sampling& sampling) {
  std::vector<Weighted> candidates;
  double total = 0;
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(logits_)) {
    candidates = top(sampling.top_k);
    for (auto& [id, value] : candidates) {
      value = std::exp((value - largest_) / sampling.temperature);
    }
    total = total_weight(candidates);
  } else {
    total = exponentiate(logits_, largest_, sampling.temperature);
    // All that weigh less than this cannot fill what top-p leaves out.
    const double floor = (1 - sampling.top_p) * total / static_cast<double>(logits_.size());
    candidates.reserve(logits_.size());
    for (TokenId id = 0; id < std::ssize(logits_); ++id) {
      if (logits_[id] > floor || logits_[id] == 1) candidates.emplace_back(id, logits_[id]);
    }
  }
  if (sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p * total);
  std::erase_if(candidates, [&](const Weighted& own) { return own.second < sampling.min_p; });
  return candidates;
}

void LogitRow::restrict(const Sampling& sampling, std::span<const TokenId> tokens,
                        int64_t prompt_tokens, std::string_view allowed) {
  const bool penalises = sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
                         sampling.frequency_penalty != 0;
  for (const auto& [id, bias] : sampling.logit_bias) {
    if (id < std::ssize(logits_)) logits_[id] += bias;
  }
  if (penalises) penalise(sampling, tokens, prompt_tokens);
  if (!allowed.empty()) forbid_others(allowed);
  const bool suppresses = std::ssize(tokens) == prompt_tokens && !sampling.first_suppressed.empty();
  for (size_t i = 0; suppresses && i < sampling.first_suppressed.size(); ++i) {
    logits_[sampling.first_suppressed[i]] = -INFINITY;
  }
  if (sampling.timestamps) follow(*sampling.timestamps, tokens.subspan(prompt_tokens));
  if (penalises || suppresses || sampling.timestamps || !allowed.empty() ||
      !sampling.logit_bias.empty()) {
    find_maxima();
  }
}

std::optional<TokenId> LogitRow::sample(const Sampling& sampling, std::span<const TokenId> tokens,
                                        int64_t prompt_tokens, std::string_view allowed,
                                        bool scores) {
  restrict(sampling, tokens, prompt_tokens, allowed);
  if (!is_finite()) return std::nullopt;
  if (scores) normalise();
  if (sampling.temperature < kGreedyTemperature) return top(1)[0].first;
  const std::vector<Weighted> candidates = weigh(sampling);
  if (candidates.empty()) return std::nullopt;
  return Race(sampling, std::ssize(tokens) - prompt_tokens).winner(candidates);
}

std::vector<Guess> LogitRow::guess(const Sampling& sampling, std::span<const TokenId> tokens,
                                   int64_t prompt_tokens, std::string_view allowed) {
  restrict(sampling, tokens, prompt_tokens, allowed);
  if (!is_finite()) return {};
  const bool draws = sampling.temperature >= kGreedyTemperature;
  const int64_t most = draws && sampling.top_k > 0 ? sampling.top_k + 1 : INT64_MAX;
  std::vector<Weighted> scores = top(std::min(draws ? kDrawnGuesses : kGreedyGuesses, most));
  const Race race(sampling, std::ssize(tokens) - prompt_tokens);
  double heavier = 0;
  for (const auto& [id, logit] : scores) {
    heavier += draws ? std::exp((logit - largest_) / sampling.temperature) : 0;
  }
  const double nucleus = std::exchange(heavier, 0) * sampling.top_p;
  for (auto& [id, score] : scores) {
    score -= largest_;
    if (!draws) continue;
    // What the settings leave out here has no luck, but the target may like it better.
    const double weight = std::exp(score / sampling.temperature);
    const auto luck = static_cast<float>(-std::log(race.time_of(id % kHeats)));
    const bool is_in = heavier <= nucleus && weight >= sampling.min_p;
    score += sampling.temperature * (is_in ? luck : std::min(luck, 0.0F));
    heavier += weight;
  }
  std::ranges::sort(scores, ranks_higher);
  const float best = scores.empty() ? 0 : scores[0].second;
  for (auto& [id, score] : scores) score = std::exp((score - best) / kDraftersError);
  const double total = total_weight(scores);
  std::vector<Guess> guesses;
  for (const auto& [id, weight] : scores | std::views::take(kGreedyGuesses)) {
    if (weight > kLeastBelief * total) guesses.push_back({id, static_cast<float>(weight / total)});
  }
  return guesses;
}

}  // namespace headrace
