#pragma once

#include "ops/tensor.h"

// How AdamW's state is stored. Checkpoints hold these bytes, so they never change their meaning.
//
// With fp32 moments, a bf16 weight stands for an exact fp32 master: weight = (bits + threshold) >>
// 16, and the low half of the bits is kept. The threshold is a hash of the weight's position in its
// slice, so it can be undone. With one threshold for all, weights from a bf16 file would all stand
// still until their masters had moved half a step, and training would run on stale weights. Spread
// thresholds make the weights follow the masters on average, from the first update on.
//
// The lean formats keep no master. They round weights and moments up or down at random, so that
// each is right on average however small its change.
namespace headrace {

struct StateFormat {
  DType precision = DType::kBF16;  // Of the weights.
  Moments moments = Moments::kF32;

  bool keeps_low_halves() const { return precision == DType::kBF16 && moments == Moments::kF32; }
  // Of the state of a slice of this many weights. All zeros is the state before the first update.
  int64_t bytes(int64_t count) const;
};

// As --optimizer and --precision spell them.
const char* name_of(Moments moments);
const char* name_of(DType precision);

// The state of a slice is one buffer, in this order.
struct AdamWState {
  Moments moments = Moments::kF32;
  Tensor scales;  // fp32 [blocks, 2], with Moments::kByte only.
  Tensor first_moment;
  Tensor second_moment;
  Tensor low;  // int16, if the format keeps it.
};

AdamWState view_adamw_state(std::span<std::byte> bytes, int64_t count, const StateFormat& format,
                            c10::Device device = c10::kCPU);

// What the stored bits stand for, in fp32.
Tensor master_weights(const Tensor& weights, const AdamWState& state);
std::pair<Tensor, Tensor> read_moments(const AdamWState& state);

// The references for storing them. Random bits are a function of `key` and the index.
void write_master(const Tensor& master, const Tensor& weights, const AdamWState& state,
                  int32_t key);
void write_moments(const Tensor& first, const Tensor& second, const AdamWState& state, int32_t key);

}  // namespace headrace
