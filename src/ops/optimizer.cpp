#include "ops/optimizer.h"

#include <ATen/ops/arange.h>

#include <cmath>

#include "base/error.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

void expect_flat(const char* argument, const Tensor& tensor, int64_t count, at::ScalarType type) {
  expect_rows("adamw", argument, tensor.unsqueeze(0), 1, count, type);
}

Tensor thresholds_of(const Tensor& weights) {
  const Tensor hash = at::arange(weights.numel(), weights.options().dtype(at::kInt));
  hash.mul_(cpu::kThresholdFirstFactor).bitwise_xor_(hash.bitwise_right_shift(cpu::kThresholdFold));
  return hash.mul_(cpu::kThresholdSecondFactor).bitwise_right_shift_(16).bitwise_and_(0xffff);
}

void set_master(const Tensor& master, const Tensor& weights, const AdamWState& state) {
  if (!state.low.defined()) {
    weights.copy_(master);
    return;
  }
  const Tensor bits = master.view(at::kInt);
  weights.view(at::kShort).copy_(thresholds_of(weights).add_(bits).bitwise_right_shift_(16));
  state.low.copy_(bits);
}

}  // namespace

AdamWState view_adamw_state(std::span<std::byte> bytes, DType precision) {
  const int64_t count = std::ssize(bytes) / adamw_state_bytes(precision);
  const Tensor moments = view_bytes(bytes.first(8 * count), {2, count}, DType::kF32);
  AdamWState state{moments[0], moments[1]};
  if (precision != DType::kF32) {
    state.low = view_bytes(bytes.subspan(8 * count), {count}, precision).view(at::kShort);
  }
  return state;
}

void start_adamw(const Tensor& source, const Tensor& weights, const AdamWState& state) {
  if (source.dtype() == weights.dtype()) {
    weights.copy_(source);
    if (state.low.defined()) state.low.zero_();
  } else {
    set_master(source.to(at::kFloat), weights, state);
  }
  state.first_moment.zero_();
  state.second_moment.zero_();
}

Tensor master_weights(const Tensor& weights, const AdamWState& state) {
  if (!state.low.defined()) return weights.clone();
  const Tensor thresholds = thresholds_of(weights);
  const Tensor rest = thresholds.add(state.low).bitwise_and_(0xffff).sub_(thresholds);
  return weights.view(at::kShort).to(at::kInt).bitwise_left_shift_(16).add_(rest).view(at::kFloat);
}

double round_gradient(const Tensor& sum, const Tensor& out) {
  expect_flat("the sum", sum, out.numel(), at::kFloat);
  expect_flat("the gradient", out, out.numel(), out.scalar_type());
  if (const cpu::Kernels* kernels = kernels_for(sum)) {
    return kernels->round_gradient(to_matrix(sum), to_matrix(out));
  }
  out.copy_(sum);
  return sum.square().sum().item<double>();
}

void adamw(const AdamWStep& step, const Tensor& gradient, const Tensor& weights,
           const AdamWState& state) {
  const int64_t count = state.first_moment.numel();
  const at::ScalarType type = state.low.defined() ? at::kBFloat16 : at::kFloat;
  expect_flat("the weights", weights, count, type);
  expect_flat("the gradient", gradient, count, type);
  const double decay_factor = 1 - step.learning_rate * step.weight_decay;
  const double step_size = step.learning_rate / (1 - std::pow(step.beta1, step.step));
  const double root_bias = std::sqrt(1 - std::pow(step.beta2, step.step));

  if (const cpu::Kernels* kernels = kernels_for(weights)) {
    kernels->adamw(
        {.weights = to_matrix(weights),
         .gradient = to_matrix(gradient),
         .low = state.low.defined() ? static_cast<uint16_t*>(state.low.data_ptr()) : nullptr,
         .first_moment = state.first_moment.data_ptr<float>(),
         .second_moment = state.second_moment.data_ptr<float>(),
         .gradient_scale = static_cast<float>(step.gradient_scale),
         .decay_factor = static_cast<float>(decay_factor),
         .step_size = static_cast<float>(step_size),
         .root_bias = static_cast<float>(root_bias),
         .beta2 = static_cast<float>(step.beta2),
         .one_minus_beta1 = static_cast<float>(1 - step.beta1),
         .one_minus_beta2 = static_cast<float>(1 - step.beta2),
         .epsilon = static_cast<float>(step.epsilon)});
    return;
  }
  const Tensor g = gradient.to(at::kFloat).mul(step.gradient_scale);
  state.first_moment.lerp_(g, 1 - step.beta1);
  state.second_moment.mul_(step.beta2).addcmul_(g, g, 1 - step.beta2);
  const Tensor denominator = state.second_moment.sqrt().div_(root_bias).add_(step.epsilon);
  const Tensor master = master_weights(weights, state).mul_(decay_factor);
  set_master(master.addcdiv_(state.first_moment, denominator, -step_size), weights, state);
}

}  // namespace headrace
