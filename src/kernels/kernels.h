#pragma once

#include <cstdint>
#include <span>

#include "formats/groups.h"
#include "kernels/experts.h"
#include "kernels/graph.h"
#include "kernels/matrix.h"
#include "kernels/paged.h"
#include "kernels/recurrent.h"
#include "kernels/rows.h"

// The tuned loops, over raw pointers, as a table that each instruction set and CUDA fill in.
// Arguments are trusted: the operations in ops/ check them, and say what each one computes.
namespace headrace {

// A product deeper than this is summed in several passes over its output.
inline constexpr int64_t kMaxSinglePassDepth = 1536;

struct GemmArgs {
  Matrix a;  // [m, k], with either stride 1.
  Matrix b;  // [k, n], with either stride 1, of a's type.
  Matrix out;
  Matrix addend;   // [m, n]. May be `out`.
  Matrix bias;     // [1, n]
  Matrix partial;  // fp32 [m, n] for the sums between passes, if there are several. May be `out`.
  bool b_in_panels = false;  // Its strides then mean nothing.
  // For more than kFewRows rows on a CPU: a second product of the same type, in one pass, that is
  // added to `addend` first. It gives the bits that an fp32 result in memory would.
  Matrix extra_a;
  Matrix extra_b;
  bool extra_b_in_panels = false;
};

// Up to this many rows, a CPU's product takes the weights past all rows at once.
inline constexpr int64_t kFewRows = 64;

// CUDA's own product takes this many rows, where `a` and the columns of `b` are contiguous.
inline constexpr int kGpuFewRows = 4;

// CUDA's quantised product takes this many. More are multiplied by cuBLAS, with widened weights.
inline constexpr int64_t kGpuQuantisedRows = 64;

// out = a W^T + bias + addend
struct QuantisedProductArgs {
  Matrix a;  // bf16
  QuantisedMatrix weights;
  Matrix out;
  Matrix addend;  // May be `out`.
  Matrix bias;
};

struct WidenArgs {
  QuantisedMatrix weights;
  Matrix out;  // Transposed for Storage::kNibbles, as the files have it.
  // Which of the weights' rows each row of `out` gets, unless they are grouped. By default, its
  // own.
  const int64_t* rows = nullptr;
};

inline constexpr int64_t kMaxHeadDim = 512;
// Attention pads head vectors to multiples of this, which suits every vector width.
inline constexpr int64_t kAttentionPadding = 16;

struct AttentionArgs {
  Matrix q;                         // [tokens, heads * head_dim]
  Matrix k;                         // [tokens, kv_heads * head_dim]
  Matrix v;                         // As k.
  Matrix out;                       // As q.
  Matrix lse;                       // fp32 [tokens, heads]
  std::span<const int64_t> starts;  // Of each sequence, and then the number of tokens.
  int64_t head_dim = 0;
  int64_t window = 0;
  float scale = 1;
  std::span<const int64_t> key_starts = starts;  // They differ in cross-attention.
  bool is_causal = true;
  // Or null. For each query, the last key of its sequence that it sees in place of its own. They
  // never fall within a sequence.
  const int64_t* last_keys = nullptr;
};

struct AttentionGradients {
  Matrix d_out, d_q, d_k, d_v;
  // fp32 [heads, keys, 2, padded head_dim]
  float* scratch = nullptr;
};

// A row holds one or more vectors of the weight's width, each normalised alone.
struct NormArgs {
  Matrix x;
  Matrix weight;  // [1, width]
  Matrix bias;    // Present for LayerNorm, which also subtracts the mean.
  float epsilon = 0;
  float offset = 0;  // Added to the weight.
};

inline constexpr int64_t kNormRowsPerSum = 64;
inline constexpr int64_t kNormFacts = 4;

struct NormGradients {
  Matrix d_out;   // fp32, or of x's type.
  Matrix addend;  // Added to d_x. May be d_x.
  Matrix d_x;     // May be d_out.
  // [ceil(rows / kNormRowsPerSum), 2, width]: partial sums for the weight and the bias.
  float* sums = nullptr;
  float* facts = nullptr;  // Scratch on a GPU: [vectors, kNormFacts].
};

// GELU's tanh form is x sigmoid(kGeluLinear x + kGeluCubic x^3).
inline constexpr float kGeluLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
inline constexpr float kGeluCubic = kGeluLinear * 0.044715F;

inline constexpr float kNormalDensity = 0.3989422804014327F;  // 1 / sqrt(2 pi)

enum class Curve : uint8_t {
  kSilu,
  kGelu,  // The tanh form.
  kSigmoid,
  kCap,  // limit tanh(x / limit)
  kExactGelu,
  kRelu,
};

// out = curve(x) * factor
struct ActivationArgs {
  Matrix x;
  Matrix out;    // May be x.
  Matrix d_out;  // With d_x, for the backward pass. May be `out`.
  Matrix d_x;
  Matrix factor;  // May be absent, and so is then its gradient.
  Matrix d_factor;
  Curve curve = Curve::kSilu;
  float limit = 1;
};

// One tile of the vocabulary.
struct SoftmaxArgs {
  Matrix logits;  // fp32 [rows, tile]
  const int64_t* targets = nullptr;
  int64_t first_id = 0;
  Matrix
      totals;  // fp32 [rows, 3]: the largest logit, the sum of exp(logit - largest), the target's.
  float inverse_cap = 0;  // If the logits came through Curve::kCap, so does their gradient.
};

inline constexpr int64_t kSquareSums = 1024;

// The hash behind a bf16 weight's rounding threshold: multiply its index, fold, multiply again.
inline constexpr int32_t kThresholdFirstFactor = 0x2c1b3c6d;
inline constexpr int32_t kThresholdFold = 15;
inline constexpr int32_t kThresholdSecondFactor = 0x297a2d39;

// The random bits of stochastic rounding and dropout: an index plus a key, through two rounds of
// multiplying and folding.
inline constexpr int32_t kNoiseFactors[] = {0x21f0aaad, 0x735a2d97};
inline constexpr int32_t kNoiseFold = 15;

struct DropoutArgs {
  Matrix x;
  Matrix out;     // May be x.
  Matrix addend;  // May be out.
  int32_t key = 0;
  int32_t threshold = 0;  // A value is kept if the high half of its random bits reaches this.
};

enum class Moments : uint8_t {
  kF32,
  kBF16,
  // A byte is a float with three bits of fraction, as a share of the largest magnitude in its
  // block. The first moment's top bit is its sign.
  kByte,
};

inline constexpr int64_t kMomentBlock = 256;
inline constexpr int32_t kByteShift = 20;  // The bits of an fp32 that a byte leaves out.
inline constexpr int32_t kByteOne = 0x3f800000 >> kByteShift;

struct AdamWArgs {
  Matrix weights;   // [1, count]
  Matrix gradient;  // As weights.
  // With bf16 weights, the rest of the fp32 master. Without it they are rounded stochastically.
  uint16_t* low = nullptr;
  Moments moments = Moments::kF32;
  void* first_moment = nullptr;
  void* second_moment = nullptr;
  float* scales = nullptr;  // For Moments::kByte: [blocks, 2].
  int32_t weight_key = 0, moment_key = 0;
  float gradient_scale = 1;
  float decay_factor = 1;  // 1 - learning rate * weight decay
  float step_size = 0;     // learning rate / (1 - beta1^t)
  float root_bias = 1;     // sqrt(1 - beta2^t)
  float beta2 = 0, one_minus_beta1 = 0, one_minus_beta2 = 0, epsilon = 0;
};

struct Kernels {
  const char* name;
  void (*gemm)(const GemmArgs&);
  void (*multiply_quantised)(const QuantisedProductArgs&);
  void (*widen)(const WidenArgs&);
  // CUDA has no use for the first four of these six, and leaves the others to flash attention.
  // The first takes products that do not depend on each other as one job. A plain one has up to
  // kFewRows contiguous rows, and weights in panels.
  void (*multiply_together)(std::span<const GemmArgs>, std::span<const QuantisedProductArgs>);
  void (*pack_groups)(const QuantisedMatrix& weights, uint8_t* packed);
  void (*quantise)(const Matrix& b, const QuantisedMatrix& weights);
  void (*pack_panels)(const Matrix& b, void* panels);
  void (*attention)(const AttentionArgs&);
  void (*attention_backward)(const AttentionArgs&, const AttentionGradients&);
  void (*paged_store)(const PagedArgs&);
  void (*paged_attention)(const PagedArgs&);
  void (*norm)(const NormArgs&, const Matrix& out);
  void (*norm_backward)(const NormArgs&, const NormGradients&);
  // In place, on the first values of each head. `table` is fp32: their cosines, then their sines.
  void (*rope)(const Matrix& x, const Matrix& table, int64_t head_dim, bool inverse);
  void (*activate)(const ActivationArgs&);
  // Both run backward if they are given gradients.
  void (*convolve)(const ConvolutionArgs&);
  void (*delta_rule)(const DeltaArgs&);
  void (*sum_before)(const RunningSumArgs&);
  // CUDA leaves these three to ATen.
  void (*clamped_swiglu)(const ActivationArgs&, float slope, float limit);
  void (*move_rows)(const RowMoveArgs&);
  void (*add_sinks)(const SinkArgs&);
  void (*copy_rows)(const RowCopyArgs&);
  void (*stacked_product)(const StackedArgs&);
  void (*stacked_gradient)(const StackedArgs&);
  void (*traverse)(const TraversalArgs&);
  // Where `sums` holds their gradient, and `weights` what traverse() left.
  void (*score_gradient)(const TraversalArgs&, float* d_scores);
  void (*dropout)(const DropoutArgs&);
  // Adds the tile to the totals, which the tile at id 0 starts afresh.
  void (*softmax_totals)(const SoftmaxArgs&);
  // From the totals of all tiles. A row of `d_logits` may start where that row of the logits does.
  void (*softmax_gradient)(const SoftmaxArgs&, const Matrix& d_logits, float scale);
  // Rounds fp32 [1, count] into `out`, and puts the squares from before into kSquareSums partial
  // sums, which come in as zeros.
  void (*round_gradient)(const Matrix& sum, const Matrix& out, double* squares);
  void (*adamw)(const AdamWArgs&);
  // Runs nothing but the multiply-adds that gemm uses for `dtype`, on every thread, and returns
  // the floating-point operations done. Timing it gives the machine's ceiling.
  double (*spin_multiply_add)(DType dtype, int64_t rounds);
};

}  // namespace headrace
