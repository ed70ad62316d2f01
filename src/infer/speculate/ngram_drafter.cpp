#include "infer/speculate/ngram_drafter.h"

#include <cwchar>

#include "base/parallel.h"
#include "plan/serving/speculation_plan.h"

namespace headrace {
namespace {

constexpr int32_t kLongestMatch = 32;
constexpr size_t kMostMatches = 12;
// A text that says the same over and over matches everywhere.
constexpr int64_t kMostComparisons = 8192;
constexpr int64_t kScannedAtOnce = 256;
// An answer is remembered with the end of its prompt, which the first of its tokens follow.
constexpr int64_t kLeadingTokens = 8;

struct Match {
  int32_t length = 0;
  std::span<const TokenId> following;
  bool repeats = false;  // It runs into the text itself, and so goes round.

  std::optional<TokenId> at(size_t depth) const {
    if (depth >= following.size() && !repeats) return std::nullopt;
    return following[depth % following.size()];
  }
};

// The longest matches of a text's end, and of equal ones the latest.
class Matcher {
 public:
  explicit Matcher(std::span<const TokenId> text) : text_(text) { search(text, 1); }

  void search(std::span<const TokenId> source, int32_t least) {
    static_assert(sizeof(wchar_t) == sizeof(TokenId));
    const auto* start = reinterpret_cast<const wchar_t*>(source.data());
    for (int64_t end = std::ssize(source) - 1; end > 0 && work_ > 0; end -= kScannedAtOnce) {
      const wchar_t* at = start + std::max<int64_t>(end - kScannedAtOnce, 0);
      const size_t newer = found_.size();
      while ((at = std::wmemchr(at, text_.back(), start + end - at)) != nullptr) {
        consider(source, ++at - start, least);
      }
      std::reverse(found_.begin() + static_cast<int64_t>(newer), found_.end());
    }
  }

  std::vector<Match> take() {
    std::ranges::stable_sort(found_, std::greater(), &Match::length);
    found_.resize(std::min(found_.size(), kMostMatches));
    return std::move(found_);
  }

 private:
  void consider(std::span<const TokenId> source, int64_t end, int32_t least) {
    const auto most = std::min<int64_t>({end, std::ssize(text_), kLongestMatch});
    int32_t length = 1;
    while (length < most && source[end - 1 - length] == text_.rbegin()[length]) ++length;
    work_ -= length;
    if (length >= least) {
      found_.push_back({length, source.subspan(end), source.data() == text_.data()});
    }
  }

  std::span<const TokenId> text_;
  std::vector<Match> found_;
  int64_t work_ = kMostComparisons;
};

// `matches` all lead to `node`, and the longest come first.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than the draft
void add_continuations(Draft& draft, int32_t node, double reach, std::vector<Match> matches,
                       const Prices& prices) {
  const int32_t depth = draft.nodes[node].depth;
  std::erase_if(matches, [&](const Match& match) { return !match.at(depth); });
  const auto weight_of = [](std::span<const Match> some) {
    float sum = 0;
    for (const Match& match : some) sum += static_cast<float>(match.length * match.length);
    return sum;
  };
  const float total = weight_of(matches);
  for (auto first = matches.begin(); first != matches.end();) {
    const TokenId token = first->at(depth).value_or(0);
    const auto end = std::stable_partition(
        first, matches.end(), [&](const Match& match) { return match.at(depth) == token; });
    const std::span<const Match> same(std::exchange(first, end), end);
    const Evidence evidence{0, std::min(same[0].length + depth, kLongestMatch),
                            static_cast<int32_t>(same.size()), weight_of(same) / total};
    draft.evidence_for(node, token) = evidence;
    const int32_t child = draft.child(node, token);
    const double further = reach * prices.acceptance.chance(evidence, draft.sequence);
    if (further >= prices.least_reach && draft.can_go_on(draft.nodes[child])) {
      add_continuations(draft, child, further, {same.begin(), same.end()}, prices);
    }
  }
}

}  // namespace

void NgramDrafter::propose(Drafts& drafts, const Prices& prices) {
  parallel_for(std::ssize(drafts), [&](int64_t index) {
    Draft& draft = drafts[index];
    Matcher matcher(draft.sequence.tokens);
    for (const Answer& answer : answers_) {
      if (answer.root == draft.sequence.table.root) matcher.search(answer.tokens, 2);
    }
    add_continuations(draft, 0, 1, matcher.take(), prices);
    prices.acceptance.rate(draft);
  });
}

void NgramDrafter::remember(const Sequence& sequence) {
  if (sequence.length() - sequence.prompt_tokens < kLeadingTokens) return;
  const int64_t first = std::max(
      {sequence.prompt_tokens - kLeadingTokens, sequence.length() - kRememberedTokens, int64_t{0}});
  answers_.push_front(
      {sequence.table.root, {sequence.tokens.begin() + first, sequence.tokens.end()}});
  remembered_tokens_ += sequence.length() - first;
  for (; remembered_tokens_ > kRememberedTokens; answers_.pop_back()) {
    remembered_tokens_ -= std::ssize(answers_.back().tokens);
  }
}

}  // namespace headrace
