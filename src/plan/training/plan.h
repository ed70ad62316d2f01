#pragma once

#include "plan/hardware/machine.h"
#include "plan/training/replay.h"
#include "plan/training/slots.h"

namespace headrace {

struct PlannedBytes : Footprint {
  int64_t remote_bytes = 0;

  // So many copies of an entry.
  void add_entry(const Layout& layout, size_t id, int64_t copies = 1) {
    const int64_t bytes = layout.entries[id].extent_bytes() * copies;
    layout.remote[id] ? void(remote_bytes += bytes) : add(layout.entries[id].home, bytes);
  }
};

// Every choice about memory. The engine executes it, and decides nothing else.
struct Plan {
  Layout layout;
  std::shared_ptr<const Layout> sample;  // That the choices were made on, if it is not the whole.
  Depths depths;
  Slots slots;

  PlannedBytes store;           // Of the entries, the slots and the features.
  int64_t feature_bytes = 0;    // On disk: the outputs of frozen encoders.
  int64_t workspace_bytes = 0;  // Temporaries, where the device computes.
  int64_t process_bytes = 0;    // The interpreter, libraries, stacks and tables.
  int64_t driver_bytes = 0;     // A GPU's context and libraries, and small tensors.
  int64_t ram_bytes = 0;        // The peak of the whole process.
  int64_t vram_bytes = 0;
  Prediction prediction;
};

// All of these are pure functions.

// The fastest plan that a search finds within the budgets, by replaying each candidate. With room
// to spare it keeps everything in memory. It shrinks micro-batches only for a clear gain, since
// they decide the last bits of the result.
std::optional<Plan> find_plan(const Model& model, const Job& job, const Hardware& hardware,
                              const Budgets& budgets);

// The plan that takes the least RAM and device memory, with no prediction. It depends on no rate.
Plan smallest_plan(const Model& model, const Job& job, const Hardware& hardware,
                   const Budgets& budgets);

// The least scratch space of any plan that fits in memory, of which there must be one.
int64_t least_scratch_bytes(const Model& model, const Job& job, const Hardware& hardware,
                            const Budgets& budgets);

// Bytes by tier and purpose, the choices, and the prediction.
Json to_json(const Plan& plan, const Model& model);
Json to_json(const Footprint& bytes, int64_t remote_bytes = 0);

}  // namespace headrace
