#pragma once

#include <ATen/ops/empty.h>

#include "base/random.h"
#include "base/sizes.h"
#include "ops/linear/weight.h"
#include "ops/selfcheck/self_check.h"

// A self-check runs one operation on random arguments, and returns all that it wrote.
namespace headrace {

using Results = std::vector<Tensor>;

// Seeded arguments. Two of these, made alike, give the same ones in the same order.
class Arguments {
 public:
  Arguments(const SelfCheck& check, DType dtype, c10::Device device)
      : check_(check), dtype_(dtype), device_(device) {}

  DType dtype() const { return dtype_; }
  c10::Device device() const { return device_; }
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_bits(check_.seed, draws_++) % (high - low + 1));
  }
  bool flip() { return between(0, 1) == 1; }
  int64_t size() { return between(1, check_.max_size); }
  int64_t rounded(int64_t size) const { return round_up(size, check_.multiple); }
  int64_t width() { return rounded(size()); }

  Tensor vector(int64_t size, std::optional<DType> dtype = std::nullopt) {
    const Tensor values = at::empty({size}, at::kFloat);
    for (float& value : std::span(values.data_ptr<float>(), size)) {
      value = static_cast<float>(between(-(1 << 20), 1 << 20)) * 0x1p-19F;
    }
    return values.to(scalar_type(dtype.value_or(dtype_))).to(device_);
  }

  // Each has `base`, and random bits where `mask` has them.
  Tensor bytes(int64_t count, uint8_t mask, uint8_t base = 0) {
    const Tensor values = at::empty({count}, at::kByte);
    for (uint8_t& value : std::span(values.data_ptr<uint8_t>(), count)) {
      value = base | (between(0, 255) & mask);
    }
    return values;
  }

  // Often a slice of wider rows, whose other columns are NaN and must never be read.
  Tensor matrix(int64_t rows, int64_t cols, std::optional<DType> dtype = std::nullopt) {
    const Tensor values = vector(rows * cols, dtype).view({rows, cols});
    return values.new_full({rows, cols + rounded(between(0, 2))}, NAN)
        .narrow(1, 0, cols)
        .copy_(values);
  }

  Weight weight(const Tensor& value, GradientSink& sink) {
    sink = {.sum = vector(value.numel(), DType::kF32).view(value.sizes()), .empty = flip()};
    return {.value = value, .gradient = &sink};
  }

 private:
  SelfCheck check_;
  DType dtype_;
  c10::Device device_;
  uint64_t draws_ = 0;
};

Results try_recurrent(Arguments& make);
Results try_grouped(Arguments& make);
Results try_row_copy(Arguments& make);
Results try_stacked_product(Arguments& make);
Results try_traversal(Arguments& make);

}  // namespace headrace
