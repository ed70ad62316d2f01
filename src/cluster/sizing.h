#pragma once

#include "cluster/simulator.h"

namespace headrace {

// `headrace plan --task cluster`: what a trace comes to under this policy and under those that it
// is compared with. With targets, also how fast a trace this cluster can serve, and how many
// workers this one needs. `on_replay` is called before each, and may throw.
Json size_cluster(std::vector<TracedRequest> trace, const Cluster& cluster, double rate,
                  const std::function<void()>& on_replay);

}  // namespace headrace
