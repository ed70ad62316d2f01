// The kernels on buffers of exact size and several threads, so that the sanitizers see any stray
// access or race. ops/ops_test.cpp compares all their values with the references.

#include "kernels/cpu/kernels.h"

#include <bit>
#include <cstring>
#include <deque>
#include <numeric>

#include "base/parallel.h"
#include "base/sizes.h"
#include "support/basics.h"

namespace headrace::cpu {
namespace {

// Holds small whole numbers at first, whose products and sums are exact in either type.
class Buffer {
 public:
  Buffer(Dice& dice, DType dtype, int64_t rows, int64_t cols, bool transposed = false)
      : bytes_(rows * cols * size_of(dtype)),
        matrix_{bytes_.data(), dtype, rows, cols, transposed ? 1 : cols, transposed ? rows : 1} {
    for (int64_t i = 0; i < rows * cols; ++i) {
      const auto value = static_cast<float>(dice.between(-2, 2));
      std::memcpy(&bytes_[i * size_of(dtype)],
                  reinterpret_cast<const char*>(&value) + 4 - size_of(dtype), size_of(dtype));
    }
  }

  const Matrix& operator*() const { return matrix_; }
  template <class T = float>
  T* data() const {
    return static_cast<T*>(matrix_.data);
  }
  const std::vector<char>& bytes() const { return bytes_; }

  float at(int64_t row, int64_t col) const {
    const int64_t index = row * matrix_.row_stride + col * matrix_.col_stride;
    if (matrix_.dtype == DType::kF32) return data()[index];
    return std::bit_cast<float>(uint32_t{data<uint16_t>()[index]} << 16);
  }

