#pragma once

#include <utility>

#include "kernels/cpu/matmul/tile.h"

// The register tile for operands in panels. It reads them where they lie, and widens bf16 in
// registers where the CPU cannot multiply it. Each sum takes its terms in the order that
// multiply_tile does, so the two give the same bits.
//
// The left operand and the sums are both row tiles: row tile[group of 16 columns][row][16].
namespace headrace::cpu::HEADRACE_ISA {

inline constexpr int kPanelVectors = kPanelColumns / kLanes;
inline constexpr int kMaxSums = kTileRows * kTileVectors;
// There is a tile for each number of rows, and with a check on every access each is slow to
// compile.
#ifdef __SANITIZE_ADDRESS__
inline constexpr int kRowTileHeight = 2;
#else
inline constexpr int kRowTileHeight = std::min(8, kMaxSums / kPanelVectors);
#endif
inline constexpr int kMaxPanels = 3;
// With more rows, what is fetched is further ahead than the first level of the cache reaches. Zen 4
// reads memory faster into the second in any case.
#ifdef __AVX512BF16__
inline constexpr int kRowsForFirstLevel = 0;
#else
inline constexpr int kRowsForFirstLevel = 2;
#endif

template <class T>
inline constexpr int kValuesPerWord = std::is_same_v<T, float> ? 1 : 2;

template <class T>
using RowTileElement = DotFor<T>::Element;

// The first or the second bf16 value of each word.
HEADRACE_INLINE Vec half_of(Vec words, int64_t half) {
  return as_floats(half == 0 ? as_bits(words) << IntVec(16) : as_bits(words) & IntVec(-0x10000));
}

template <class T>
struct PanelProduct {
  const RowTileElement<T>* left;
  const T* panels;
  int64_t panel_stride;
  int64_t depth;  // A multiple of 16.
  float* sums;
  bool adds = false;  // To what `sums` holds.
  // While a line of each panel is multiplied, the same panels are fetched from here, which then
  // moves on by `ahead_step` bytes.
  const T* ahead = panels;
  int64_t ahead_step = 0;
};

template <class T, int Rows, int Panels>
[[gnu::noinline]] void multiply_panel_tile(const PanelProduct<T>& product) {
  using Dot = DotFor<T>;
  constexpr int kVectors = Panels * kPanelVectors;
  constexpr int kPerLine = kValuesPerWord<T>;
  constexpr int64_t kRowWords = kPanelColumns / Dot::kPerWord;
  constexpr int kCacheLevel = Rows <= kRowsForFirstLevel ? 3 : 2;
  const auto sum_at = [&](int i) {
    const int vector = i % kVectors;
    return product.sums + (vector / kPanelVectors * Rows + i / kVectors) * kPanelColumns +
           vector % kPanelVectors * kLanes;
  };
  Vec sums[Rows * kVectors];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * kVectors; ++i) sums[i] = product.adds ? Vec::loadu(sum_at(i)) : Vec(0);

  const auto* words = reinterpret_cast<const float*>(product.left);
  const auto* line = reinterpret_cast<const float*>(product.panels);
  const auto* ahead = reinterpret_cast<const char*>(product.ahead);
  const int64_t stride = product.panel_stride / kPerLine;
  const int64_t ahead_step = product.ahead_step;
  for (int64_t left = product.depth; left > 0; left -= kPanelColumns) {
#pragma GCC unroll 1
    for (int i = 0; i < kPanelColumns / kPerLine; ++i, line += kPanelColumns, ahead += ahead_step) {
#pragma GCC unroll 4
      for (int s = 0; s < Panels; ++s) __builtin_prefetch(ahead + s * stride * 4, 0, kCacheLevel);
#pragma GCC unroll 2
      for (int half = 0; half < kPerLine / Dot::kPerWord; ++half, ++words) {
        Vec columns[kVectors];
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) {
          columns[v] = Vec::loadu(line + v / kPanelVectors * stride + v % kPanelVectors * kLanes);
          if constexpr (kPerLine > Dot::kPerWord) columns[v] = half_of(columns[v], half);
        }
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) {
          const Vec word(words[r * kRowWords]);
#pragma GCC unroll 16
          for (int v = 0; v < kVectors; ++v) {
            sums[r * kVectors + v] = Dot::multiply_add(word, columns[v], sums[r * kVectors + v]);
          }
        }
      }
    }
    words += (Rows - 1) * kRowWords;
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * kVectors; ++i) sums[i].store(sum_at(i));
}

