#include "ops/selfcheck/self_check.h"

#include <ATen/ops/cat.h>

#include <array>

#include "base/error.h"
#include "ops/attention/attention.h"
#include "ops/attention/attention_sinks.h"
#include "ops/attention/paged_attention.h"
#include "ops/attention/rope.h"
#include "ops/kernel_choice.h"
#include "ops/linear/linear.h"
#include "ops/linear/panels.h"
#include "ops/linear/product.h"
#include "ops/linear/quantised.h"
#include "ops/linear/typed_product.h"
#include "ops/nn/activation.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/dropout.h"
#include "ops/nn/norm.h"
#include "ops/optim/optimizer.h"
#include "ops/selfcheck/arguments.h"

namespace headrace {
namespace {

Results try_linear(Arguments& make) {
  const int64_t rows = make.size();
  const int64_t in = make.width() + (make.between(0, 3) == 0 ? kMaxSinglePassDepth : 0);
  const int64_t out = make.width();
  const bool transposed = make.flip();
  std::array<GradientSink, 2> sinks;
  Affine affine{make.weight(transposed ? make.matrix(in, out) : make.matrix(out, in), sinks[0])};
  affine.weight.transposed = transposed;
  if (make.flip()) affine.bias = make.weight(make.vector(out), sinks[1]);
  const Tensor x = make.matrix(rows, in);
  const Tensor both = make.matrix(rows + kFewRows, out);
  const int64_t rank = make.width();
  const Tensor wide = make.matrix(both.size(0), in);
  const Tensor narrow = make.matrix(both.size(0), rank);
  const Weight up{make.matrix(out, rank)};
  project_both(wide, affine, narrow, up, both, make.flip() ? both : Tensor());
  const Tensor y = make.matrix(rows, out);
  linear(x, affine, y, make.flip() ? make.matrix(rows, out) : Tensor());
  const Tensor d_y = make.matrix(rows, out);
  const Tensor d_x = make.matrix(rows, in, make.flip() ? DType::kF32 : make.dtype());
  const LinearBackward backward(d_y, affine);
  backward.to_input(d_x, make.flip() ? d_x : Tensor());
  backward.to_weights(x);
  return {y, d_x, sinks[0].sum, sinks[1].sum, both};
}

Sequences make_sequences(Mask mask, Arguments& make) {
  std::vector<int64_t> starts{0};
  std::vector<int64_t> key_starts{0};
  std::vector<int64_t> last_keys;
  for (int64_t i = make.between(1, 3); i > 0; --i) {
    const int64_t length = make.size();
    starts.push_back(starts.back() + length);
    key_starts.push_back(key_starts.back() + make.size());
    for (int64_t token = 0; token < length;) {
      const int64_t together = make.flip() ? make.between(1, length - token) : 1;
      token += together;
      last_keys.insert(last_keys.end(), together, token - 1);
    }
  }
  if (mask == Mask::kNone && make.flip()) return {starts, key_starts, make.device()};
  return {starts, make.device(), last_keys};
}

Results try_attention(Arguments& make) {
  AttentionShape shape{.head_dim =
                           make.rounded(make.between(1, std::min<int64_t>(make.size(), 160)))};
  shape.window = make.flip() ? make.size() : 0;
  const int64_t kv_heads = make.between(1, 2);
  const int64_t heads = kv_heads * make.between(1, 3);
  shape.mask = static_cast<Mask>(make.between(0, 2));
  if (shape.mask == Mask::kNone) shape.window = 0;
  const Sequences sequences = make_sequences(shape.mask, make);
  const std::vector<int64_t>& starts = sequences.starts();
  const auto vectors = [&](int64_t count) {
    return make.matrix(starts.back(), count * shape.head_dim);
  };
  const auto keys = [&] {
    return make.matrix(sequences.key_starts().back(), kv_heads * shape.head_dim);
  };
  const Qkv qkv{vectors(heads), keys(), keys()};
  const Qkv d_qkv{vectors(heads), keys(), keys()};
  const Attended attended{vectors(heads), make.matrix(starts.back(), heads, DType::kF32)};

  attention(shape, sequences, qkv, attended);
  attention_backward(shape, sequences, qkv, attended, vectors(heads), d_qkv);
  // Joined, since a query that sees one key has a gradient of zero, which sets no scale for errors.
  return {attended.out, attended.lse,
          at::cat({d_qkv.q.flatten(), d_qkv.k.flatten(), d_qkv.v.flatten()})};
}

Results try_few_rows(Arguments& make) {
  const int64_t in = make.width() + (make.between(0, 3) == 0 ? kMaxSinglePassDepth : 0);
  const int64_t out = make.width();
  const Affine plain{{make.matrix(out, in)}, {make.flip() ? make.vector(out) : Tensor()}};
  Affine packed = plain;
  if (make.device().is_cpu()) {
    const Tensor& matrix = plain.weight.value;
    packed.weight = {.value = matrix.new_empty(shape_in_panels(out, in, matrix.scalar_type())),
                     .in_panels = {{out, in}}};
    write_panels(in % 2 == 0 ? matrix : matrix.t().contiguous().t(), packed.weight.value);
  }
  Results results;
  for (const int64_t rows : {make.between(1, kGpuFewRows), make.size()}) {
    const Tensor x = make.matrix(rows, in);
    for (const Affine& affine : {plain, packed}) {
      const Tensor y = make.matrix(rows, out, make.flip() ? DType::kF32 : make.dtype());
      linear(x, affine, results.emplace_back(y), make.flip() ? y : Tensor());
    }
  }
  return results;
}

// Random codes, with scales that are powers of two, and an input that int8 holds exactly. So every
// way to multiply them has the same result.
Results try_quantised(Arguments& make) {
  Results results;
  for (const WeightFormat format : formats_in({Storage::kSlabs, Storage::kRows})) {
    const bool is_in_rows = storage_of(format) == Storage::kRows;
    const int64_t in = round_up(make.width() * make.between(1, 6), is_in_rows ? kGroupDepth : 1);
    const int64_t out = make.width();
    Tensor powers;
    const Quantisation form{format, out, in, make.dtype()};
    const Tensor bytes = make.bytes(quantised_bytes(format, out, in), 0xff);
    if (is_in_rows) {
      powers = make.bytes(out * in / kGroupDepth, 3, 124).to(make.device());
    } else {
      const Tensor scales =
          bytes.view(at::kBFloat16).view({-1, slab_bytes(format) / 2}).narrow(1, 0, kLineBytes / 2);
      scales.copy_(make.bytes(scales.numel(), 3).view(scales.sizes()).exp2().div_(64));
    }
    const Affine affine{{.value = bytes.to(make.device()), .quantised = form, .scales = powers},
                        {make.flip() ? make.vector(out) : Tensor()}};
    const std::array rows = {make.between(0, out - 1), make.between(0, out - 1)};
    results.push_back(widened(affine.weight));
    results.push_back(widened(affine.weight, to_tensor(rows, make.device())));
    for (const int64_t count : {make.between(1, 2), make.size()}) {
      const Tensor x = make.matrix(count, in).mul_(60).round_();
      x.slice(1, 0, in, kGroupDepth).fill_(127);
      const Tensor y = make.matrix(count, out, make.flip() ? DType::kF32 : make.dtype());
      linear(x.div_(1024), affine, results.emplace_back(y), make.flip() ? y : Tensor());
    }
    if (is_in_rows) continue;
    // Values that the format holds exactly leave no choice of codes.
    const Tensor values = make.matrix(out, in).cpu().sign().mul_(128).clamp_(lowest_value(format),
                                                                             largest_value(format));
    quantise(values, format, bytes);
    results.push_back(widened({.value = bytes.to(make.device()), .quantised = form}));
  }
  return results;
}

// Two steps, of which the second has single tokens beside a longer run.
Results try_paged_attention(Arguments& make) {
  AttentionShape shape{make.rounded(make.between(1, std::min<int64_t>(make.size(), 160)))};
  shape.window = make.flip() ? make.size() : 0;
  shape.mask = make.flip() ? Mask::kCausalOutsideMedia : Mask::kCausal;
  CacheShape cache{0, make.between(1, 2), shape.head_dim};
  cache.heads = cache.kv_heads * (make.between(0, 7) == 0 ? 9 : make.between(1, 3));
  std::vector<TokenRun> runs(make.between(1, 3));
  for (TokenRun& run : runs) run.tokens = make.size();
  const int64_t more = make.size();
  const int64_t each =
      ceil_div(std::ranges::max(runs, {}, &TokenRun::tokens).tokens + more, kBlockTokens);
  std::vector<int32_t> tables(each * runs.size());
  for (int64_t i = 0; i < std::ssize(tables); ++i) {
    tables[i] = static_cast<int32_t>(permute(i, std::ssize(tables), more));
  }
  const Tensor blocks =
      make.flip() ? make.vector(1).new_full({std::ssize(tables), cache.block_values()}, NAN)
                  : make.vector(1).new_full({std::ssize(tables), cache.block_bytes_in_int8()}, 0xff,
                                            at::kByte);
  Results results;
  for (int step = 0; step < 2; ++step) {
    int64_t tokens = 0;
    for (size_t i = 0; i < runs.size(); ++i) {
      runs[i].blocks = std::span(tables).subspan(i * each, each);
      if (step == 1) runs[i].position = std::exchange(runs[i].tokens, i == 1 ? more : 1);
      runs[i].seen_keys = make.flip() ? runs[i].position + runs[i].tokens : 0;
      tokens += runs[i].tokens;
    }
    const auto vectors = [&](int64_t count) { return make.matrix(tokens, count * shape.head_dim); };
    const Qkv qkv{vectors(cache.heads), vectors(cache.kv_heads), vectors(cache.kv_heads)};
    const Tensor out = vectors(cache.heads);
    const Tensor lse = make.flip() ? make.matrix(tokens, cache.heads, DType::kF32) : Tensor();
    paged_attention(shape, PagedRows(runs, make.device()), blocks, qkv, out, lse);
    results.insert(results.end(), {out, lse});
  }
  return results;
}

Results try_norm(Arguments& make) {
  const int64_t rows = make.size();
  const int64_t width = make.rounded(make.size() + 2);
  const int64_t cols = width * make.between(1, 3);
  std::array<GradientSink, 2> sinks;
  Affine affine{make.weight(make.vector(width), sinks[0])};
  if (make.flip()) affine.bias = make.weight(make.vector(width), sinks[1]);
  const Tensor x = make.matrix(rows, cols);
  const NormForm form{1e-2F, 0.5F};
  const Tensor y = norm(x, affine, form, make.matrix(rows, cols));
  const Tensor d_x = make.matrix(rows, cols);
  const Tensor d_y = make.matrix(rows, cols, make.flip() ? DType::kF32 : make.dtype());
  norm_backward(x, affine, form, d_y, d_x, make.flip() ? d_x : Tensor());
  return {y, d_x, sinks[0].sum, sinks[1].sum};
}

Results try_rope(Arguments& make) {
  const int64_t rows = make.size();
  const int64_t head_dim = 2 * make.width();
  const Tensor x = make.matrix(rows, head_dim * make.between(1, 3));
  const int64_t turned = make.flip() ? head_dim : 2 * make.between(1, head_dim / 2);
  rope(x, make.matrix(rows, turned, DType::kF32), head_dim,
       make.flip() ? Rotation::kForward : Rotation::kBackward);
  return {x};
}

template <bool HasFactor>
Results try_activation(Arguments& make) {
  const int64_t rows = make.between(1, 3);
  const int64_t width = make.width() * make.between(1, 4);
  const auto matrix = [&] { return make.matrix(rows, width); };
  Results results;
  for (const Curve curve : {Curve::kSilu, Curve::kGelu, Curve::kSigmoid, Curve::kCap,
                            Curve::kExactGelu, Curve::kRelu}) {
    const Gated in{matrix().mul_(4), HasFactor ? matrix() : Tensor()};
    const Gated d_in{matrix(), HasFactor ? matrix() : Tensor()};
    apply_curve({curve, 3}, in, results.emplace_back(matrix()));
    curve_backward({curve, 3}, in, results.emplace_back(matrix()), d_in);
    results.insert(results.end(), {d_in.x, d_in.factor});
  }
  return results;
}

Results try_experts(Arguments& make) {
  const int64_t rows = make.size();
  const int64_t width = make.width();
  const Clamping clamping{1.7F, 3};
  const Tensor x = make.matrix(rows, 2 * width).mul_(2);
  const Tensor y = activate(Activation::kClampedSwiGlu, x, clamping);
  const Tensor d_y = make.matrix(rows, width);
  const Tensor d_x = activate_backward(Activation::kClampedSwiGlu, x, d_y, clamping);

  std::vector<int64_t> picks(make.size());
  for (int64_t& pick : picks) pick = make.between(0, rows - 1);
  const Tensor indices = to_tensor(picks, make.device());
  const Tensor gathered = make.matrix(std::ssize(picks), 2 * width);
  move_rows(x, {.gather = indices}, gathered);
  const Tensor sum = make.matrix(rows, 2 * width, DType::kF32);
  move_rows(gathered, {{}, indices, make.vector(std::ssize(picks), DType::kF32)}, sum);

  const int64_t heads = make.between(1, 3);
  const Attended attended{make.matrix(rows, heads * width), make.matrix(rows, heads, DType::kF32)};
  add_sinks({make.vector(heads)}, attended);
  return {y, d_y, d_x, gathered, sum, attended.out, attended.lse};
}

Results try_dropout(Arguments& make) {
  const int64_t rows = make.size();
  const int64_t width = make.width();
  const Tensor x = make.matrix(rows, width, make.flip() ? DType::kF32 : make.dtype());
  const Tensor y = make.flip() ? x : make.matrix(rows, width);
  const Dropout dropout{0.3F, random_bits(rows, width), make.between(0, int64_t{1} << 40)};
  drop(dropout, x, y, make.flip() ? make.matrix(rows, width) : Tensor());
  return {y};
}

Results try_cross_entropy(Arguments& make) {
  const int64_t vocabulary = 8 * make.size() + make.rounded(make.between(0, 7));
  std::vector<int64_t> targets(make.size());
  for (int64_t& target : targets) target = make.between(0, vocabulary - 1);
  const Tensor logits = make.matrix(std::ssize(targets), vocabulary, DType::kF32).mul_(8).sub_(100);
  const Tensor ids = to_tensor(targets, make.device());
  const int64_t cut = std::min(make.rounded(make.between(1, vocabulary)), vocabulary - 1);
  const std::array tiles = {LogitTile{logits.slice(1, 0, cut)},
                            LogitTile{logits.slice(1, cut), cut, 150}};
  const Tensor totals = make.matrix(std::ssize(targets), kSoftmaxTotals, DType::kF32);
  for (const LogitTile& tile : tiles) add_to_softmax_totals(tile, ids, totals);
  // Joined, since one tile's gradient may be too small to set a scale for errors.
  const Tensor d_logits = new_rows(logits, vocabulary, make.dtype());
  for (const LogitTile& tile : tiles) {
    d_logits.narrow(1, tile.first_id, tile.logits.size(1))
        .copy_(softmax_gradient(tile, ids, totals, d_logits.scalar_type(), 0.25F));
  }
  return {losses_of(totals).sum().to(at::kFloat), totals.select(1, 1), d_logits};
}

Results try_round_gradient(Arguments& make) {
  const int64_t count = make.size() * make.width();
  const Tensor gradient = make.vector(count);
  return {round_gradient(make.vector(count, DType::kF32), gradient).to(at::kFloat), gradient};
}

template <Moments Kind>
Results try_optimizer(Arguments& make) {
  const int64_t count = make.size() * make.width();
  const Tensor weights = make.vector(count);
  const StateFormat format{make.dtype(), Kind};
  const Tensor bytes = weights.new_zeros({format.bytes(count)}, at::kByte);
  const AdamWState state = view_adamw_state(
      {static_cast<std::byte*>(bytes.data_ptr()), bytes.nbytes()}, count, format, make.device());
  load_weights(make.vector(count, DType::kF32), weights, state);
  for (int64_t step = 1; step <= 2; ++step) {
    adamw({step, 0.25, 0.5, 0.5, random_bits(count, step)}, make.vector(count), weights, state);
  }
  const auto [first, second] = read_moments(state);
  return {master_weights(weights, state), first, second.mul(1000)};
}

enum class Rounding : uint8_t {
  kOnce,
  kInside,  // In bf16, even its fp32 results are only as exact as bf16.
  // The last bit of a sum can tip a value to its other neighbour, so only the mean error counts.
  kStochastic,
};

struct CheckedOperation {
  const char* name;
  Results (*run)(Arguments&);
  Rounding rounding = Rounding::kOnce;
};

// By Operation.
constexpr std::array<CheckedOperation, kOperationCount> kCheckedOperations = {
    CheckedOperation{"linear", try_linear},
    CheckedOperation{"attention", try_attention, Rounding::kInside},
    CheckedOperation{"few-rows", try_few_rows},
    CheckedOperation{"quantised", try_quantised},
    CheckedOperation{"fp8-awq-gptq", try_grouped},
    CheckedOperation{"paged-attention", try_paged_attention, Rounding::kInside},
    CheckedOperation{"norm", try_norm},
    CheckedOperation{"rope", try_rope},
    CheckedOperation{"swiglu", try_activation<true>},
    CheckedOperation{"gelu", try_activation<false>},
    CheckedOperation{"recurrent", try_recurrent},
    CheckedOperation{"experts", try_experts},
    CheckedOperation{"row-copy", try_row_copy},
    CheckedOperation{"stacked-product", try_stacked_product},
    CheckedOperation{"traversal", try_traversal},
    CheckedOperation{"dropout", try_dropout},
    CheckedOperation{"cross-entropy", try_cross_entropy},
    CheckedOperation{"gradient-cast", try_round_gradient},
    CheckedOperation{"adamw", try_optimizer<Moments::kF32>},
    CheckedOperation{"adamw-bf16", try_optimizer<Moments::kBF16>, Rounding::kStochastic},
    CheckedOperation{"adamw-8bit", try_optimizer<Moments::kByte>, Rounding::kStochastic},
};

Results run_reference(const CheckedOperation& operation, Arguments arguments) {
  const KernelScope scope(nullptr);
  return operation.run(arguments);
}

std::string find_mismatch(const CheckedOperation& operation, c10::Device device,
                          const SelfCheck& check) {
  // Tensor cores cut their sums off where a CPU rounds them.
  const double fine_error = device.is_cpu() ? 2e-5 : 1e-4;
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const Results expected = run_reference(operation, {check, dtype, c10::kCPU});
    Arguments arguments(check, dtype, device);
    const Results actual = operation.run(arguments);
    for (size_t i = 0; i < expected.size(); ++i) {
      if (!expected[i].defined()) continue;
      const bool coarse = expected[i].scalar_type() != at::kFloat ||
                          (dtype != DType::kF32 && operation.rounding == Rounding::kInside);
      const Tensor wanted = expected[i].to(at::kFloat);
      const Tensor errors = actual[i].cpu().to(at::kFloat).sub(wanted).abs();
      const auto error =
          (operation.rounding == Rounding::kStochastic ? errors.mean() : errors.max())
              .item<double>();
      const double allowed =
          (coarse ? 0x1p-6 : fine_error) * (wanted.abs().max().item<double>() + 0.01);
      if (error <= allowed) continue;
      return fmt::format("result {} of {} in {} is off by {:.3g}, where {:.3g} is allowed", i,
                         operation.name, c10::toString(scalar_type(dtype)), error, allowed);
    }
  }
  return "";
}

}  // namespace

