#pragma once

#include "plan/training/layout.h"

// The memory that a run takes outside the Store.
namespace headrace {

// The peak of what the passes and the update allocate through ATen, gradient sinks included.
int64_t workspace_bytes(const Model& model, const Layout& layout);

// The same for what always runs on the host: loading, packing, and maybe the update.
int64_t host_workspace_bytes(const Model& model, const Layout& layout);

// What the process itself grows by, from planning to the end of the run: in RAM, and on a GPU.
int64_t growth_bytes(const Layout& layout, int threads);
int64_t growth_bytes(std::span<const Entry> entries, int64_t uses, int threads, bool on_gpu);
int64_t gpu_growth_bytes(const Model& model, int64_t tokens);

// On disk: what frozen encoders make of all the data.
int64_t feature_bytes(const Model& model, const Layout& layout, const Job& job);

}  // namespace headrace
