#include "ops/attention/attention_sinks.h"

#include "ops/kernel_choice.h"

namespace headrace {
namespace {

// The plain forms widen this many rows at a time.
constexpr int64_t kSinkRows = 512;

Tensor heads_of(const Tensor& rows, int64_t first, int64_t heads) {
  return rows.slice(0, first, first + kSinkRows).unflatten(1, {heads, -1});
}

}  // namespace

void add_sinks(const Weight& sinks, const Attended& attended) {
  const auto& [out, lse] = attended;
  const int64_t heads = sinks.value.numel();
  expect_rows("add_sinks", "lse", lse, out.size(0), heads, at::kFloat);
  expect_rows("add_sinks", "the result", out, lse.size(0), out.size(1) / heads * heads,
              sinks.value.scalar_type());
  const Kernels* kernels = kernels_for(Operation::kExperts, {out, lse, sinks.value});
  if (kernels != nullptr && kernels->add_sinks != nullptr) {
    kernels->add_sinks({to_matrix(out), to_matrix(lse), to_matrix(sinks.value)});
    return;
  }
  const Tensor scores = sinks.value.to(at::kFloat).unsqueeze(1);
  for (int64_t first = 0; first < out.size(0); first += kSinkRows) {
    const Tensor own = heads_of(lse, first, heads);
    heads_of(out, first, heads).mul_(own.sub(scores).sigmoid_());
    own.copy_(own.logaddexp(scores));
  }
}

void sinks_backward(const Weight& sinks, const Attended& attended, const Tensor& d_out) {
  if (sinks.gradient == nullptr) return;
  const int64_t heads = sinks.value.numel();
  for (int64_t first = 0; first < d_out.size(0); first += kSinkRows) {
    const Tensor dots = heads_of(d_out, first, heads)
                            .to(at::kFloat)
                            .mul(heads_of(attended.out, first, heads))
                            .sum(2);
    const Tensor shares = sinks.value.sub(attended.lse.slice(0, first, first + kSinkRows)).exp_();
    sinks.gradient->for_adding().sub_(shares.mul_(dots).sum(0));
  }
}

int64_t sinks_workspace_bytes(int64_t tokens, int64_t width) {
  return std::min(tokens, kSinkRows) * width * 4 * 4;
}

}  // namespace headrace