const char* name_of(Operation operation) {
  return kCheckedOperations[static_cast<size_t>(operation)].name;
}

KernelStatus check_operation(Operation operation, c10::Device device, const SelfCheck& check) {
  std::string mismatch;
  try {
    mismatch = find_mismatch(kCheckedOperations[static_cast<size_t>(operation)], device, check);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    mismatch = "it failed: " + first_line(error.what_without_backtrace());
  } catch (const DeviceError& error) {
    mismatch = fmt::format("it failed: {}", error.what());
  }
  return {name_of(operation), mismatch.empty() ? "ok" : "mismatch", mismatch};
}

std::vector<KernelStatus> check_kernels(const Kernels& kernels, const SelfCheck& check) {
  const KernelScope scope(&kernels);
  std::vector<KernelStatus> statuses;
  statuses.reserve(kOperationCount);
  for (size_t index = 0; index < kOperationCount; ++index) {
    statuses.push_back(check_operation(static_cast<Operation>(index), c10::kCPU, check));
  }
  return statuses;
}

std::string find_kernel_mismatch(const Kernels& kernels, const SelfCheck& check) {
  for (const KernelStatus& status : check_kernels(kernels, check)) {
    if (!status.mismatch.empty()) return status.mismatch;
  }
  return "";
}

}  // namespace headrace
