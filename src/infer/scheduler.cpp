#include "infer/scheduler.h"

#include <algorithm>

namespace headrace {
namespace {

constexpr int64_t kRecentAnswers = 64;

// That a step with room for this many rows of logits can take of a sequence.
int64_t most_tokens(const Sequence& sequence, int64_t logit_rows) {
  return std::min(sequence.length(), sequence.first_logit_row() + logit_rows) - sequence.computed;
}

}  // namespace

void Scheduler::remove(RequestId id) {
  const auto found = std::ranges::find(running_, id, &Sequence::id);
  if (found == running_.end()) {
    waiting_.remove_if([id](const Sequence& sequence) { return sequence.id == id; });
    return;
  }
  answers_ = std::min(answers_ + 1, kRecentAnswers);
  usual_answer_ += (static_cast<double>(found->length() - found->prompt_tokens) - usual_answer_) /
                   static_cast<double>(answers_);
  cache_.expire(found->chain);
  cache_.release(found->chain);
  running_.erase(found);
}

void Scheduler::set_back(RequestId id) {
  const auto found = std::ranges::find(running_, id, &Sequence::id);
  if (found == running_.end()) return;
  cache_.release(found->chain);
  found->is_in_step = false;
  waiting_.splice(waiting_.begin(), running_, found);
}

// Attention stores all of a step's keys before it reads any. So a sequence can join the step that
// computes its prefix, and need not wait for another pass over the weights.
std::vector<Piece> Scheduler::next_step(const std::function<void()>& prepare) {
  for (Sequence& sequence : running_) sequence.is_in_step = false;
  std::vector<Piece> pieces;
  for (bool goes_on = true; goes_on;) {
    const bool some_follow = admit();
    prepare();
    make_room();
    fill(pieces);
    goes_on = some_follow && share(pieces);
  }
  return pieces;
}

// Starts waiting sequences, for as long as the step has use for them. Returns whether one waits for
// blocks that another computes.
bool Scheduler::admit() {
  int64_t owed = 0;
  int64_t rows = 0;
  int64_t spare = 0;  // Without it, the newcomer would soon be pre-empted.
  const auto count = [&](const Sequence& sequence) {
    owed += most_tokens(sequence, sequences_);
    rows += takes_whole_ ? sequence.length() - sequence.first_logit_row() : 1;
    spare += sequence.request.kept_tokens ? blocks_to_come(sequence) : 1;
  };
  std::ranges::for_each(running_, count);
  bool some_follow = false;
  for (auto next = waiting_.begin();
       next != waiting_.end() && owed < step_tokens_ && rows < sequences_;) {
    const auto sequence = next++;
    const bool is_planned = sequence->request.kept_tokens.has_value();
    const int64_t own = is_planned && !running_.empty() ? blocks_to_come(*sequence) : 0;
    const PrefixCache::Admission admission =
        cache_.admit(sequence->chain, {sequence->tokens, sequence->first_logit_row(), spare + own});
    if (admission == PrefixCache::Admission::kNoRoom) break;
    if (admission == PrefixCache::Admission::kPromised) {
      some_follow = true;
      if (is_planned) break;
      continue;
    }
    sequence->computed = std::min(sequence->chain.full * kBlockTokens, sequence->first_logit_row());
    count(*sequence);
    if (takes_whole_ && (owed > step_tokens_ || rows > sequences_)) {
      cache_.release(sequence->chain);
      break;
    }
    running_.splice(running_.end(), waiting_, sequence);
  }
  return some_follow;
}

// One that has outrun the usual answer is taken to need one more block.
int64_t Scheduler::blocks_to_come(const Sequence& sequence) const {
  const int64_t expected = std::max(sequence.prompt_tokens + static_cast<int64_t>(usual_answer_),
                                    sequence.length() + kBlockTokens);
  const int64_t stored = std::max(std::min(expected, sequence.max_length) - 1, sequence.length());
  return ceil_div(stored, kBlockTokens) - (sequence.chain.slots.empty()
                                               ? ceil_div(sequence.length(), kBlockTokens)
                                               : std::ssize(sequence.chain.slots));
}

void Scheduler::make_room() {
  for (auto sequence = running_.begin(); sequence != running_.end();) {
    if (cache_.grow(sequence->chain, sequence->length())) {
      ++sequence;
      continue;
    }
    const bool is_youngest = std::next(sequence) == running_.end();
    set_back(running_.back().id);
    ++preemptions_;
    if (is_youngest) return;
  }
}

// Adds those that are not in the step yet: single tokens first, and then chunks of the longer runs.
void Scheduler::fill(std::vector<Piece>& pieces) {
  int64_t tokens_left = step_tokens_;
  int64_t rows_left = sequences_;
  for (const Piece& piece : pieces) {
    tokens_left -= piece.tokens;
    rows_left -= piece.logit_rows;
  }
  int64_t unserved = running_count() - std::ssize(pieces);  // A row is kept for each.
  for (const bool single : {true, false}) {
    for (Sequence& sequence : running_) {
      const int64_t owed = sequence.length() - sequence.computed;
      if (sequence.is_in_step || (owed == 1) != single) continue;
      const int64_t unscored = sequence.first_logit_row() - sequence.computed;
      const int64_t rows = std::max<int64_t>(rows_left - --unserved, 0);
      const int64_t tokens = std::min(tokens_left, most_tokens(sequence, rows));
      if (tokens == 0) continue;
      sequence.is_in_step = true;
      pieces.push_back({&sequence, tokens, std::max<int64_t>(tokens - unscored, 0),
                        sequence.chain.full * kBlockTokens});
      tokens_left -= tokens;
      rows_left -= pieces.back().logit_rows;
    }
  }
}

// Publishes the blocks that the step will fill, and returns whether there are new ones. What
// follows a block that is still loading must wait for its check.
bool Scheduler::share(std::span<const Piece> pieces) {
  bool some = false;
  for (const Piece& piece : pieces) {
    Sequence& sequence = *piece.sequence;
    const int64_t end = sequence.computed + piece.tokens;
    if (end / kBlockTokens <= sequence.chain.full || cache_.is_restoring(sequence.chain)) continue;
    cache_.publish(sequence.chain, std::span(sequence.tokens).first(end));
    some = true;
  }
  return some;
}

}  // namespace headrace
