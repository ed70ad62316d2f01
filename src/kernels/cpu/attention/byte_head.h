#pragma once

#include "kernels/cpu/attention/plain_head.h"
#include "kernels/cpu/matmul/byte_tile.h"

// A key head in int8, whose codes are multiplied as bytes where they lie. A query, and a query's
// weights in a span, are each split into rows of bytes: two, which hold 15 bits between them, or in
// fp32 three. Those sums are exact, so a result's bits do not depend on what shares its tile.
namespace headrace::cpu::HEADRACE_ISA {

// How many steps of a row make one of the row before it.
inline constexpr float kFineSteps = 254;

// A row of the left operand. Its codes follow it: `Parts` rows of them, from the coarsest on.
template <int Parts>
struct SplitRow {
  float scale;      // Of the finest step.
  float totals[3];  // Of each row's codes.

  // At least what it takes with `count` values.
  static constexpr int64_t bytes_for(int64_t count) { return 4 * count; }
  const uint32_t* codes() const { return reinterpret_cast<const uint32_t*>(this + 1); }

  // Of the `count` values that value_at(offset) gives, a vector at a time.
  template <class Values>
  HEADRACE_INLINE void fill(int64_t count, const Values& value_at) {
    Vec largest(0);
    for (int64_t at = 0; at < count; at += kLanes) largest = larger(largest, value_at(at).abs());
    const float step = max_lanes(largest) * (1.0F / 127);
    const Vec inverse(step > 0 ? 1 / step : 0);
    auto* bytes = reinterpret_cast<uint8_t*>(this + 1);
    Vec sums[3] = {Vec(0), Vec(0), Vec(0)};
    for (int64_t at = 0; at < count; at += kLanes) {
      Vec rest = value_at(at) * inverse;
#pragma GCC unroll 3
      for (int64_t part = 0; part < Parts; ++part) {
        const Vec code = rest.round();
        store_bytes(bytes + part * count + at, as_bits(code + Vec(kSumBase)) & IntVec(0xff));
        sums[part] = sums[part] + code;
        rest = (rest - code) * Vec(kFineSteps);
      }
    }
    for (int part = 0; part < Parts; ++part) totals[part] = sum_lanes(sums[part]);
    // A NaN has no code, and comes back through the scale.
    scale = std::isnan(totals[0]) ? totals[0]
                                  : step / (Parts == 2 ? kFineSteps : kFineSteps * kFineSteps);
  }
};

// Some rows by some panels, whose depth may lie in several blocks.
struct SplitProduct {
  const uint8_t* left;  // Of SplitRows.
  int64_t left_stride;
  const uint8_t* const* heads;
  const uint8_t* const* next;  // The same lines of these are fetched.
  int64_t blocks;
  int64_t first;  // Where the panels start in each head.
  int64_t lines;  // Of a panel, in each.
  float* sums;    // A row tile, which it adds to.
  int64_t tile_rows;
};

template <ByteSum Sum, int Parts, int Rows, int Panels>
[[gnu::noinline]] void multiply_split_tile(const SplitProduct& product) {
  constexpr int kVectors = Panels * kPanelVectors;
  constexpr float kOffset = Sum == ByteSum::kWidePairs ? 0 : kWideOffset;
  const auto row_at = [&](int row) {
    return reinterpret_cast<const SplitRow<Parts>*>(product.left + row * product.left_stride);
  };
  const int64_t stride = product.lines * kLineBytes;
  const int64_t words = product.blocks * product.lines;
  Words sums[Parts * Rows * kVectors] = {};
  for (int64_t block = 0, word = 0; block < product.blocks; ++block) {
    const uint8_t* line = product.heads[block] + product.first;
    const int64_t lead = product.next[block] - product.heads[block];
#pragma GCC unroll 1
    for (int64_t left = product.lines; left > 0; --left, ++word, line += kLineBytes) {
      Words codes[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const uint8_t* from = line + v / kPanelVectors * stride + v % kPanelVectors * kLanes * 4;
        if (v % kPanelVectors == 0) __builtin_prefetch(from + lead, 0, 2);
        codes[v] = load_words(from);
      }
#pragma GCC unroll 32
      for (int i = 0; i < Parts * Rows * kVectors; ++i) {
        const uint32_t own =
            row_at(i / kVectors / Parts)->codes()[i / kVectors % Parts * words + word];
        sums[i] = add_products<Sum>(sums[i], codes[i % kVectors], repeated(own));
      }
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * kVectors; ++i) {
    const int v = i % kVectors;
    const SplitRow<Parts>& row = *row_at(i / kVectors);
    const auto total = [&](int part) {
      const float codes = row.totals[part];
      const Words offset = repeated(static_cast<int32_t>(std::isnan(codes) ? 0 : codes * kOffset));
      return floats_of(sums[(i / kVectors * Parts + part) * kVectors + v] - offset);
    };
    float* to = product.sums +
                (v / kPanelVectors * product.tile_rows + i / kVectors) * kPanelColumns +
                v % kPanelVectors * kLanes;
    Vec sum = fmadd(total(0), Vec(kFineSteps), total(1));
    if constexpr (Parts == 3) sum = fmadd(sum, Vec(kFineSteps), total(2));
    store(to, fmadd(sum, Vec(row.scale), load(to)));
  }
}

template <ByteSum Sum, int Parts>
void multiply_split_rows(const SplitProduct& whole, int64_t panels) {
  constexpr int kMostPanels = kPanelVectors <= 2 ? 2 : 1;
  constexpr int kMostRows = kPanelVectors == 1 ? std::min(4, kRowTileHeight) : 1;
  static constexpr auto kTiles = []<int... Index>(std::integer_sequence<int, Index...>) {
    return std::array{
        multiply_split_tile<Sum, Parts, Index / kMostPanels + 1, Index % kMostPanels + 1>...};
  }(std::make_integer_sequence<int, kMostRows * kMostPanels>());
  for (int64_t panel = 0; panel < panels; panel += kMostPanels) {
    for (int64_t row = 0; row < whole.tile_rows; row += kMostRows) {
      SplitProduct product = whole;
      product.left += row * whole.left_stride;
      product.first += panel * whole.lines * kLineBytes;
      product.sums += (panel * whole.tile_rows + row) * kPanelColumns;
      kTiles[(std::min<int64_t>(whole.tile_rows - row, kMostRows) - 1) * kMostPanels +
             std::min<int64_t>(panels - panel, kMostPanels) - 1](product);
    }
  }
}

template <int Parts>
void multiply_split(const SplitProduct& product, int64_t panels) {
  with_byte_sum(false, [&]<ByteSum Sum>() {
    multiply_split_rows<Sum == ByteSum::kPairs ? ByteSum::kWidePairs : Sum, Parts>(product, panels);
  });
}

// As PlainHead.
template <class T>
class Int8Head {
 public:
  using Value = T;
  using Weight = float;
  static constexpr int kParts = std::is_same_v<T, float> ? 3 : 2;
  using Split = SplitRow<kParts>;

  Int8Head(const PagedArgs& args, int64_t kv_head) : args_(args), kv_head_(kv_head) {}

  int64_t bytes() const { return layout_.bytes(); }
  uint8_t* in(int64_t block) const {
    return reinterpret_cast<uint8_t*>(row_of<Bf16>(args_.blocks, block)) + kv_head_ * bytes();
  }

  void store(const T* k, const T* v, int64_t block, int64_t token) const {
    uint8_t* head = in(block);
    uint8_t codes[kMaxHeadDim];
    encode(k, codes, head + layout_.key_scale(token));
    uint8_t* key = head + layout_.key(token, 0);
    for (int64_t at = 0; at < padded(); at += 4) {
      std::memcpy(key + at * kPanelColumns, codes + at, 4);
    }
    encode(v, codes, head + layout_.value_scale(token));
    for (int64_t first = 0; first < padded(); first += kPanelColumns) {
      uint8_t* value = head + layout_.value(token, first);
#pragma GCC unroll 16
      for (int64_t at = 0; at < kPanelColumns; ++at) value[4 * at] = codes[first + at];
    }
  }

  // NOLINTNEXTLINE(readability-non-const-parameter)
  void put_query(const T* query, int64_t row, int64_t /*rows*/, float* queries) const {
    reinterpret_cast<Split*>(queries + row * padded())->fill(padded(), [&](int64_t at) {
      return vector_at(query, at);
    });
  }

  void score(const KeySpan& span, const float* queries, int64_t rows, float* scores) const {
    std::fill_n(scores, span.count * kBlockTokens * rows, 0.0F);
    for (int64_t i = 0; i < span.count; ++i, scores += kBlockTokens * rows) {
      for (const int64_t at : {layout_.key_scale(0), layout_.value_scale(0)}) {
        __builtin_prefetch(span.next[i] + at, 0, 2);
      }
      multiply_split<kParts>({reinterpret_cast<const uint8_t*>(queries), Split::bytes_for(padded()),
                              span.heads + i, span.next + i, 1, 0, padded() / 4, scores, rows},
                             kBlockTokens / kPanelColumns);
      const auto* scales = reinterpret_cast<const Bf16*>(span.heads[i] + layout_.key_scale(0));
      for (int64_t row = 0; row < rows; ++row) {
        for_each_in_row_tile(kBlockTokens, row, rows, [&](int64_t at, int64_t offset) {
          HEADRACE_ISA::store(scores + offset, load(scores + offset) * load(scales + at));
        });
      }
    }
  }

  void add_values(const KeySpan& span, const float* weights, int64_t rows, float* out) const {
    constexpr int64_t kStride = Split::bytes_for(kKeySpan);
    alignas(64) uint8_t split[kRowTileHeight * kStride];
    for (int64_t row = 0; row < rows; ++row) {
      auto* own = reinterpret_cast<Split*>(split + row * kStride);
      own->fill(span.count * kBlockTokens, [&](uint64_t key) {
        const uint8_t* head = span.heads[key / kBlockTokens];
        const uint64_t lane = key % kPanelColumns;
        return load(weights + (key - lane) * rows + row * kPanelColumns + lane) *
               load(reinterpret_cast<const Bf16*>(head + layout_.value_scale(key % kBlockTokens)));
      });
    }
    multiply_split<kParts>({split, kStride, span.heads, span.next, span.count, layout_.value(0, 0),
                            kBlockTokens / 4, out, rows},
                           padded() / kPanelColumns);
  }

 private:
  int64_t padded() const { return layout_.padded_dim; }

  HEADRACE_INLINE Vec vector_at(const T* from, int64_t at) const {
    return at + kLanes <= args_.head_dim
               ? load(from + at)
               : load(from + at, std::max<int64_t>(args_.head_dim - at, 0));
  }

  // It divides, so that every device finds the same codes.
  void encode(const T* from, uint8_t* codes, uint8_t* scale_to) const {
    IntVec largest(0);
    for (int64_t at = 0; at < padded(); at += kLanes) {
      largest = larger_size(largest, vector_at(from, at));
    }
    auto* bits = reinterpret_cast<Bf16*>(scale_to);
    HEADRACE_ISA::store(bits, Vec(largest_size(largest) / 127), 1);
    const Vec scale(std::bit_cast<float>(uint32_t{*bits} << 16));
    for (int64_t at = 0; at < padded(); at += kLanes) {
      const Vec share = (vector_at(from, at) / scale) & (scale > Vec(0));
      const Vec shifted = at::vec::clamp(share, Vec(-127), Vec(127)) + Vec(kSumBase + kWideOffset);
      store_bytes(codes + at, as_bits(shifted) & IntVec(0xff));
    }
  }

  const PagedArgs& args_;
  int64_t kv_head_;
  ByteHead layout_{padded_for_panels(args_.head_dim)};
};

}  // namespace headrace::cpu::HEADRACE_ISA
