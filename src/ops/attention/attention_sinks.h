#pragma once

#include "ops/attention/attention.h"
#include "ops/linear/weight.h"

// A sink is one more score in each head's softmax, which is learned and whose value is zero.
namespace headrace {

// Turns what attention gave into what it gives with these sinks. From that, attention_backward
// yields the gradients of q, k and v as it is.
void add_sinks(const Weight& sinks, const Attended& attended);

// Adds to the sinks' gradient, if they have one. `attended` is as add_sinks left it.
void sinks_backward(const Weight& sinks, const Attended& attended, const Tensor& d_out);

// Of either, where the result is [tokens, width].
int64_t sinks_workspace_bytes(int64_t tokens, int64_t width);

}  // namespace headrace
