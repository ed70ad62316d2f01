#include "ops/nn/dropout.h"

#include <cmath>

#include "ops/kernel_choice.h"
#include "ops/noise.h"

namespace headrace {

void drop(const Dropout& dropout, const Tensor& x, const Tensor& out, const Tensor& addend) {
  for (const Tensor& tensor : {x, out, addend}) {
    expect_rows("dropout", "a matrix", tensor, x.size(0), x.size(1));
  }
  const auto key = static_cast<int32_t>(dropout.key + dropout.first_token * x.size(1));
  const auto threshold = static_cast<int32_t>(std::lround(dropout.rate * 0x1p16F));
  if (const Kernels* kernels = kernels_for(Operation::kDropout, {x, out, addend})) {
    kernels->dropout({to_matrix(x), to_matrix(out), to_matrix(addend), key, threshold});
    return;
  }
  const Tensor kept = x.masked_fill(high_half(noise_for(x, key)).lt(threshold).view(x.sizes()), 0);
  out.copy_(addend.defined() ? kept.to(at::kFloat).add(addend) : kept);
}

}  // namespace headrace
