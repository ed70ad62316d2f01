#include "models/blocks/autograd_block.h"

#include "base/sizes.h"
#include "ops/linear/linear.h"
#include "ops/tape.h"

namespace headrace {

AutogradBlock::AutogradBlock(Spec spec, RowKind from, RowKind to)
    : Block(spec.name, {}), spec_(std::move(spec)), from_(from), to_(to) {
  for (const AffineIds ids : spec_.parameters) add_parameters(ids);
}

// No matrix of these stages has more values than its longest side squared.
int64_t AutogradBlock::forward_workspace_bytes(int64_t tokens, const Method& method) const {
  const Cost& cost = spec_.cost;
  const int64_t rows = ceil_div(tokens * cost.values, std::max(cost.values, cost.widest));
  return cost.fixed_bytes + tokens * cost.values * size_of(method.precision) +
         linear_workspace_bytes(rows, cost.widest, std::min(cost.widest, cost.values), method) +
         method.reference_bytes(tokens * cost.values / 2) +
         (cost.heads
              ? attention_workspace_bytes(tokens, cost.heads->heads, cost.heads->head_dim, method)
              : 0);
}

// Each result has a gradient, and a view's is padded to the whole.
int64_t AutogradBlock::workspace_bytes(int64_t tokens, const Method& method) const {
  return forward_workspace_bytes(tokens, method) + spec_.cost.fixed_bytes +
         tokens * spec_.cost.values * (size_of(method.precision) + 2);
}

BlockWork AutogradBlock::work(const Rows& rows) const {
  constexpr int kCalls = 20;
  const Cost& cost = spec_.cost;
  Work forward = Work::sweep(8 * rows.tokens * cost.values,
                             kCalls * static_cast<int>(ceil_div(rows.tokens, rows.example_tokens)));
  forward.product_flops = 2 * static_cast<double>(rows.tokens * cost.products);
  if (cost.heads) {
    forward +=
        Work::attention(rows.tokens * cost.heads->heads, rows.example_tokens, cost.heads->head_dim);
  }
  return {.forward = forward, .backward = forward * 3};
}

template <class Use>
void AutogradBlock::for_each_medium(const Operands& in, const Use& use) const {
  int64_t first = 0;
  int64_t first_out = 0;
  for (const Medium& medium : in.context.media()) {
    const int64_t rows = rows_in(medium, from_);
    Input own{in.input.narrow(0, first, rows), medium, in.weights};
    for (const Tensor& table : in.context.rope_tables()) {
      own.rope_tables.push_back(table.narrow(0, first, rows));
    }
    use(own, first, first_out);
    first += rows;
    first_out += rows_in(medium, to_);
  }
}

void AutogradBlock::forward(const Operands& in, const Tensor& output) const {
  for_each_medium(in, [&](const Input& own, int64_t /*first*/, int64_t first_out) {
    output.narrow(0, first_out, rows_in(own.medium, to_)).copy_(spec_.compute(own));
  });
}

void AutogradBlock::backward(const Operands& in, const Tensor& d_hidden) const {
  for_each_medium(in, [&](const Input& own, int64_t first, int64_t first_out) {
    const Tensor d_x = tape::differentiate(
        [&](const Tensor& x) {
          return spec_.compute({x, own.medium, own.weights, own.rope_tables});
        },
        own.x, d_hidden.narrow(0, first_out, rows_in(own.medium, to_)), in.d_input.defined());
    if (in.d_input.defined()) in.d_input.narrow(0, first, own.x.size(0)).copy_(d_x);
  });
}

}  // namespace headrace
