#pragma once

#include "ops/weight.h"

// Row look-ups. They move too few bytes for a tuned kernel to matter.
namespace headrace {

Tensor embed(const Weight& table, const Tensor& ids);

// Adds the rows of d_out to the table's sink, in order. Rows whose id is `frozen_id` add nothing.
void embed_backward(const Weight& table, const Tensor& ids, const Tensor& d_out,
                    std::optional<int64_t> frozen_id = std::nullopt);

}  // namespace headrace
