#include "models/head.h"

#include "base/sizes.h"
#include "ops/cross_entropy.h"
#include "ops/linear.h"
#include "ops/norm.h"

namespace headrace {
namespace {

// Vocabularies are round numbers, and rows that far apart would all share one set of the cache.
int64_t padded_width(int64_t vocabulary) { return round_up(vocabulary, 64) + 32; }

}  // namespace

int64_t Head::workspace_bytes(int64_t tokens, DType precision) const {
  return tokens *
             (padded_width(spec_.vocabulary) * 4 + spec_.hidden * (2 * size_of(precision) + 4)) +
         norm_workspace_bytes(tokens, spec_.hidden);
}

void Head::logits(const Weights& weights, const Tensor& input, const Tensor& out) const {
  linear(norm(input, weights[spec_.norm], spec_.epsilon), {weights[spec_.projection]}, out);
}

Tensor Head::loss(const Weights& weights, const Tensor& input, const Targets& targets,
                  int64_t chunk_rows, const Tensor& d_hidden, float scale) const {
  const Affine projection{weights[spec_.projection]};
  const bool training = d_hidden.defined();
  if (training) d_hidden.zero_();
  Tensor total = input.new_zeros({}, at::kDouble);
  const int64_t count = targets.rows.numel();
  const int64_t chunks = ceil_div(count, chunk_rows);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const auto part = [&](const Tensor& all) {
      return all.slice(0, count * chunk / chunks, count * (chunk + 1) / chunks);
    };
    const Tensor rows = input.index_select(0, part(targets.rows));
    const Tensor normed = norm(rows, weights[spec_.norm], spec_.epsilon);
    const Tensor logits =
        new_rows(rows, padded_width(spec_.vocabulary), DType::kF32).narrow(1, 0, spec_.vocabulary);
    linear(normed, projection, logits);
    const CrossEntropy result =
        cross_entropy(logits, part(targets.ids),
                      training ? std::optional(input.scalar_type()) : std::nullopt, scale);
    total.add_(result.losses.sum(at::kDouble));
    if (!training) continue;

    const Tensor d_normed = new_rows(rows, spec_.hidden, DType::kF32);
    linear_input_gradient(result.d_logits, projection, d_normed);
    linear_weight_gradient(result.d_logits, projection, normed);
    const Tensor& d_rows = normed;
    norm_backward(rows, weights[spec_.norm], spec_.epsilon, d_normed, d_rows);
    d_hidden.index_copy_(0, part(targets.rows), d_rows);
  }
  return total;
}

}  // namespace headrace
