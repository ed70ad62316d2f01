#pragma once

#include "ops/optim/optimizer.h"
#include "table/table.h"

// Adam for the rows of an fp32 table, as torch.optim.SparseAdam computes it: a row's moments, and
// here its decay too, move only in the steps that use it. It runs on the host, where the rows are.
namespace headrace {

// Zeros: for each row of `weights`, its first moments and then its second.
std::unique_ptr<Table> make_moments(const Table& weights, const TableOptions& options);

// `gradients` has a row for each index. Those of one row are summed first.
void update_rows(Table& weights, Table& moments, const Tensor& indices, const Tensor& gradients,
                 AdamWStep step);

}  // namespace headrace
