#include "ops/embedding.h"

namespace headrace {

Tensor embed(const Weight& table, const Tensor& ids) { return table.value.index_select(0, ids); }

void embed_backward(const Weight& table, const Tensor& ids, const Tensor& d_out,
                    std::optional<int64_t> frozen_id) {
  if (table.gradient == nullptr) return;
  const Tensor rows = new_rows(d_out, d_out.size(1), DType::kF32).copy_(d_out);
  if (frozen_id) rows.masked_fill_(ids.eq(*frozen_id).unsqueeze(1), 0);
  table.gradient->for_adding().index_add_(0, ids, rows);
}

}  // namespace headrace