template <class T, int Rows>
void multiply_panels_of(PanelProduct<T> product, int64_t panels) {
  constexpr int kMost = std::min(kMaxPanels, kMaxSums / (Rows * kPanelVectors));
  static constexpr std::array kTiles = {multiply_panel_tile<T, Rows, 1>,
                                        multiply_panel_tile<T, Rows, std::min(kMost, 2)>,
                                        multiply_panel_tile<T, Rows, kMost>};
  while (panels > 0) {
    // One panel alone has too few sums to hide their latency.
    const int64_t taken = std::min<int64_t>(panels == 4 ? 2 : panels, kMost);
    kTiles[taken - 1](product);
    panels -= taken;
    product.panels += taken * product.panel_stride;
    product.ahead += taken * product.panel_stride;
    product.sums += taken * Rows * kPanelColumns;
  }
}

// For row tiles of up to kRowTileHeight rows.
template <class T>
void multiply_panels(const PanelProduct<T>& product, int64_t rows, int64_t panels) {
  static constexpr auto kByRows = []<int... Index>(std::integer_sequence<int, Index...>) {
    return std::array{multiply_panels_of<T, Index + 1>...};
  }(std::make_integer_sequence<int, kRowTileHeight>());
  kByRows[rows - 1](product, panels);
}

// Rows, shared evenly among the fewest row tiles.
class RowTiles {
 public:
  explicit RowTiles(int64_t rows, int64_t most = kRowTileHeight)
      : rows_(rows), count_(ceil_div(rows, most)) {}

  int64_t count() const { return count_; }
  int64_t first_row(int64_t row_tile) const { return rows_ * row_tile / count_; }
  int64_t rows(int64_t row_tile) const { return first_row(row_tile + 1) - first_row(row_tile); }

 private:
  int64_t rows_;
  int64_t count_;
};

// Calls body(at, offset) for each vector of a row of `width`, padded, in a row tile of `rows` rows.
template <class Body>
HEADRACE_INLINE void for_each_in_row_tile(int64_t width, int64_t row, int64_t rows,
                                          const Body& body) {
  for (int64_t first = 0; first < width; first += kPanelColumns) {
#pragma GCC unroll 4
    for (int64_t lane = 0; lane < kPanelColumns; lane += kLanes) {
      body(first + lane, first * rows + row * kPanelColumns + lane);
    }
  }
}

template <class T>
void put_in_row_tile(const T* from, int64_t width, int64_t row, int64_t rows,
                     RowTileElement<T>* row_tile) {
  for_each_in_row_tile(width, row, rows, [&](int64_t at, int64_t offset) {
    store(row_tile + offset, at + kLanes <= width
                                 ? load(from + at)
                                 : load(from + at, std::max<int64_t>(width - at, 0)));
  });
}

// Whether each column of b is a row of whole words in memory, which can be transposed as such.
inline bool has_columns_of_words(const Matrix& b) {
  return b.row_stride == 1 && b.col_stride % values_per_word(b.dtype) == 0 &&
         reinterpret_cast<uintptr_t>(b.data) % sizeof(float) == 0;
}

// The part [first, first + depth) of the panel that starts at b's column `col`.
template <class T>
void pack_panel(const Matrix& b, int64_t col, int64_t first, int64_t depth, T* to) {
  constexpr int64_t kPerWord = kValuesPerWord<T>;
  const T* from = row_of<T>(b, first) + col * b.col_stride;
  const int64_t cols = std::min(kPanelColumns, b.cols - col);
  const int64_t quick =
      cols == kPanelColumns && has_columns_of_words(b) ? round_down(depth, kLanes * kPerWord) : 0;
  for (int64_t at = 0; at < quick; at += kLanes * kPerWord) {
    for (int64_t c = 0; c < kPanelColumns; c += kLanes) {
      transpose_words(from + c * b.col_stride + at, b.col_stride / kPerWord,
                      reinterpret_cast<float*>(to + at * kPanelColumns) + c, kPanelColumns);
    }
  }
  for (int64_t at = quick; at < padded_for_panels(depth); ++at) {
    T* step = to + index_in_panels(0, at, 0, b.dtype);
    for (int64_t c = 0; c < kPanelColumns; ++c) {
      step[c * kPerWord] = c < cols && at < depth ? from[at * b.row_stride + c * b.col_stride] : 0;
    }
  }
}

inline void pack_panels(const Matrix& b, void* panels) {
  with_type(b.dtype, [&]<class T>(T) {
    parallel_ranges(b.cols, kPanelColumns, [&](int64_t col, int64_t /*end*/) {
      pack_panel(b, col, 0, b.rows, static_cast<T*>(panels) + col * padded_for_panels(b.rows));
    });
  });
}

}  // namespace headrace::cpu::HEADRACE_ISA
