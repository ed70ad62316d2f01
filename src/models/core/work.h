#pragma once

#include <cstdint>

// What a call costs, in units that a hardware profile has rates for.
namespace headrace {

struct Work {
  // Attention's backward pass has five products to the two of its forward pass.
  static constexpr double kAttentionBackward = 2.5;

  double product_flops = 0;
  double attention_flops = 0;
  double values = 0;  // Read or written: by loops over elements, and by products as they pack.
  double calls = 0;

  static Work product(int64_t rows, int64_t cols, int64_t depth) {
    return {.product_flops = 2 * static_cast<double>(rows * cols) * static_cast<double>(depth),
            .values = static_cast<double>(rows * cols + (rows + cols) * depth),
            .calls = 1};
  }

  // The forward pass, where each query of each head sees `keys` on average. Its blocks at the
  // diagonal are half wasted, and each score takes an exponential.
  static Work attention(int64_t queries, int64_t keys, int64_t head_dim) {
    constexpr int64_t kWastedKeys = 24;
    constexpr int64_t kSoftmaxDepth = 12;
    return {.attention_flops = 4 * static_cast<double>(queries * (keys + kWastedKeys)) *
                               static_cast<double>(head_dim + kSoftmaxDepth),
            .values = static_cast<double>(4 * queries * head_dim),
            .calls = 1};
  }

  static Work sweep(int64_t values, int calls = 1) {
    return {.values = static_cast<double>(values), .calls = static_cast<double>(calls)};
  }

  Work operator+(const Work& other) const {
    return {product_flops + other.product_flops, attention_flops + other.attention_flops,
            values + other.values, calls + other.calls};
  }
  Work operator*(double factor) const {
    return {product_flops * factor, attention_flops * factor, values * factor, calls * factor};
  }
  Work& operator+=(const Work& other) { return *this = *this + other; }
};

struct BlockWork {
  Work forward;
  Work recompute;  // The forward pass as far as the saved tensors.
  Work backward;
};

// The rows of one call.
struct Rows {
  int64_t tokens = 0;
  int64_t example_tokens = 0;  // The length of the example that a typical token is in.
  int64_t adapter_rank = 0;    // With an adapter, the weights themselves get no gradient.
  // For cross-attention: the encoder's rows that are projected, and that each token sees.
  int64_t encoder_rows = 0;
  int64_t seen_rows = 0;
};

}  // namespace headrace