 private:
  std::vector<char> bytes_;
  Matrix matrix_;
};

void for_each_trial(uint64_t trials,
                    const std::function<void(const Kernels&, DType, uint64_t)>& body) {
  for (const Kernels* kernels : supported_kernels()) {
    for (uint64_t seed = 0; seed < trials; ++seed) {
      SCOPED_TRACE(fmt::format("{} kernels, seed {}", kernels->name, seed));
      body(*kernels, seed % 2 == 0 ? DType::kF32 : DType::kBF16, seed);
    }
  }
}

TEST(Kernels, ProductsOfWholeNumbersAreExact) {
  set_thread_count(3);
  for_each_trial(24, [](const Kernels& kernels, DType dtype, uint64_t seed) {
    Dice dice(seed);
    const int64_t m = dice.between(1, 70);
    const int64_t n = dice.between(1, 110);
    const int64_t k = dice.between(1, 70) + (seed < 4 ? kMaxSinglePassDepth : 0);
    const Buffer a(dice, dtype, m, k, seed / 2 % 2 == 0);
    const Buffer b(dice, dtype, k, n, seed / 4 % 2 == 0);
    const Buffer addend(dice, dtype, m, n);
    const Buffer bias(dice, dtype, 1, n);
    const Buffer out(dice, DType::kF32, m, n);
    kernels.gemm({*a, *b, *out, *addend, *bias, *out});
    const Buffer panels(dice, dtype, padded_for_panels(k), padded_for_panels(n));
    const Buffer again(dice, DType::kF32, m, n);
    kernels.pack_panels(*b, panels.data<void>());
    kernels.gemm({*a, {panels.data<void>(), dtype, k, n}, *again, *addend, *bias, *again, true});
    ASSERT_EQ(again.bytes(), out.bytes());
    for (int64_t i = 0; i < m * n; ++i) {
      float sum = addend.at(i / n, i % n) + bias.at(0, i % n);
      for (int64_t j = 0; j < k; ++j) sum += a.at(i / n, j) * b.at(j, i % n);
      ASSERT_EQ(out.at(i / n, i % n), sum);
    }
  });
}

// Runs every other kernel, and returns all that they wrote.
std::vector<char> run_the_rest(const Kernels& kernels, DType dtype, uint64_t seed) {
  Dice dice(seed);
  const int64_t rows = dice.between(2, 170);
  const int64_t dim = 2 * dice.between(1, 40);
  std::deque<Buffer> buffers;
  const auto make = [&](int64_t height, int64_t width, DType type) -> const Buffer& {
    return buffers.emplace_back(dice, type, height, width);
  };
  const auto vectors = [&](int64_t count) { return *make(rows, count * dim, dtype); };
  const auto floats = [&](int64_t count) { return make(1, count, DType::kF32).data(); };

  const std::array<int64_t, 3> starts = {0, dice.between(1, rows - 1), rows};
  const AttentionArgs attention{vectors(2),
                                vectors(1),
                                vectors(1),
                                vectors(2),
                                *make(rows, 2, DType::kF32),
                                starts,
                                dim,
                                dice.between(0, 1) * 37,
                                0.1F};
  kernels.attention(attention);
  std::vector<float> scratch(4 * rows * round_up(dim, kAttentionPadding));
  kernels.attention_backward(attention,
                             {vectors(2), vectors(2), vectors(1), vectors(1), scratch.data()});

  std::vector<int32_t> table(ceil_div(rows, kBlockTokens));
  std::iota(table.rbegin(), table.rend(), 0);
  std::vector<PagedRow> places(rows);
  for (int32_t row = 0; row < rows; ++row) places[row] = {0, row, table[row / kBlockTokens]};
  const Matrix blocks = *make(std::ssize(table), keys_in_block(1, padded_for_panels(dim)), dtype);
  const PagedArgs paged{attention.q,   attention.k,  attention.v, vectors(2),       blocks,
                        places.data(), table.data(), dim,         attention.window, 0.1F};
  kernels.paged_store(paged);
  kernels.paged_attention(paged);

  const NormArgs norm{vectors(2), *make(1, dim, dtype),
                      dice.flip() ? *make(1, dim, dtype) : Matrix(), 0.1F};
  kernels.norm(norm, vectors(2));
  kernels.norm_backward(norm, {vectors(2), vectors(2), vectors(2),
                               floats(ceil_div(rows, kNormRowsPerSum) * 2 * dim)});
  kernels.rope(vectors(3), *make(rows, dim, DType::kF32), dim, false);
  kernels.activate({vectors(3), vectors(3), vectors(3), vectors(3), vectors(3), vectors(3)});
  kernels.activate({vectors(3), vectors(3), vectors(3), vectors(3), {}, {}, Curve::kGelu});
  const std::vector<int64_t> targets(rows, dim - 1);
  const SoftmaxArgs softmax{*make(rows, dim, DType::kF32), targets.data(), 0,
                            *make(rows, 3, DType::kF32)};
  kernels.softmax_totals(softmax);
  kernels.softmax_gradient(softmax, vectors(1), 0.5F);

  const int64_t count = 3 * rows * dim + 1;
  const Matrix gradient = *make(1, count, dtype);
  std::vector<double> squares(kSquareSums);
  kernels.round_gradient(*make(1, count, DType::kF32), gradient, squares.data());
  *floats(1) = static_cast<float>(std::reduce(squares.begin(), squares.end()));
  for (const Moments moments : {Moments::kF32, Moments::kBF16, Moments::kByte}) {
    const bool lean = moments != Moments::kF32;
    const int64_t halves = moments == Moments::kByte ? ceil_div(count, 2) : count * (lean ? 1 : 2);
    kernels.adamw({.weights = *make(1, count, dtype),
                   .gradient = gradient,
                   .low = lean ? nullptr : make(1, count, DType::kBF16).data<uint16_t>(),
                   .moments = moments,
                   .first_moment = make(1, halves, DType::kBF16).data<void>(),
                   .second_moment = make(1, halves, DType::kBF16).data<void>(),
                   .scales = floats(2 * ceil_div(count, kMomentBlock)),
                   .step_size = 0.1F,
                   .one_minus_beta2 = 1,
                   .epsilon = 1});
  }

  std::vector<char> all;
  for (const Buffer& buffer : buffers) {
    all.insert(all.end(), buffer.bytes().begin(), buffer.bytes().end());
  }
  return all;
}

TEST(Kernels, TheNumberOfThreadsChangesNoBit) {
  for_each_trial(6, [](const Kernels& kernels, DType dtype, uint64_t seed) {
    set_thread_count(1);
    const std::vector<char> alone = run_the_rest(kernels, dtype, seed);
    set_thread_count(3);
    EXPECT_TRUE(run_the_rest(kernels, dtype, seed) == alone);
  });
}

}  // namespace
}  // namespace headrace::cpu
