#include "ops/cross_entropy.h"

#include <algorithm>

#include "base/error.h"
#include "ops/kernel_choice.h"

namespace headrace {

CrossEntropy cross_entropy(const Tensor& logits, const Tensor& targets,
                           std::optional<at::ScalarType> gradient_type, float scale) {
  const int64_t rows = targets.numel();
  const int64_t vocabulary = logits.size(1);
  expect_rows("cross_entropy", "the logits", logits, rows, vocabulary, at::kFloat);
  CrossEntropy result{.losses = logits.new_empty({rows})};
  if (gradient_type) result.d_logits = logits.view(*gradient_type).narrow(1, 0, vocabulary);

  if (const cpu::Kernels* kernels = kernels_for(logits)) {
    const Tensor ids = targets.contiguous();
    const auto [low, high] = std::ranges::minmax(std::span(ids.data_ptr<int64_t>(), rows));
    HEADRACE_CHECK(low >= 0 && high < vocabulary,
                   "cross_entropy: expected targets below {}, got {} to {}", vocabulary, low, high);
    kernels->cross_entropy({to_matrix(logits), ids.data_ptr<int64_t>(),
                            result.losses.data_ptr<float>(), to_matrix(result.d_logits), scale});
    return result;
  }
  const Tensor log_probabilities = logits.log_softmax(1);
  const Tensor index = targets.unsqueeze(1);
  result.losses = log_probabilities.gather(1, index).neg().squeeze(1);
  if (gradient_type) {
    result.d_logits.copy_(log_probabilities.exp_()
                              .scatter_add_(1, index, logits.new_full({rows, 1}, -1))
                              .mul_(scale));
  }
  return result;
}

}  // namespace headrace
