#pragma once

#include "kernels/cuda/access.h"

// Products with quantised weights on tensor cores, and widening.
//
// The weights are the 16 x 16 operand of mma.m16n8k16, and 8 tokens are the other. Codes are exact
// in bf16, so they go in unscaled, and each group's fp32 sum is scaled afterwards. An instruction
// does not care in what order outputs and depth come, so each thread takes the words that lie side
// by side in memory, and no weight passes through shared memory.
namespace headrace::cuda {

#ifdef __CUDACC__
// Every thread of the warp must call it.
__device__ __forceinline__ void multiply_fragments(const uint32_t (&a)[4], const uint32_t (&b)[2],
                                                   float (&sums)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// a b + c, on pairs of bf16. It keeps subnormal numbers.
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Each of the four low nibbles of `picks` chooses among the eight bytes of the other two.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  return __byte_perm(low, high, picks);
}
#endif

// The low nibble of each byte becomes the int8 code of its level.
template <WeightFormat Format>
__device__ __forceinline__ uint32_t look_up_levels(uint32_t codes) {
  uint32_t table[4] = {};
  HEADRACE_EACH_OF(i, 16) table[i / 4] |= (units_of(Format, i) + 128U) << (i % 4 * 8);
  const uint32_t low = codes & 0x07070707U;
  const uint32_t picks = pick_bytes(low | (low >> 4), 0, 0x20);
  const uint32_t is_high = ((codes >> 3) & 0x01010101U) * 0xff;
  return (pick_bytes(table[0], table[1], picks) & ~is_high) |
         (pick_bytes(table[2], table[3], picks) & is_high);
}

// The codes in bytes 0 and 2 of a word, as a pair of bf16.
template <WeightFormat Format>
__device__ __forceinline__ uint32_t decode_pair(uint32_t codes) {
  if constexpr (describe(Format).fraction_bits == 0) {
    // 128 plus the low seven bits, less 128 or 256.
    return multiply_add_pairs((codes & 0x007f007fU) | 0x43004300U, 0x3f803f80U,
                              (codes & 0x00800080U) ^ 0xc380c380U);
  }
  // One product moves the sign and the rest into place, where they mean 2^-126 of their value.
  return multiply_add_pairs((codes & 0x003f003fU) * 0x410U & 0x81f081f0U, 0x7e807e80U, 0);
}

struct alignas(8) WordPair {
  uint32_t words[2];
};

// Which two outputs of a panel a thread has, and which of each instruction's four quads of depth.
__device__ __forceinline__ int this_pair() { return this_lane() / 4; }
__device__ __forceinline__ int this_quad() { return this_lane() % 4; }

// Where an instruction's four codes are in a slab, if a thread has eight neighbours of each group.
__device__ __forceinline__ int depth_in_rows(int step) {
  return step / 2 * 32 + 8 * this_quad() + step % 2 * 4;
}

// A thread's share of a slab: for each of four instructions, four codes of each of its outputs.
template <WeightFormat Format>
struct SlabShare {
  static constexpr int kLoads = Folding(Format).stored / 4;
  static constexpr bool kInRows = storage_of(Format) == Storage::kRows;

  WordPair scales = {};
  WordPair stored[kLoads] = {};

  __device__ __forceinline__ void fetch(const QuantisedMatrix& weights, int64_t panel,
                                        int64_t slab) {
    if constexpr (kInRows) {
      HEADRACE_EACH_OF(i, 4) {
        const int64_t row = panel * kPanelColumns + int64_t{2} * this_pair() + i % 2;
        const int64_t col = slab * kSlabDepth + i / 2 * kGroupDepth;
        if (row >= weights.rows || col >= weights.cols) continue;
        const int64_t group = (row * weights.cols + col) / kGroupDepth;
        stored[i / 2].words[i % 2] =
            reinterpret_cast<const uint32_t*>(weights.data)[4 * group + this_quad()];
        scales.words[i % 2] |= bits_of_power(weights.scales[group]) << (i / 2 * 16);
      }
    } else {
      const uint8_t* start =
          weights.data + (panel * slabs_in(weights.cols) + slab) * slab_bytes(Format);
      const WordPair* own = reinterpret_cast<const WordPair*>(start) + this_pair();
      scales = *own;
      HEADRACE_EACH_OF(i, kLoads) stored[i] = own[(1 + 4 * i + this_quad()) * kLineBytes / 8];
    }
  }

