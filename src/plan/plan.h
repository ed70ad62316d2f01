#pragma once

#include <string>

#include "plan/layout.h"

namespace headrace {

// What becomes of inner activations that do not fit in memory.
enum class Overflow : uint8_t {
  kAuto,  // Spill them if the disk has room, as that is faster.
  kSpill,
  kRecompute,
};

struct Job {
  DType precision = DType::kBF16;
  int64_t step_tokens = 0;  // The most in any step.
  int64_t longest_example = 0;
  std::optional<int64_t> micro_batch_tokens;  // The user's choice.
  Overflow overflow = Overflow::kAuto;
};

struct Machine {
  bool shared_memory = true;  // The device computes in host memory.
  int threads = 1;
  int64_t baseline_bytes = 0;  // What the process holds before the plan is carried out.
};

struct Budgets {
  int64_t ram_bytes = 0;
  int64_t vram_bytes = 0;
  int64_t disk_bytes = 0;
  std::string disk_limit;  // What sets disk_bytes, for the refusal.
};

// Every choice about memory. The engine executes it, and decides nothing else.
struct Plan {
  StepShape shape;
  int64_t head_chunk_rows = 0;
  int32_t recomputed_stages = 0;  // The first so many.
  Layout layout;
  Slots slots;

  Footprint store;              // Of the entries and the slots.
  int64_t workspace_bytes = 0;  // Temporaries and gradient sinks.
  int64_t ram_bytes = 0;        // The peak of the whole process.
};

// A pure function. It keeps in memory as much as the budgets allow, most valuable first, and
// shrinks micro-batches only where nothing else helps, since they decide the last bits of the
// result. If no plan fits it throws InputError, naming a budget that would.
Plan make_plan(const Model& model, const Job& job, const Machine& machine, const Budgets& budgets);

// As RUN/plan.json holds it.
std::string plan_json(const Plan& plan, const Model& model);

}  // namespace headrace
