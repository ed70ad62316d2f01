#pragma once

#include "cluster/dispatcher.h"

namespace headrace {

struct TracedRequest {
  double seconds = 0;  // Of its arrival.
  int64_t prompt_tokens = 0;
  int64_t output_tokens = 0;
  std::vector<uint64_t> block_ids;  // Equal ones stand for equal prefixes.
};

struct Cluster {
  WorkerModel worker;  // All are alike, but for their roles.
  int32_t workers = 1;
  int32_t prefill_workers = 0;  // Of those. If there are any, the others only decode.
  RoutingPolicy policy;
};

// What became of a request.
struct Fate {
  bool is_served = false;
  int64_t cached_tokens = 0;
  double first_token_seconds = 0;
  double token_seconds = 0;  // The mean over its answer.
};

// Replays a trace, which is in order of arrival, at `rate` times its own pace. A Dispatcher routes
// it. The workers go step by step as the engine's scheduler does, at the model's costs, and keep
// caches of their own, of which the dispatcher knows no more than it would of real ones.
std::vector<Fate> simulate(std::span<const TracedRequest> trace, const Cluster& cluster,
                           double rate);

}  // namespace headrace