  // Where in the slab those four codes are.
  __device__ __forceinline__ static int depth_of(int step) {
    return kInRows ? depth_in_rows(step) : 16 * step + 4 * this_quad();
  }

  // A byte for each. E2M1 comes as E2M3, and a level as int8.
  __device__ __forceinline__ uint32_t codes(int step, int output) const {
    if constexpr (kInRows) {
      const uint32_t half = (stored[step / 2].words[output] >> (step % 2 * 16)) & 0xffff;
      const uint32_t spread = (half | (half << 8)) & 0x00ff00ffU;
      return ((spread | (spread << 4)) & 0x0f0f0f0fU) << 2;
    } else if constexpr (describe(Format).has_levels()) {
      return look_up_levels<Format>(stored[step % 2].words[output] >> (step / 2 * 4));
    } else {
      if (step < kLoads) return stored[step].words[output];
      return ((stored[0].words[output] >> 6) & 0x03030303U) |
             ((stored[1].words[output] >> 4) & 0x0c0c0c0cU) |
             ((stored[2].words[output] >> 2) & 0x30303030U);
    }
  }

  // The even two of them, or the odd two, in bf16.
  __device__ __forceinline__ uint32_t pair(int step, int output, int odd) const {
    return decode_pair<Format>(codes(step, output) >> (8 * odd));
  }

