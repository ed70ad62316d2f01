#include "ops/nn/cross_entropy.h"

#include <ATen/ops/arange.h>

#include <limits>

#include "ops/kernel_choice.h"

namespace headrace {
namespace {

void check_tile(const LogitTile& tile, const Tensor& targets, const Tensor& totals) {
  const int64_t rows = targets.numel();
  expect_rows("cross_entropy", "the logits", tile.logits, rows, tile.logits.size(1), at::kFloat);
  expect_rows("cross_entropy", "the targets", targets.unsqueeze(0), 1, rows, at::kLong);
  expect_rows("cross_entropy", "the totals", totals, rows, kSoftmaxTotals, at::kFloat);
}

SoftmaxArgs softmax_args(const LogitTile& tile, const Tensor& targets, const Tensor& totals) {
  return {to_matrix(tile.logits), targets.data_ptr<int64_t>(), tile.first_id, to_matrix(totals),
          tile.cap > 0 ? 1 / tile.cap : 0};
}

Tensor target_mask(const LogitTile& tile, const Tensor& targets) {
  return at::arange(tile.first_id, tile.first_id + tile.logits.size(1), targets.options())
      .eq(targets.unsqueeze(1));
}

}  // namespace

void add_to_softmax_totals(const LogitTile& tile, const Tensor& targets, const Tensor& totals) {
  check_tile(tile, targets, totals);
  if (const Kernels* kernels =
          kernels_for(Operation::kCrossEntropy, {totals, targets, tile.logits})) {
    kernels->softmax_totals(softmax_args(tile, targets, totals));
    return;
  }
  const Tensor largest = totals.narrow(1, 0, 1);
  if (tile.first_id == 0) {
    totals.zero_();
    largest.fill_(std::numeric_limits<float>::lowest());
  }
  const Tensor maximum = tile.logits.amax(1, true).maximum(largest);
  totals.narrow(1, 1, 1)
      .mul_(largest.sub(maximum).exp_())
      .add_(tile.logits.sub(maximum).exp_().sum(1, true));
  totals.select(1, 2).add_(tile.logits.mul(target_mask(tile, targets)).sum(1));
  largest.copy_(maximum);
}

Tensor losses_of(const Tensor& totals) {
  const Tensor wide = totals.to(at::kDouble);
  return wide.select(1, 1).log().add_(wide.select(1, 0)).sub_(wide.select(1, 2));
}

Tensor softmax_gradient(const LogitTile& tile, const Tensor& targets, const Tensor& totals,
                        at::ScalarType type, float scale) {
  check_tile(tile, targets, totals);
  Tensor d_logits = tile.logits.view(type).narrow(1, 0, tile.logits.size(1));
  if (const Kernels* kernels =
          kernels_for(Operation::kCrossEntropy, {totals, targets, tile.logits})) {
    kernels->softmax_gradient(softmax_args(tile, targets, totals), to_matrix(d_logits), scale);
    return d_logits;
  }
  const Tensor shares = tile.logits.sub(totals.narrow(1, 0, 1)).exp_().div_(totals.narrow(1, 1, 1));
  shares.sub_(target_mask(tile, targets).to(at::kFloat)).mul_(scale);
  if (tile.cap > 0) shares.mul_(tile.logits.div(tile.cap).square_().neg_().add_(1));
  return d_logits.copy_(shares);
}

}  // namespace headrace
