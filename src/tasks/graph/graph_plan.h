#pragma once

#include <malloc.h>

#include "ops/workspace.h"
#include "run/run_folder.h"
#include "tasks/graph/data/batches.h"

namespace headrace::graph {

// What a run's libraries, threads and buffers take beyond all that is counted.
inline constexpr int64_t kUncountedBytes = 64 * kMiB;

// How a pass over all nodes is cut up. No budget has a say in it, and so none in the result.
struct ChunkLimits {
  ChunkLimits(const NetworkShape& shape, const StoredGraph& graph);

  int64_t encoded_nodes;
  int64_t targets;
  int64_t edges;
};

struct GraphJob {
  const GraphOptions& options;
  const GraphData& data;
  const StoredGraph& graph;
  const Network& network;
  const RunFolder& folder;
  // Of the largest batch for training, and for scoring. The second may be empty.
  std::vector<HopSize> trained;
  std::vector<HopSize> scored;
  int64_t steps = 0;
};

// Room for the largest batch that there can be comes first. The rest of the RAM goes to the edges,
// the nodes' inputs and their moments, each of which lives there if it fits and else has a cache.
struct GraphPlan {
  int64_t workspace_bytes = 0;  // Of tensors on the host, in training or in prediction.
  int64_t device_bytes = 0;     // The same on a GPU.
  int64_t edge_ram_bytes = 0;
  int64_t input_ram_bytes = 0;
  int64_t moment_ram_bytes = 0;
  // In prediction: for the table that a layer reads and the one that it writes, and the least for
  // one that is only being written.
  int64_t layer_ram_bytes = 0;
  int64_t written_ram_bytes = 0;
  int64_t checkpoint_bytes = 0;
  int64_t output_bytes = 0;
  int64_t scratch_bytes = 0;
  Json json;
};

// The host's temporaries of one phase, which go back to the system with it.
inline ScopedWorkspace begin_phase(const GraphPlan& plan) {
  malloc_trim(0);
  return {{"temporaries", plan.workspace_bytes + kUncountedBytes}};
}

// Throws InputError, naming the smallest budget that works, if the run does not fit.
GraphPlan plan_graph(const GraphJob& job, const Hardware& hardware, const Budgets& budgets,
                     const Remarks& remarks);

}  // namespace headrace::graph
