#include "ops/optim/optimizer.h"

#include <cmath>

#include "ops/kernel_choice.h"

namespace headrace {
namespace {

void expect_flat(const char* argument, const Tensor& tensor, int64_t count, at::ScalarType type) {
  expect_rows("adamw", argument, tensor.unsqueeze(0), 1, count, type);
}

}  // namespace

void load_weights(const Tensor& source, const Tensor& weights, const AdamWState& state) {
  if (state.low.defined()) {
    write_master(source.to(at::kFloat), weights, state, 0);
  } else {
    weights.copy_(source);
  }
}

Tensor round_gradient(const Tensor& sum, const Tensor& out) {
  expect_flat("the sum", sum, out.numel(), at::kFloat);
  expect_flat("the gradient", out, out.numel(), out.scalar_type());
  if (const Kernels* kernels = kernels_for(Operation::kRoundGradient, {sum, out})) {
    const Tensor squares = sum.new_zeros({kSquareSums}, at::kDouble);
    kernels->round_gradient(to_matrix(sum), to_matrix(out), squares.data_ptr<double>());
    return squares.sum();
  }
  out.copy_(sum);
  return sum.square().sum().to(at::kDouble);
}

void adamw(const AdamWStep& step, const Tensor& gradient, const Tensor& weights,
           const AdamWState& state) {
  const int64_t count = state.first_moment.numel();
  const at::ScalarType type = state.low.defined() ? at::kBFloat16 : weights.scalar_type();
  expect_flat("the weights", weights, count, type);
  expect_flat("the gradient", gradient, count, type);
  const double decay_factor = 1 - step.learning_rate * step.weight_decay;
  const double step_size = step.learning_rate / (1 - std::pow(step.beta1, step.step));
  const double root_bias = std::sqrt(1 - std::pow(step.beta2, step.step));
  const auto weight_key = static_cast<int32_t>(step.noise);
  const auto moment_key = static_cast<int32_t>(step.noise >> 32);

  const auto operation =
      static_cast<Operation>(static_cast<int>(Operation::kAdamW) + static_cast<int>(state.moments));
  if (const Kernels* kernels = kernels_for(operation, {weights, gradient, state.first_moment})) {
    kernels->adamw(
        {.weights = to_matrix(weights),
         .gradient = to_matrix(gradient),
         .low = state.low.defined() ? static_cast<uint16_t*>(state.low.data_ptr()) : nullptr,
         .moments = state.moments,
         .first_moment = state.first_moment.data_ptr(),
         .second_moment = state.second_moment.data_ptr(),
         .scales = state.scales.defined() ? state.scales.data_ptr<float>() : nullptr,
         .weight_key = weight_key,
         .moment_key = moment_key,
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
  const auto [first, second] = read_moments(state);
  first.lerp_(g, 1 - step.beta1);
  second.mul_(step.beta2).addcmul_(g, g, 1 - step.beta2);
  const Tensor denominator = second.sqrt().div_(root_bias).add_(step.epsilon);
  const Tensor master = master_weights(weights, state).mul_(decay_factor);
  write_master(master.addcdiv_(first, denominator, -step_size), weights, state, weight_key);
  write_moments(first, second, state, moment_key);
}

}  // namespace headrace
