#include "infer/batch/batch_planner.h"

#include <algorithm>
#include <list>
#include <numeric>

#include "base/bisect.h"
#include "base/checksum.h"
#include "base/error.h"
#include "base/sizes.h"

namespace headrace {
namespace {

// The entries below one node of the prefix tree, in the order that they will run.
struct PrefixGroup {
  std::list<int64_t> entries;
  int64_t tokens = 0;  // To compute, from the start of the prompts.
  int64_t answer_tokens = 0;
};

struct PrefixNode {
  int64_t blocks = 0;
  std::vector<PrefixGroup> children;

  PrefixGroup join() {
    const int64_t shared = blocks * kBlockTokens;
    std::ranges::stable_sort(children, std::greater(), [&](const PrefixGroup& child) {
      return static_cast<double>(child.answer_tokens) /
             static_cast<double>(child.tokens - shared + 1);
    });
    PrefixGroup all{.tokens = shared};
    for (PrefixGroup& child : children) {
      all.entries.splice(all.entries.end(), child.entries);
      all.tokens += child.tokens - shared;
      all.answer_tokens += child.answer_tokens;
    }
    return all;
  }
};

}  // namespace

void BatchPlanner::add(std::span<const std::vector<TokenId>> prompts, std::string_view scope,
                       int64_t answers, int64_t max_tokens) {
  HEADRACE_CHECK(!prompts.empty() && answers > 0 && max_tokens >= 0,
                 "BatchPlanner: expected an entry with prompts and answers");
  const std::vector<TokenId>& first = prompts[0];
  Entry& entry =
      entries_.emplace_back(Entry{std::ssize(hashes_), std::ssize(first) / kBlockTokens});
  uint64_t hash = checksum(scope);
  for (int64_t block = 0; block < entry.hashes; ++block) {
    hash = checksum(&first[block * kBlockTokens], sizeof(BlockTokens), hash);
    hashes_.push_back(static_cast<uint32_t>(hash));
  }
  const int64_t expected = std::clamp<int64_t>(max_tokens, 1, Workload::kUsualAnswer);
  for (const std::vector<TokenId>& prompt : prompts) {
    const int64_t length = std::ssize(prompt);
    const bool is_first = &prompt == &first;
    // Neighbours in the file show what a template leaves in common.
    const int64_t common =
        std::ranges::mismatch(prompt, is_first ? last_prompt_ : first).in1 - prompt.begin();
    const int64_t whole = length / kBlockTokens;
    const int64_t own = whole - (is_first ? 0 : common / kBlockTokens);
    // The last token of an answer is never stored.
    const auto blocks_for = [&](int64_t answer) {
      return own + answers * (ceil_div(length + answer - 1, kBlockTokens) - whole);
    };
    entry.tokens += own * kBlockTokens + answers * (length % kBlockTokens);
    entry.answer_tokens += answers * expected;
    alone_.borrowed_tokens += common % kBlockTokens + (answers - 1) * (length % kBlockTokens);
    alone_.sequences += answers;
    alone_.prompt_tokens += length;
    alone_.blocks += blocks_for(expected);
    alone_.most_blocks += blocks_for(std::max(max_tokens, expected));
    alone_.longest_sequence = std::max(alone_.longest_sequence, length + max_tokens);
  }
  last_prompt_ = first;
  alone_.unshared_tokens += entry.tokens;
  alone_.answer_tokens += entry.answer_tokens;
  alone_.longest_answer = std::max(alone_.longest_answer, expected);
}

// Hashes are chained, so once two differ all later ones do.
int64_t BatchPlanner::shared_blocks(const Entry& a, const Entry& b) const {
  return largest_where(0, std::min(a.hashes, b.hashes), [&](int64_t blocks) {
    return blocks == 0 || hashes_[a.first_hash + blocks - 1] == hashes_[b.first_hash + blocks - 1];
  });
}

// In the order of a walk through the prefix tree.
std::vector<int64_t> BatchPlanner::sorted() const {
  std::vector<int64_t> order(entries_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int64_t left, int64_t right) {
    const Entry& a = entries_[left];
    const Entry& b = entries_[right];
    const auto of_a = hashes_.begin() + a.first_hash;
    const auto of_b = hashes_.begin() + b.first_hash;
    return std::lexicographical_compare(of_a, of_a + a.hashes, of_b, of_b + b.hashes);
  });
  return order;
}

// What neighbours share gives the tree. Only the path to the present entry is ever held.
std::vector<int64_t> BatchPlanner::by_decoding(std::span<const int64_t> sorted) const {
  std::vector<PrefixNode> path(1);
  for (size_t i = 0; i < sorted.size(); ++i) {
    const Entry& entry = entries_[sorted[i]];
    const int64_t shared =
        i + 1 < sorted.size() ? shared_blocks(entry, entries_[sorted[i + 1]]) : 0;
    PrefixGroup ended{{sorted[i]}, entry.tokens, entry.answer_tokens};
    for (; path.back().blocks > shared; path.pop_back()) {
      path.back().children.push_back(std::move(ended));
      ended = path.back().join();
    }
    if (path.back().blocks < shared) path.push_back({shared});
    path.back().children.push_back(std::move(ended));
  }
  const std::list<int64_t> order = path[0].join().entries;
  return {order.begin(), order.end()};
}

BatchOrder BatchPlanner::plan() const {
  BatchOrder order{by_decoding(sorted()), std::vector<int64_t>(entries_.size()), alone_};
  for (size_t i = 1; i < order.entries.size(); ++i) {
    const int64_t shared =
        shared_blocks(entries_[order.entries[i - 1]], entries_[order.entries[i]]);
    order.kept_tokens[i - 1] = shared * kBlockTokens;
    order.workload.unshared_tokens -= shared * kBlockTokens;
    order.workload.blocks -= shared;
    order.workload.most_blocks -= shared;
  }
  return order;
}

}  // namespace headrace
