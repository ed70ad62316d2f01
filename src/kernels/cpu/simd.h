#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <cstring>
#include <numbers>

#include "base/parallel.h"
#include "base/sizes.h"
#include "kernels/cpu/kernels.h"

// fp32 vectors, and their loads and stores from both storage types.
namespace headrace::cpu::HEADRACE_ISA {

// An unrolled tile takes minutes to compile if each of its accesses is checked in place.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define HEADRACE_INLINE inline
#else
#define HEADRACE_INLINE [[gnu::always_inline]] inline
#endif

using Vec = at::vec::Vectorized<float>;
using IntVec = at::vec::Vectorized<int32_t>;
using Bf16 = uint16_t;

inline constexpr int64_t kLanes = Vec::size();

template <class T>
T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.row_stride;
}

// Calls body with a value of the element type.
template <class Body>
auto with_type(DType dtype, const Body& body) {
  return dtype == DType::kF32 ? body(float{}) : body(Bf16{});
}

// Calls body(offset, count) over [0, size): whole vectors, then the rest.
// The count of a whole vector must reach the loads as a constant, hence the flattening.
template <int64_t Span = kLanes, class Body>
[[gnu::flatten]] inline void for_each_vector(int64_t size, const Body& body) {
  int64_t at = 0;
  for (; at + Span <= size; at += Span) body(at, Span);
  if (at < size) body(at, size - at);
}

// One 16-bit value in the low half of each lane. Lanes from `count` on are zero, in every load.
HEADRACE_INLINE IntVec load_halves(const uint16_t* from, int64_t count = kLanes) {
#ifdef CPU_CAPABILITY_AVX512
  return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1U << count) - 1, from));
#else
  uint16_t halves[kLanes] = {};
  std::memcpy(halves, from, count * sizeof(uint16_t));
#ifdef CPU_CAPABILITY_AVX2
  return _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
#else
  int32_t lanes[kLanes];
  std::copy_n(halves, kLanes, lanes);
  return IntVec::loadu(lanes);
#endif
#endif
}

HEADRACE_INLINE void store_halves(uint16_t* to, IntVec lanes, int64_t count = kLanes) {
#ifdef CPU_CAPABILITY_AVX512
  _mm256_mask_storeu_epi16(to, (1U << count) - 1, _mm512_cvtepi32_epi16(lanes));
#elif defined(CPU_CAPABILITY_AVX2)
  const __m256i low = lanes & IntVec(0xffff);
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  std::memcpy(to, &halves, count * sizeof(uint16_t));
#else
  int32_t values[kLanes];
  lanes.store(values);
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<uint16_t>(values[i]);
#endif
}

// One byte in each lane, without sign.
HEADRACE_INLINE IntVec load_bytes(const uint8_t* from, int64_t count = kLanes) {
  uint8_t bytes[16] = {};
  std::memcpy(bytes, from, count);
#ifdef CPU_CAPABILITY_AVX512
  return _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
#elif defined(CPU_CAPABILITY_AVX2)
  return _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes)));
#else
  int32_t lanes[kLanes];
  std::copy_n(bytes, kLanes, lanes);
  return IntVec::loadu(lanes);
#endif
}

// The lanes hold values from 0 to 255.
HEADRACE_INLINE void store_bytes(uint8_t* to, IntVec lanes, int64_t count = kLanes) {
#ifdef CPU_CAPABILITY_AVX512
  _mm_mask_storeu_epi8(to, (1U << count) - 1, _mm512_cvtepi32_epi8(lanes));
#elif defined(CPU_CAPABILITY_AVX2)
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  const __m128i bytes = _mm_packus_epi16(halves, halves);
  std::memcpy(to, &bytes, count);
#else
  int32_t values[kLanes];
  lanes.store(values);
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<uint8_t>(values[i]);
#endif
}

HEADRACE_INLINE Vec as_floats(IntVec bits) { return at::vec::cast<float>(bits); }
HEADRACE_INLINE IntVec as_bits(Vec values) { return at::vec::cast<int32_t>(values); }

HEADRACE_INLINE Vec load(const float* from, int64_t count = kLanes) {
  return count == kLanes ? Vec::loadu(from) : Vec::set(Vec(0), Vec::loadu(from, count), count);
}

HEADRACE_INLINE Vec load(const Bf16* from, int64_t count = kLanes) {
  return as_floats(load_halves(from, count) << IntVec(16));
}

HEADRACE_INLINE void store(float* to, Vec values, int64_t count = kLanes) {
  values.store(to, static_cast<int>(count));
}

// Rounds to nearest, ties to even.
HEADRACE_INLINE void store(Bf16* to, Vec values, int64_t count = kLanes) {
#ifdef __AVX512BF16__
  _mm256_mask_storeu_epi16(to, (1U << count) - 1,
                           std::bit_cast<__m256i>(_mm512_cvtneps_pbh(values)));
#else
  const IntVec bits = as_bits(values);
  const IntVec odd = (bits >> IntVec(16)) & IntVec(1);
  store_halves(to, (bits + odd + IntVec(0x7fff)) >> IntVec(16), count);
#endif
}

// kLanes rows of as many words. Unless it is flattened, it tests those sizes as it runs.
[[gnu::flatten]] inline void transpose_words(const void* from, int64_t from_stride, void* to,
                                             int64_t to_stride) {
  at::vec::transpose_mxn<float, kLanes, kLanes>(static_cast<const float*>(from), from_stride,
                                                static_cast<float*>(to), to_stride);
}

HEADRACE_INLINE Vec fmadd(Vec a, Vec b, Vec c) { return at::vec::fmadd(a, b, c); }
// Cheaper than at::vec::maximum, as it makes no promise about NaN.
HEADRACE_INLINE Vec larger(Vec a, Vec b) { return at::vec::clamp_min(a, b); }

// 2^n exp(r) with |r| <= ln(2) / 2, and a polynomial fitted to 1e-7 for the second factor. It has
// under half the instructions of at::vec's. From -88 down it gives 0, and from 88 up exp(88).
HEADRACE_INLINE Vec exp(Vec x) {
  // Adding this leaves n, with the exponent's bias, in the last bits.
  const Vec shifter(0x1.8p23F + 127);
  x = at::vec::clamp(x, Vec(-88), Vec(88));
  const Vec shifted = fmadd(x, Vec(std::numbers::log2e_v<float>), shifter);
  const Vec r = fmadd(shifted - shifter, Vec(-std::numbers::ln2_v<float>), x);
  Vec sum(0.00829028152F);
  for (const float term : {0.0418981202F, 0.166676372F, 0.499991477F, 0.999999702F, 1.0F}) {
    sum = fmadd(sum, r, Vec(term));
  }
  return sum * as_floats(as_bits(shifted) << IntVec(23));
}

HEADRACE_INLINE Vec sigmoid(Vec x) { return Vec(1) / (Vec(1) + exp(x.neg())); }

HEADRACE_INLINE float sum_lanes(Vec values) {
  return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return a + b; }, values);
}

HEADRACE_INLINE float max_lanes(Vec values) {
  return at::vec::vec_reduce_all<float>([](Vec a, Vec b) { return larger(a, b); }, values);
}

// Rows for one task of a loop that touches each element once: enough to outweigh the hand-over.
inline int64_t rows_per_task(int64_t cols) { return ceil_div(16384, cols); }

}  // namespace headrace::cpu::HEADRACE_ISA
