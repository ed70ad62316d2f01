#pragma once

#include "infer/batch/batch_planner.h"
#include "infer/request.h"
#include "infer/speculate/linear_filter.h"
#include "kv/prefix_cache.h"

namespace headrace {

// A chat's next prompt may lack the end of this one, such as an opened thought.
inline constexpr int64_t kTokensThatMayChange = 8;

struct Draft;

// What a drafter keeps of a sequence while it runs.
struct DraftState {
  virtual ~DraftState() = default;
};

// A request in the engine.
struct Sequence {
  RequestId id = 0;
  Request request;              // Without its prompt.
  std::vector<TokenId> tokens;  // The prompt, and then the answer.
  int64_t prompt_tokens = 0;
  int64_t max_length = 0;
  int64_t emitted = 0;   // The tokens that need no output, or have been in one.
  int64_t computed = 0;  // The tokens whose rows have been through the model, or need not go.
  BlockTable table;
  std::optional<int64_t> cached_tokens;  // Of the prompt, once its first step has held.
  int64_t guided = 0;                    // Its length when the guide last answered.
  std::string allowed;
  int64_t step_tokens = 0;           // Of its piece in the step that is being filled.
  std::vector<BlockKey> media_keys;  // Of the features of each of its media.
  std::unique_ptr<DraftState> draft_state;
  // How much easier to guess it is than others: by n-grams, and by a model.
  LinearFilter<2> draft_bias{{}, {0.5, 0.5}};

  int64_t length() const { return std::ssize(tokens); }
  // The first row whose logits are needed: to score a known token, or else to sample.
  int64_t first_logit_row() const { return (request.logprobs ? emitted : length()) - 1; }
};

// A sequence's part of a step, from its first row that is not computed.
struct Piece {
  Sequence* sequence = nullptr;
  int64_t tokens = 0;
  int64_t logit_rows = 0;     // The last of them.
  int64_t stored = 0;         // These two are as in TokenRun.
  std::vector<Slot> lenders;  // By group, or none.
  Draft* draft = nullptr;
  int64_t draft_rows = 0;    // They follow its tokens, and all have logits.
  bool is_answered = false;  // The step has given it what it was for.
};

// Decides which tokens a step computes. Requests start in the order that they came, each with room
// for all its tokens so far. When the cache runs out, the youngest gives its blocks back and waits.
// Those of a planned batch also leave room for the answers that are under way, as none is in a
// hurry.
class Scheduler {
 public:
  // With `takes_whole`, a sequence starts only if the step can take all of it.
  Scheduler(PrefixCache& cache, int64_t step_tokens, int64_t sequences, bool takes_whole)
      : cache_(cache),
        step_tokens_(step_tokens),
        sequences_(sequences),
        takes_whole_(takes_whole) {}

  void add(Sequence sequence) { waiting_.push_back(std::move(sequence)); }
  // In whatever state it is, if it is there at all.
  void remove(RequestId id);
  // Puts a running sequence back at the head of the queue.
  void set_back(RequestId id);
  // Keeps a sequence's prompt and its first tokens up to `length`, and has it go on from there.
  void truncate(RequestId id, int64_t length);

  // The pieces of the next step. It calls `prepare` whenever sequences may have started, which may
  // add tokens to those that have no piece yet, or remove them.
  std::vector<Piece> next_step(const std::function<void()>& prepare);

  // For tokens from `position` up to `end`, in the step that computes them.
  void add_resume_points(Sequence& sequence, int64_t position, int64_t end);

  // Of full attention, for all that run or are next to, with one more token.
  int64_t wanted_blocks() const;
  std::list<Sequence>& running() { return running_; }
  int64_t running_count() const { return std::ssize(running_); }
  int64_t waiting_count() const { return std::ssize(waiting_); }
  int64_t preemptions() const { return preemptions_; }

 private:
  struct PartialCopy {
    std::vector<Slot> lenders;
    int64_t tokens = 0;
  };

  bool admit();
  PrefixCache::SlotCounts slots_to_come(const Sequence& sequence) const;
  void make_room();
  bool fill(std::vector<Piece>& pieces);
  PartialCopy find_partial_copy(std::list<Sequence>::const_iterator borrower) const;
  bool share(std::span<const Piece> pieces);

  PrefixCache& cache_;
  int64_t step_tokens_;
  int64_t sequences_;
  bool takes_whole_;
  double usual_answer_ = Workload::kUsualAnswer;  // The mean of the latest.
  int64_t answers_ = 0;
  // Lists, so that a sequence keeps its address.
  std::list<Sequence> waiting_;
  std::list<Sequence> running_;
  int64_t preemptions_ = 0;
};

}  // namespace headrace