  __device__ __forceinline__ float scale(int group, int output) const {
    return from_bf16(scales.words[output] >> (16 * group));
  }
};

inline constexpr int kTileTokens = 8;

// Adds one slab of `Size` panels, times `Size` tiles of tokens, to the thread's totals.
template <class Share, int Size>
__device__ __forceinline__ void add_slab(const Share (&shares)[Size], const Matrix& a, Place first,
                                         float (&totals)[Size][Size][4]) {
  HEADRACE_EACH_OF(group, 2) {
    float sums[Size][Size][4] = {};
    HEADRACE_EACH_OF(half, 2) {
      const int step = 2 * group + half;
      uint32_t tokens[Size][2];
      HEADRACE_EACH_OF(tile, Size) {
        const Place place{first.row + int64_t{tile} * kTileTokens + this_pair(),
                          first.col + Share::depth_of(step)};
        WordPair four = {};
        if (place.row < a.rows && place.col < a.cols) four = *address_of<WordPair>(a, place);
        tokens[tile][0] = (four.words[0] & 0xffffU) | (four.words[1] << 16);
        tokens[tile][1] = (four.words[0] >> 16) | (four.words[1] & 0xffff0000U);
      }
      HEADRACE_EACH_OF(panel, Size) {
        uint32_t weights[4];
        HEADRACE_EACH_OF(i, 4) weights[i] = shares[panel].pair(step, i % 2, i / 2);
        HEADRACE_EACH_OF(tile, Size) multiply_fragments(weights, tokens[tile], sums[panel][tile]);
      }
    }
    HEADRACE_EACH_OF(i, Size * Size * 4) {
      const int panel = i / (4 * Size);
      const float scale = shares[panel].scale(group, i % 4 / 2);
      totals[panel][i / 4 % Size][i % 4] += sums[panel][i / 4 % Size][i % 4] * scale;
    }
  }
}

// A block takes `Size` panels and as many tiles of tokens, and its warps share the depth. With two
// of each, the tokens' trips from the cache stay about as large as the weights' from memory.
template <class Share, int Size>
__global__ void __launch_bounds__(kThreads) quantised_kernel(QuantisedProductArgs args) {
  constexpr int kInFlight = 4 / Size;
  constexpr int kResults = Size * Size * 4;
  const int64_t bands = groups_of(args.a.rows, int64_t{Size} * kTileTokens);
  const int64_t first_token = blockIdx.x % bands * Size * kTileTokens;
  const int64_t first_panel = blockIdx.x / bands * Size;
  const int64_t slabs = slabs_in(args.a.cols);
  float totals[Size][Size][4] = {};
  for (int64_t first = this_warp(); first < slabs; first += int64_t{kInFlight} * kWarps) {
    Share shares[kInFlight][Size];
    HEADRACE_EACH_OF(i, kInFlight * Size) {
      const int64_t slab = first + int64_t{i / Size} * kWarps;
      const int64_t panel = first_panel + i % Size;
      if (slab >= slabs || panel * kPanelColumns >= args.weights.rows) continue;
      shares[i / Size][i % Size].fetch(args.weights, panel, slab);
    }
    HEADRACE_EACH_OF(i, kInFlight) {
      const int64_t slab = first + int64_t{i} * kWarps;
      if (slab < slabs) add_slab(shares[i], args.a, {first_token, slab * kSlabDepth}, totals);
    }
  }

  __shared__ float of_warps[kWarps][kResults][kLanes];
  HEADRACE_EACH_OF(i, kResults) {
    of_warps[this_warp()][i][this_lane()] = totals[i / (4 * Size)][i / 4 % Size][i % 4];
  }
  __syncthreads();
  for (int i = this_warp(); i < kResults; i += kWarps) {
    const Place place{
        first_token + (i / 4 % Size * kTileTokens + 2 * this_quad() + i % 2),
        (first_panel + i / (4 * Size)) * kPanelColumns + (2 * this_pair() + i % 4 / 2)};
    if (place.row >= args.out.rows || place.col >= args.out.cols) continue;
    float sum = load(args.bias, {0, place.col}, 1)[0] + load(args.addend, place, 1)[0];
    HEADRACE_EACH_OF(warp, kWarps) sum += of_warps[warp][i][this_lane()];
    store(args.out, place, {{sum}}, 1);
  }
}

template <class Share>
void launch_quantised(const QuantisedProductArgs& args) {
  const int64_t size = args.a.rows <= kTileTokens ? 1 : 2;
  launch(
      size == 1 ? quantised_kernel<Share, 1> : quantised_kernel<Share, 2>,
      groups_of(args.out.cols, size * kPanelColumns) * groups_of(args.a.rows, size * kTileTokens),
      args);
}

// A block takes 16 rows and kWidenedCols columns: two slabs, which its first reads bring into L1.
inline constexpr int64_t kWidenedCols = kThreads / kPanelColumns * kRun;

template <WeightFormat Format>
__global__ void __launch_bounds__(kThreads) widen_kernel(WidenArgs args) {
  constexpr int64_t kRuns = kWidenedCols / kRun;
  const int64_t across = groups_of(args.out.cols, kWidenedCols);
  const Place place{blockIdx.x / across * kPanelColumns + threadIdx.x / kRuns,
                    blockIdx.x % across * kWidenedCols + threadIdx.x % kRuns * kRun};
  const int length = run_length(place.col, args.out.cols);
  if (place.row >= args.out.rows || length == 0) return;
  const int64_t row = args.rows != nullptr ? args.rows[place.row] : place.row;
  Run run;
  HEADRACE_EACH_OF_RUN(i) {
    // A run never leaves its slab or its group, so those past the end can be read too.
    const CodedWeight weight = weight_at<Format>(args.weights, row, place.col + i);
    run[i] = static_cast<float>(weight.units) * unit_of(Format) * from_bf16(weight.scale_bits);
  }
  store(args.out, place, run, length);
}

}  // namespace headrace::cuda
