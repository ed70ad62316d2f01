#include "infer/scheduler.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {
namespace {

constexpr int64_t kRecentAnswers = 64;
// In a planned order, those that share most with a sequence are just before it.
constexpr int64_t kLendersTried = 8;
constexpr int64_t kForksSought = 64;  // Among the next that wait.

// That a step with room for this many rows of logits can take of a sequence.
int64_t most_tokens(const Sequence& sequence, int64_t logit_rows) {
  return std::min(sequence.length(), sequence.first_logit_row() + logit_rows) - sequence.computed;
}

// A run must not end among tokens that see each other.
int64_t end_outside_media(const Sequence& sequence, int64_t start, int64_t end) {
  for (const Medium& medium : sequence.request.media) {
    if (medium.is_bidirectional && medium.first_token < end && end < medium.end_token()) {
      return std::max(start, medium.first_token);
    }
  }
  return end;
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
  cache_.expire(found->table);
  cache_.release(found->table);
  running_.erase(found);
}

void Scheduler::set_back(RequestId id) {
  const auto found = std::ranges::find(running_, id, &Sequence::id);
  if (found == running_.end()) return;
  cache_.release(found->table);
  found->step_tokens = 0;
  found->draft_state.reset();
  waiting_.splice(waiting_.begin(), running_, found);
}

void Scheduler::truncate(RequestId id, int64_t length) {
  for (std::list<Sequence>* list : {&waiting_, &running_}) {
    const auto sequence = std::ranges::find(*list, id, &Sequence::id);
    if (sequence == list->end() || length >= sequence->length()) continue;
    HEADRACE_CHECK(length >= sequence->prompt_tokens && !sequence->request.is_guided,
                   "Scheduler: neither a prompt nor a guided answer can be truncated");
    sequence->tokens.resize(length);
    sequence->emitted = length;
    sequence->draft_state.reset();
    sequence->computed = std::min(sequence->computed, length - 1);
    if (!cache_.truncate(sequence->table, length - 1)) set_back(id);
  }
}

// Attention stores all of a step's keys before it reads any. So a sequence can join the step that
// computes its prefix, and need not wait for another pass over the weights.
std::vector<Piece> Scheduler::next_step(const std::function<void()>& prepare) {
  for (Sequence& sequence : running_) sequence.step_tokens = 0;
  std::vector<Piece> pieces;
  for (bool goes_on = true; goes_on;) {
    const bool some_follow = admit();
    prepare();
    make_room();
    const bool some_borrow = fill(pieces);
    goes_on = (some_follow && !cache_.layout().has_states() && share(pieces)) || some_borrow;
  }
  // Each may hold slots of a window that the others need to get through an image.
  while (pieces.empty() && running_.size() > 1) {
    set_back(running_.back().id);
    ++preemptions_;
    fill(pieces);
  }
  for (const Piece& piece : pieces) {
    Sequence& sequence = *piece.sequence;
    add_resume_points(sequence, sequence.computed, sequence.computed + piece.tokens);
  }
  return pieces;
}

int64_t Scheduler::wanted_blocks() const {
  int64_t blocks = 0;
  int64_t count = 0;
  for (const std::list<Sequence>* list : {&running_, &waiting_}) {
    for (auto next = list->begin(); next != list->end() && count < sequences_; ++next, ++count) {
      blocks += next->length() / kBlockTokens + 1;
    }
  }
  return blocks;
}

// Starts waiting sequences, for as long as the step has use for them. Returns whether one waits for
// blocks that another computes.
bool Scheduler::admit() {
  int64_t owed = 0;
  int64_t rows = 0;
  // Without it, the newcomer would soon be pre-empted.
  PrefixCache::SlotCounts spare(cache_.layout().groups.size());
  const auto count = [&](const Sequence& sequence) {
    owed += most_tokens(sequence, sequences_);
    rows += takes_whole_ ? sequence.length() - sequence.first_logit_row() : 1;
    spare += slots_to_come(sequence);
  };
  std::ranges::for_each(running_, count);
  bool some_follow = false;
  for (auto next = waiting_.begin();
       next != waiting_.end() && owed < step_tokens_ && rows < sequences_;) {
    const auto sequence = next++;
    const bool is_planned = sequence->request.kept_tokens.has_value();
    PrefixCache::Demand demand{sequence->tokens, sequence->first_logit_row(), spare};
    if (is_planned && !running_.empty()) demand.spare += slots_to_come(*sequence);
    const PrefixCache::Admission admission = cache_.admit(sequence->table, demand);
    if (admission == PrefixCache::Admission::kNoRoom) break;
    if (admission == PrefixCache::Admission::kPromised) {
      some_follow = true;
      if (is_planned) break;
      continue;
    }
    sequence->computed = std::min(sequence->table.full * kBlockTokens, sequence->first_logit_row());
    count(*sequence);
    if (takes_whole_ && (owed > step_tokens_ || rows > sequences_)) {
      cache_.release(sequence->table);
      break;
    }
    running_.splice(running_.end(), waiting_, sequence);
  }
  return some_follow;
}

// One that is not planned, or has outrun the usual answer, is taken to need one more block.
PrefixCache::SlotCounts Scheduler::slots_to_come(const Sequence& sequence) const {
  const int64_t length = sequence.length();
  int64_t stored = length + kBlockTokens;
  if (sequence.request.kept_tokens) {
    const int64_t expected =
        std::max(sequence.prompt_tokens + static_cast<int64_t>(usual_answer_), stored);
    stored = std::max(std::min(expected, sequence.max_length) - 1, length);
  }
  return cache_.slots_to_come(sequence.table, length, stored);
}

void Scheduler::make_room() {
  for (auto sequence = running_.begin(); sequence != running_.end();) {
    if (cache_.grow(sequence->table, sequence->length())) {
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
// Returns whether some take less than they were admitted for.
bool Scheduler::fill(std::vector<Piece>& pieces) {
  int64_t tokens_left = step_tokens_;
  int64_t rows_left = sequences_;
  for (const Piece& piece : pieces) {
    tokens_left -= piece.tokens;
    rows_left -= piece.logit_rows;
  }
  int64_t unserved = running_count() - std::ssize(pieces);  // A row is kept for each.
  bool some_borrow = false;
  for (const bool single : {true, false}) {
    for (auto place = running_.begin(); place != running_.end() && tokens_left > 0; ++place) {
      Sequence& sequence = *place;
      const int64_t owed = sequence.length() - sequence.computed;
      if (sequence.step_tokens > 0 || (owed == 1) != single) continue;
      const int64_t rows = std::max<int64_t>(rows_left - --unserved, 0);
      PartialCopy copy = find_partial_copy(place);
      const int64_t start = sequence.computed + copy.tokens;
      const int64_t wanted = std::min(tokens_left, most_tokens(sequence, rows) - copy.tokens);
      const int64_t tokens =
          end_outside_media(sequence, start, cache_.reach(sequence.table, start + wanted)) - start;
      if (tokens == 0) continue;
      some_borrow = some_borrow || copy.tokens > 0;
      sequence.computed += copy.tokens;
      sequence.step_tokens = tokens;
      const int64_t unscored = sequence.first_logit_row() - sequence.computed;
      pieces.push_back({&sequence, tokens, std::max<int64_t>(tokens - unscored, 0),
                        sequence.table.full * kBlockTokens, std::move(copy.lenders)});
      tokens_left -= tokens;
      rows_left -= pieces.back().logit_rows;
    }
  }
  return some_borrow;
}

// A shared prefix seldom ends with a block. A planned sequence copies the rest of it from an older
// one, which has those tokens or gets them in this step, and is never pre-empted before it.
Scheduler::PartialCopy Scheduler::find_partial_copy(
    std::list<Sequence>::const_iterator borrower) const {
  PartialCopy best;
  const BlockTable& own = borrower->table;
  const int64_t start = own.full * kBlockTokens;
  if (!borrower->request.kept_tokens || borrower->computed != start || own.is_restoring() ||
      cache_.layout().has_states() || !own.media.empty()) {
    return best;
  }
  auto other = borrower;
  for (int64_t tried = 0; tried < kLendersTried && other != running_.begin(); ++tried) {
    const BlockTable& theirs = (--other)->table;
    const int64_t end = std::min({other->computed + other->step_tokens, borrower->first_logit_row(),
                                  start + kBlockTokens - 1});
    if (end <= start || theirs.is_restoring() || theirs.root != own.root || !theirs.media.empty() ||
        std::ranges::max_element(theirs.groups, {}, &BlockTable::Held::first)->first > own.full ||
        std::ssize(theirs.keys) < own.full ||
        (own.full > 0 && theirs.keys[own.full - 1] != own.keys[own.full - 1])) {
      continue;
    }
    const auto first = borrower->tokens.begin() + start;
    const int64_t common =
        std::mismatch(first, first + (end - start), other->tokens.begin() + start).first - first;
    if (common <= best.tokens) continue;
    best = {{}, common};
    for (const BlockTable::Held& held : theirs.groups) best.lenders.push_back(held.slots[own.full]);
  }
  return best;
}

// Publishes the blocks that the step will fill, and returns whether there are new ones. What
// follows a block that is still loading must wait for its check.
bool Scheduler::share(std::span<const Piece> pieces) {
  bool some = false;
  for (const Piece& piece : pieces) {
    Sequence& sequence = *piece.sequence;
    const int64_t end = sequence.computed + piece.tokens;
    if (end / kBlockTokens <= sequence.table.full || sequence.table.is_restoring()) continue;
    cache_.publish(sequence.table, std::span(sequence.tokens).first(end));
    some = true;
  }
  return some;
}

// Where another sequence is likely to go on from. The likeliest come first, as the pool may not
// hold them all.
void Scheduler::add_resume_points(Sequence& sequence, int64_t position, int64_t end) {
  const int64_t first = position / kBlockTokens + 1;
  const int64_t last = std::min(end / kBlockTokens, sequence.table.kept);
  if (first > last || cache_.layout().groups.back().kind == CacheGroup::Kind::kFull) return;
  const auto add = [&](int64_t blocks, ResumePoint kind = ResumePoint::kLikely) {
    if (blocks < first || blocks > last) return;
    cache_.add_resume_point(sequence.table, sequence.tokens, blocks, kind);
  };
  for (const Sequence& other : waiting_ | std::views::take(kForksSought)) {
    if (other.table.root != sequence.table.root) continue;
    const int64_t common =
        std::ranges::mismatch(other.tokens, sequence.tokens).in1 - other.tokens.begin();
    add(std::min(common, other.first_logit_row()) / kBlockTokens);
  }
  add(sequence.table.branch);
  add(sequence.table.kept);
  add((sequence.prompt_tokens - kTokensThatMayChange) / kBlockTokens);
  // These at most double what a sequence leaves in the tiers.
  const int64_t period = cache_.layout().state_period();
  for (int64_t blocks = round_up(first, period); blocks <= last; blocks += period) {
    add(blocks, ResumePoint::kPeriodic);
  }
  if (last * kBlockTokens > sequence.prompt_tokens) add(last, ResumePoint::kPassing);
}

}  // namespace headrace
