// The kernels of quantised weights, in every build, on buffers of exact size.

#include <bit>
#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "base/sizes.h"
#include "kernels/cpu/kernels.h"
#include "support/basics.h"

namespace headrace::cpu {
namespace {

// From the OCP's Microscaling Formats specification, by code.
constexpr std::array<float, 8> kE2M1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
constexpr std::array<float, 32> kE2M3 = {
    0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1, 1.125, 1.25, 1.375, 1.5, 1.625, 1.75, 1.875,
    2, 2.25,  2.5,  2.75,  3,   3.25,  3.5,  3.75,  4, 4.5,   5,    5.5,   6,   6.5,   7,    7.5};
constexpr std::array kQuantisedFormats = {WeightFormat::kInt8, WeightFormat::kFp6,
                                          WeightFormat::kInt4, WeightFormat::kMxfp4};
// As docs/weights.md has them.
constexpr std::array<float, 16> kLevels = {-64, -47, -36, -28, -21, -14, -8, -3,
                                           2,   8,   14,  20,  27,  35,  45, 56};

float value_of_code(WeightFormat format, int code) {
  if (format == WeightFormat::kInt8) return static_cast<float>(code - 128);
  if (format == WeightFormat::kInt4) return kLevels[code];
  if (format == WeightFormat::kFp6) return code < 32 ? kE2M3[code] : -kE2M3[code - 32];
  return code < 8 ? kE2M1[code] : -kE2M1[code - 8];
}

Matrix floats_as_matrix(std::vector<float>& values, int64_t cols) {
  return {values.data(), DType::kF32, std::ssize(values) / cols, cols, cols};
}

// Codes that are packed one at a time, as the layout is described, and the values they stand for.
struct Coded {
  Coded(WeightFormat format, int64_t rows, int64_t cols)
      : bytes(quantised_bytes(format, rows, cols)),
        scales(rows * cols / kGroupDepth),
        values(rows * cols),
        matrix{{format, rows, cols}, bytes.data(), scales.data()} {}

  void set(int64_t row, int64_t col, int code, int exponent) {
    const int64_t index = row * matrix.cols + col;
    values[index] = std::ldexp(value_of_code(matrix.format, code), exponent);
    if (matrix.format == WeightFormat::kMxfp4) {
      bytes[index / 2] |= code << (col % 2 * 4);
      scales[index / 32] = exponent + 127;
      return;
    }
    const int64_t lines = 1 + 2 * describe(matrix.format).code_bits;
    uint8_t* word =
        &bytes[(row / 16 * ceil_div(matrix.cols, 64) + col / 64) * lines * 64 + row % 16 * 4];
    word[col % 64 / 32 * 2] = (exponent + 127) << 7;
    word[col % 64 / 32 * 2 + 1] = (exponent + 127) >> 1;
    const int64_t line = col % 64 / 4;
    if (line + 1 < lines) word[(1 + line) * 64 + col % 4] |= code;
    if (lines == 9 && line >= 8) word[(line - 7) * 64 + col % 4] |= code << 4;
    for (int64_t part = 0; lines == 13 && line >= 12 && part < 3; ++part) {
      word[(line - 11 + 4 * part) * 64 + col % 4] |= ((code >> (2 * part)) & 3) << 6;
    }
  }

  int codes() const {
    if (matrix.format == WeightFormat::kInt8) return 256;
    return matrix.format == WeightFormat::kFp6 ? 64 : 16;
  }

  std::vector<float> widen_with(const Kernels& kernels, const int64_t* rows = nullptr) const {
    std::vector<float> wide(values.size());
    kernels.widen({matrix, floats_as_matrix(wide, matrix.cols), rows});
    return wide;
  }

  // `x` is cut to bf16.
  std::vector<float> multiply_with(const Kernels& kernels, std::span<const float> x) const {
    std::vector<uint16_t> bits;
    for (const float value : x) bits.push_back(std::bit_cast<uint32_t>(value) >> 16);
    const int64_t rows = std::ssize(x) / matrix.cols;
    std::vector<float> out(rows * matrix.rows);
    kernels.multiply_quantised({{bits.data(), DType::kBF16, rows, matrix.cols, matrix.cols},
                                matrix,
                                floats_as_matrix(out, matrix.rows)});
    return out;
  }

