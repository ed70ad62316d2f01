#include "infer/scheduler.h"

#include <algorithm>

namespace headrace {
namespace {

// That a step with room for this many rows of logits can take of a sequence.
int64_t most_tokens(const Sequence& sequence, int64_t logit_rows) {
  return std::min(sequence.length(), sequence.first_logit_row() + logit_rows) - sequence.computed;
}

}  // namespace

void Scheduler::remove(RequestId id) {
  set_back(id);
  waiting_.remove_if([id](const Sequence& sequence) { return sequence.id == id; });
}

void Scheduler::set_back(RequestId id) {
  const auto found = std::ranges::find(running_, id, &Sequence::id);
  if (found == running_.end()) return;
  cache_.release(found->chain);
  waiting_.splice(waiting_.begin(), running_, found);
}

void Scheduler::admit() {
  int64_t owed = 0;
  for (const Sequence& sequence : running_) owed += most_tokens(sequence, sequences_);
  for (auto next = waiting_.begin();
       next != waiting_.end() && owed < step_tokens_ && running_count() < sequences_;) {
    const auto sequence = next++;
    // A block is left for each that runs, or the newcomer would soon be pre-empted.
    const PrefixCache::Admission admission = cache_.admit(
        sequence->chain, {sequence->tokens, sequence->first_logit_row(), running_count()});
    if (admission == PrefixCache::Admission::kNoRoom) return;
    if (admission == PrefixCache::Admission::kPromised) continue;
    sequence->computed = std::min(sequence->chain.full * kBlockTokens, sequence->first_logit_row());
    owed += most_tokens(*sequence, sequences_);
    running_.splice(running_.end(), waiting_, sequence);
  }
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

std::vector<Piece> Scheduler::fill() {
  make_room();
  std::vector<Piece> pieces;
  int64_t tokens_left = step_tokens_;
  int64_t rows_left = sequences_;
  int64_t unserved = running_count();  // A row is kept for each.
  for (const bool single : {true, false}) {
    for (Sequence& sequence : running_) {
      const int64_t owed = sequence.length() - sequence.computed;
      const int64_t unscored = sequence.first_logit_row() - sequence.computed;
      const int64_t tokens =
          std::min(tokens_left, most_tokens(sequence, rows_left - (unserved - 1)));
      if ((owed == 1) != single) continue;
      --unserved;
      if (tokens == 0) continue;
      pieces.push_back({&sequence, tokens, std::max<int64_t>(tokens - unscored, 0)});
      tokens_left -= tokens;
      rows_left -= pieces.back().logit_rows;
    }
  }
  return pieces;
}

}  // namespace headrace
