#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/sizes.h"
#include "models/core/call.h"
#include "ops/optim/optimizer_state.h"

namespace headrace {

// The rows of one kind in some data.
struct RowCounts {
  int64_t total = 0;
  int64_t distinct = 0;  // Where equal media count once.
  int64_t longest = 0;   // Of one sequence or medium.
  double densest = 0;    // The most that any example has for each of its tokens.
};

// An example's tokens include the rows that it has cross-attention to, as those set its cost.
struct DataShape {
  int64_t examples = 0;
  int64_t tokens = 0;
  int64_t labels = 0;
  int64_t longest = 0;
  double squared_lengths = 0;
  double densest = 0;           // The largest share of any example that is labelled.
  int64_t longest_group = 0;    // Where examples come in groups, which a step takes together.
  ByRowKind<RowCounts> rows{};  // Of text alone they may be left out.

  // Examples of one length, with every token labelled.
  static DataShape uniform(int64_t examples, int64_t length) {
    return {examples,
            examples * length,
            examples * (length - 1),
            length,
            static_cast<double>(examples * length) * static_cast<double>(length),
            1};
  }

  // The length of the example that a typical token is in.
  int64_t example_tokens() const {
    return static_cast<int64_t>(squared_lengths / static_cast<double>(tokens));
  }
};

// What becomes of inner activations when memory cannot hold everything.
enum class Overflow : uint8_t {
  kAuto,       // Whatever is predicted to be fastest, block by block.
  kKeep,       // They stay for as long as optimizer state can make room, and then spill.
  kSpill,      // They go to disk before optimizer state does.
  kRecompute,  // They are recomputed before optimizer state goes to disk.
};

// How a run is spread over processes. Trained parameters are always sharded among all of them.
struct Ranks {
  int32_t count = 1;
  int32_t own = 0;
  int32_t sequence = 1;  // So many neighbours take the same examples, and split their tokens.
  bool splits_experts = false;  // An expert is computed only by the rank that holds it.
  int32_t on_this_host = 1;

  int32_t replicas() const { return count / sequence; }
};

// The choices that decide the order of collectives, so that all ranks must make them alike.
struct Lockstep {
  bool whole_head = true;
  bool halves_inputs = false;
  std::vector<bool> recomputed;  // By stage. If it is empty, each rank chooses.
};

// What other work on the same weights takes between steps, such as answering prompts.
struct LentMemory {
  int64_t workspace_bytes = 0;  // Of the room for temporaries, which no step needs then.
  int64_t process_bytes = 0;
};

struct Job {
  StateFormat format;
  int64_t batch_tokens = 0;
  DataShape data;
  DataShape held_out;
  std::optional<int64_t> micro_batch_tokens;  // Fixed by the user, or by a checkpoint.
  Overflow overflow = Overflow::kAuto;
  bool saves = false;  // Checkpoints are written or read.
  // The gradient of a token's loss depends on the losses of others, so the head is swept twice.
  bool scores_first = false;
  Ranks ranks;
  std::optional<Lockstep> lockstep;
  LentMemory lent;
  int64_t decoding_bytes = 0;  // What the loader of media takes at most.

  int64_t longest_example() const { return std::max(data.longest, held_out.longest); }
  // The most in any step.
  int64_t step_tokens() const {
    return std::clamp(batch_tokens,
                      std::max({longest_example(), data.longest_group, held_out.longest_group}),
                      std::max(data.tokens, held_out.tokens));
  }
  // Of those, the most that one rank gets.
  int64_t rank_tokens() const {
    const int64_t dealt = step_tokens() / ranks.replicas() + longest_example();
    return ceil_div(std::min(dealt, step_tokens()), ranks.sequence);
  }
};

struct Budgets {
  int64_t ram_bytes = 0;
  int64_t vram_bytes = 0;
  int64_t disk_bytes = 0;      // For scratch.
  int64_t baseline_bytes = 0;  // Of the RAM, what the process holds already.
};

}  // namespace headrace
