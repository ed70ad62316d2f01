#pragma once

#include "tasks/graph/graph_task.h"

namespace headrace::graph {

// Classifies every node from all of its neighbours, with no sampling. It goes layer by layer, so
// that each node is computed once in each, from a table of the layer before.
//
// Writes the folder's predictions and embeddings, and returns the loss and the accuracy of each
// split. It frees the inputs once they are read. Throws Stopped if asked to stop.
Json predict(const GraphTask::Parts& parts);

}  // namespace headrace::graph