  std::vector<uint8_t> bytes;
  std::vector<uint8_t> scales;
  std::vector<float> values;
  QuantisedMatrix matrix;
};

void for_each_format(const std::function<void(const Kernels&, WeightFormat)>& body) {
  for (const Kernels* kernels : supported_kernels()) {
    for (const WeightFormat format : kQuantisedFormats) {
      SCOPED_TRACE(fmt::format("{} kernels, {}", kernels->name, name_of(format)));
      body(*kernels, format);
    }
  }
}

std::vector<float> random_floats(Dice& dice, int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(dice.between(-99999, 99999)) * 1e-5F;
  return values;
}

TEST(Quantised, EveryCodeDecodesExactlyInEveryPlace) {
  for_each_format([](const Kernels& kernels, WeightFormat format) {
    constexpr int64_t kRows = 256;
    Coded coded(format, kRows, kSlabDepth);
    for (int64_t i = 0; i < kRows * kSlabDepth; ++i) {
      const int64_t row = i / kSlabDepth;
      coded.set(row, i % kSlabDepth, static_cast<int>((row + i % kSlabDepth * 5) % coded.codes()),
                static_cast<int>(i / kGroupDepth % 201) - 100);
    }
    std::vector<int64_t> rows(kRows);
    std::iota(rows.begin(), rows.end(), 0);
    EXPECT_EQ(coded.widen_with(kernels), coded.values);
    EXPECT_EQ(coded.widen_with(kernels, rows.data()), coded.values);
    // One row decodes in registers, and seven share a copy.
    for (int64_t trial = 0; trial < 2 * kSlabDepth; ++trial) {
      std::vector<float> x((trial < kSlabDepth ? 1 : 7) * kSlabDepth);
      x[trial % kSlabDepth] = 127;
      const std::vector<float> out = coded.multiply_with(kernels, x);
      for (int64_t row = 0; row < kRows; ++row) {
        ASSERT_EQ(out[row], 127 * coded.values[row * kSlabDepth + trial % kSlabDepth]);
      }
    }
  });
}

TEST(Quantised, TheLargestCodesOverflowNoSum) {
  for_each_format([](const Kernels& kernels, WeightFormat format) {
    Coded coded(format, 2, kSlabDepth);
    const int last = coded.codes() - 1;
    for (int64_t col = 0; col < kSlabDepth; ++col) {
      coded.set(0, col, last, 0);
      coded.set(1, col, format == WeightFormat::kInt8 ? 0 : last / 2, 0);
    }
    for (const float x : {127.0F, -127.0F}) {
      EXPECT_THAT(
          coded.multiply_with(kernels, std::vector(kSlabDepth, x)),
          testing::ElementsAre(64 * x * coded.values.front(), 64 * x * coded.values.back()));
    }
  });
}

TEST(Quantised, ARowsProductIsNearTheExactOneAndDependsOnNoOtherRow) {
  for_each_format([](const Kernels& kernels, WeightFormat format) {
    for (uint64_t seed = 0; seed < 4; ++seed) {
      Dice dice(seed);
      const int64_t tokens = seed == 0 ? 103 : dice.between(2, 14);
      const int64_t rows = seed == 1 ? 330 : dice.between(1, 70);
      const int64_t cols = round_up(dice.between(1, seed < 2 ? 100 : 900),
                                    format == WeightFormat::kMxfp4 ? kGroupDepth : 1);
      Coded coded(format, rows, cols);
      for (int64_t i = 0; i < rows * cols; ++i) {
        coded.set(i / cols, i % cols, static_cast<int>(dice.between(0, coded.codes() - 1)),
                  static_cast<int>((i / cols + i % cols / kGroupDepth) % 3));
      }
      const std::vector<float> x = random_floats(dice, tokens * cols);
      set_thread_count(3);
      const std::vector<float> all = coded.multiply_with(kernels, x);
      set_thread_count(1);
      for (const int64_t token : {int64_t{0}, tokens / 2, tokens - 1}) {
        const std::span own = std::span(x).subspan(token * cols, cols);
        ASSERT_THAT(std::span(all).subspan(token * rows, rows),
                    testing::ElementsAreArray(coded.multiply_with(kernels, own)));
        for (int64_t row = 0; row < rows; ++row) {
          const float* weights = &coded.values[row * cols];
          const double length =
              std::sqrt(std::inner_product(weights, weights + cols, weights, 0.0));
          ASSERT_NEAR(all[token * rows + row],
                      std::inner_product(own.begin(), own.end(), weights, 0.0), 0.02 * length);
        }
      }
    }
  });
}

TEST(Quantised, RowsThatOutgrowTheScratchMemoryAreMultipliedInShares) {
  for_each_format([](const Kernels& kernels, WeightFormat format) {
    constexpr int64_t kCols = 4096;
    constexpr int64_t kTokens = kSharedScratchBytes / kCols;
    Dice dice(2);
    Coded coded(format, 3, kCols);
    for (int64_t i = 0; i < 3 * kCols; ++i) {
      coded.set(i / kCols, i % kCols, static_cast<int>(dice.between(0, coded.codes() - 1)), 0);
    }
    const std::vector<float> x = random_floats(dice, kTokens * kCols);
    const std::vector<float> all = coded.multiply_with(kernels, x);
    for (const int64_t token : {int64_t{0}, kTokens / 2 - 1, kTokens / 2, kTokens - 1}) {
      const std::span own = std::span(x).subspan(token * kCols, kCols);
      EXPECT_THAT(std::span(all).subspan(token * 3, 3),
                  testing::ElementsAreArray(coded.multiply_with(kernels, own)));
    }
  });
}

TEST(Quantised, DescriptorsGiveTheSizesOfTheStoredFormats) {
  const auto bytes_a_weight = [](WeightFormat format, Grouping grouping = {}) {
    return static_cast<double>(bytes_of({format, 256, 256, {}, grouping})) / (256 * 256);
  };
  EXPECT_EQ(bytes_a_weight(WeightFormat::kInt8), 1.0625);
  EXPECT_EQ(bytes_a_weight(WeightFormat::kFp6), 0.8125);
  EXPECT_EQ(bytes_a_weight(WeightFormat::kInt4), 0.5625);
  EXPECT_EQ(bytes_a_weight(WeightFormat::kMxfp4), 0.5);
  EXPECT_EQ(bytes_a_weight(WeightFormat::kFp8, {128, 128, DType::kF32}), 1 + 4.0 / (128 * 128));
  EXPECT_EQ(bytes_a_weight(WeightFormat::kAwq, {128}), 0.5 + 2.5 / 128);
  EXPECT_EQ(bytes_a_weight(WeightFormat::kGptq, {.depth = 128, .is_reordered = true}),
            0.5 + 2.5 / 128 + 4.0 / 256);
}

TEST(Quantised, EachValueGetsItsNearestCode) {
  for_each_format([](const Kernels& kernels, WeightFormat format) {
    if (format == WeightFormat::kMxfp4) return;
    Dice dice(1);
    constexpr int64_t kRows = 19;
    constexpr int64_t kCols = 150;
    std::vector<float> values = random_floats(dice, kRows * kCols);
    std::fill_n(values.begin(), kGroupDepth, 0);
    const Coded coded(format, kRows, kCols);
    kernels.quantise({values.data(), DType::kF32, kCols, kRows, 1, kCols}, coded.matrix);
    const std::vector<float> wide = coded.widen_with(kernels);
    for (int64_t i = 0; i < kRows * kCols; ++i) {
      float scale = 0;
      with_format<Storage::kSlabs>(format, [&]<WeightFormat Format>() {
        scale = std::bit_cast<float>(
            weight_at<Format>(coded.matrix, i / kCols, i % kCols).scale_bits << 16);
      });
      const float miss = std::abs(wide[i] - values[i]);
      // For int4, half its widest gap, at the largest scale that it tries.
      const double coarse = format == WeightFormat::kInt4 ? 8.5 / (0.88 * 56) : 0.045;
      ASSERT_LE(miss, format == WeightFormat::kInt8 ? 0.0041 : coarse);
      for (int code = 1; code < coded.codes(); ++code) {
        ASSERT_LE(miss, std::abs(value_of_code(format, code) * scale - values[i]) + 1e-6);
      }
    }
  });
}

TEST(Quantised, AValueThatIsNotFiniteReachesTheResult) {
  for_each_format([](const Kernels& kernels, WeightFormat format) {
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      std::vector<float> values(kSlabDepth, 1);
      values[37] = bad;
      Coded coded(format, 1, kSlabDepth);
      for (int64_t col = 0; col < kSlabDepth; ++col) coded.set(0, col, 1, 0);
      EXPECT_FALSE(std::isfinite(coded.multiply_with(kernels, values)[0]));
      if (format == WeightFormat::kMxfp4) continue;
      kernels.quantise({values.data(), DType::kF32, kSlabDepth, 1, 1, kSlabDepth}, coded.matrix);
      EXPECT_FALSE(std::isfinite(coded.multiply_with(kernels, std::vector(kSlabDepth, 1.0F))[0]));
    }
  });
}

}  // namespace
}  // namespace headrace::cpu
