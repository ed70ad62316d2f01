#include "ops/optim/optimizer_state.h"

#include <c10/util/accumulate.h>

#include <array>

#include "base/error.h"
#include "base/sizes.h"
#include "ops/noise.h"

namespace headrace {
namespace {

constexpr std::array kMomentTypes = {at::kFloat, at::kBFloat16, at::kByte};

Tensor thresholds_of(const Tensor& weights) {
  const Tensor hash = indices_of(weights).mul_(kThresholdFirstFactor);
  hash.bitwise_xor_(hash.bitwise_right_shift(kThresholdFold));
  return high_half(hash.mul_(kThresholdSecondFactor));
}

void round_at(const Tensor& random, const Tensor& values, const Tensor& out) {
  out.view(at::kShort).copy_(random.add_(values.view(at::kInt)).bitwise_right_shift_(16));
}

// Each value's scale, from its block's.
Tensor spread(const Tensor& scales, int64_t count) {
  return scales.unsqueeze(1).expand({-1, kMomentBlock}).flatten().narrow(0, 0, count);
}

Tensor from_codes(const Tensor& codes, int32_t top) {
  return codes.to(at::kInt).add_(kByteOne - top).bitwise_left_shift_(kByteShift).view(at::kFloat);
}

// Also sets the scales.
Tensor to_codes(const Tensor& magnitudes, const Tensor& scales, const Tensor& random, int32_t top) {
  const Tensor padded = magnitudes.new_zeros({scales.numel(), kMomentBlock});
  padded.flatten().narrow(0, 0, magnitudes.numel()).copy_(magnitudes);
  scales.copy_(padded.amax(1));
  const Tensor factors = scales.reciprocal().masked_fill_(scales.eq(0), 0);
  return magnitudes.mul(spread(factors, magnitudes.numel()))
      .view(at::kInt)
      .add_(random.bitwise_left_shift(kByteShift - 16))
      .bitwise_right_shift_(kByteShift)
      .sub_(kByteOne - top)
      .clamp_(0, top);
}

}  // namespace

int64_t StateFormat::bytes(int64_t count) const {
  if (moments == Moments::kByte) return 8 * ceil_div(count, kMomentBlock) + 2 * count;
  return count * ((moments == Moments::kF32 ? 8 : 4) + (keeps_low_halves() ? 2 : 0));
}

const char* name_of(Moments moments) {
  return std::array{"adamw", "adamw-bf16", "adamw-8bit"}[static_cast<size_t>(moments)];
}

const char* name_of(DType precision) {
  return std::array{"fp32", "bf16", "fp16"}[static_cast<size_t>(precision)];
}

AdamWState view_adamw_state(std::span<std::byte> bytes, int64_t count, const StateFormat& format,
                            c10::Device device) {
  HEADRACE_CHECK(std::ssize(bytes) == format.bytes(count),
                 "adamw: expected {} bytes of state for {} weights, got {}", format.bytes(count),
                 count, bytes.size());
  const auto take = [&](at::IntArrayRef shape, at::ScalarType type) {
    Tensor view =
        view_memory(bytes.data(), c10::multiply_integers(shape), type, device).view(shape);
    bytes = bytes.subspan(view.nbytes());
    return view;
  };
  AdamWState state{format.moments};
  if (format.moments == Moments::kByte) {
    state.scales = take({ceil_div(count, kMomentBlock), 2}, at::kFloat);
  }
  state.first_moment = take({count}, kMomentTypes[static_cast<size_t>(format.moments)]);
  state.second_moment = take({count}, state.first_moment.scalar_type());
  if (format.keeps_low_halves()) state.low = take({count}, at::kShort);
  return state;
}

Tensor master_weights(const Tensor& weights, const AdamWState& state) {
  if (!state.low.defined()) return weights.to(at::kFloat, false, true);
  const Tensor thresholds = thresholds_of(weights);
  const Tensor rest = thresholds.add(state.low).bitwise_and_(0xffff).sub_(thresholds);
  return weights.view(at::kShort).to(at::kInt).bitwise_left_shift_(16).add_(rest).view(at::kFloat);
}

void write_master(const Tensor& master, const Tensor& weights, const AdamWState& state,
                  int32_t key) {
  if (weights.scalar_type() == at::kFloat) {
    weights.copy_(master);
  } else if (state.low.defined()) {
    round_at(thresholds_of(weights), master, weights);
    state.low.copy_(master.view(at::kInt));
  } else {
    round_at(high_half(noise_for(weights, key)), master, weights);
  }
}

std::pair<Tensor, Tensor> read_moments(const AdamWState& state) {
  if (state.moments != Moments::kByte) {
    return {state.first_moment.to(at::kFloat, false, true),
            state.second_moment.to(at::kFloat, false, true)};
  }
  const int64_t count = state.first_moment.numel();
  const Tensor codes = state.first_moment.bitwise_and(127);
  const Tensor magnitudes = from_codes(codes, 127).masked_fill_(codes.eq(0), 0);
  const Tensor shares = magnitudes.where(state.first_moment.lt(128), magnitudes.neg());
  return {shares.mul_(spread(state.scales.select(1, 0), count)),
          from_codes(state.second_moment, 255).mul_(spread(state.scales.select(1, 1), count))};
}

void write_moments(const Tensor& first, const Tensor& second, const AdamWState& state,
                   int32_t key) {
  if (state.moments == Moments::kF32) {
    state.first_moment.copy_(first);
    state.second_moment.copy_(second);
    return;
  }
  const Tensor random = noise_for(first, key);
  if (state.moments == Moments::kBF16) {
    round_at(high_half(random), first, state.first_moment);
    round_at(low_half(random), second, state.second_moment);
    return;
  }
  state.first_moment.copy_(to_codes(first.abs(), state.scales.select(1, 0), high_half(random), 127)
                               .add_(first.signbit(), 128));
  state.second_moment.copy_(to_codes(second, state.scales.select(1, 1), low_half(random), 255));
}

}  // namespace headrace
