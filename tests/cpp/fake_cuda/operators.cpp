// Computes what ATen's CUDA kernels would have. Each operator first runs as it does on a card. If
// it has launched a kernel of its own, it then runs again on the CPU, over the same memory.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include "fake_cuda/card.h"

namespace fake_cuda {
namespace {

using at::Tensor;
using torch::jit::Stack;

constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

Tensor on_cpu(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  TORCH_CHECK(tensor.numel() == 0 || is_on_card(tensor.data_ptr()), "not the card's memory");
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

c10::IValue on_cpu(const c10::IValue& value) {
  if (value.isTensor()) return on_cpu(value.toTensor());
  if (!value.isTensorList()) return value;
  std::vector<Tensor> tensors;
  for (const Tensor& tensor : value.toTensorVector()) tensors.push_back(on_cpu(tensor));
  return tensors;
}

// Rows of one sequence of a call to flash attention, which rounds what it multiplies to bf16.
class FlashSequence {
 public:
  // Its queries, or its keys.
  FlashSequence(const Tensor& starts, int64_t index, int64_t heads)
      : begin_(starts[index].item<int64_t>()),
        end_(starts[index + 1].item<int64_t>()),
        heads_(heads) {}

  int64_t length() const { return end_ - begin_; }

  // [tokens, heads, width] as [heads, length, width], which can be written.
  Tensor own(const c10::IValue& all) const {
    const Tensor& tensor = all.toTensor();
    TORCH_CHECK(reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0 &&
                    tensor.stride(0) % 8 == 0 && tensor.stride(1) % 8 == 0,
                "CUDA error: misaligned address");
    return tensor.slice(0, begin_, end_).transpose(0, 1);
  }
  Tensor read(const c10::IValue& all) const {
    return own(all).to(at::kFloat).repeat_interleave(heads_ / own(all).size(0), 0);
  }
  Tensor lse(const c10::IValue& all) const {
    TORCH_CHECK(all.toTensor().is_contiguous() && all.toTensor().size(0) == heads_, "a wrong lse");
    return all.toTensor().slice(1, begin_, end_).unsqueeze(2);
  }
  static Tensor rounded(const Tensor& values) { return values.to(at::kBFloat16).to(at::kFloat); }

 private:
  int64_t begin_;
  int64_t end_;

  int64_t heads_;
};

void compute_flash(const c10::FunctionSchema& schema, const Stack& arguments,
                   const Stack& results) {
  const auto get = [&](const char* name) -> const c10::IValue& {
    return arguments.at(schema.argumentIndexWithName(name).value_or(-1));
  };
  const Tensor starts = get("cum_seq_k").toTensor();
  const Tensor q_starts = get("cum_seq_q").toTensor();
  const double scale = get("scale").toDouble();
  const int64_t heads = get("query").toTensor().size(1);
  const int64_t left = get("window_size_left").toInt();
  const bool is_causal = get("is_causal").toBool();
  TORCH_CHECK(starts.numel() == q_starts.numel() &&
              get("window_size_right").toInt() == (is_causal ? 0 : -1));
  for (int64_t i = 0; i + 1 < starts.numel(); ++i) {
    const FlashSequence sequence(q_starts, i, heads);
    const FlashSequence keys(starts, i, heads);
    TORCH_CHECK(sequence.length() <= get("max_q").toInt() && keys.length() <= get("max_k").toInt());
    // The last query stands beside the last key.
    const int64_t earlier = keys.length() - sequence.length();
    const Tensor seen = starts.new_ones({sequence.length(), keys.length()}, at::kBool);
    if (is_causal) seen.tril_(earlier);
    if (left >= 0) seen.triu_(earlier - left);
    const Tensor scores = sequence.read(get("query"))
                              .bmm(keys.read(get("key")).mT())
                              .mul_(scale)
                              .masked_fill_(seen.logical_not(), -INFINITY);
    const Tensor v = keys.read(get("value"));
    if (schema.name().ends_with("forward")) {
      sequence.own(results[0]).copy_(FlashSequence::rounded(scores.softmax(2)).bmm(v));
      sequence.lse(results[1]).copy_(scores.logsumexp(2, true));
      continue;
    }
    const Tensor weights = scores.sub(sequence.lse(get("logsumexp"))).exp_();
    const Tensor d_out = sequence.read(get("grad_out"));
    const Tensor d_scores = FlashSequence::rounded(
        d_out.bmm(v.mT()).sub_(d_out.mul(sequence.read(get("out"))).sum(2, true)).mul_(weights));
    const auto write = [&](const Tensor& own, const Tensor& values) {
      own.copy_(FlashSequence::rounded(values).unflatten(0, {own.size(0), -1}).sum(1));
    };
    write(sequence.own(results[0]), d_scores.bmm(keys.read(get("key"))).mul_(scale));
    write(keys.own(results[1]), d_scores.mT().bmm(sequence.read(get("query"))).mul_(scale));
    write(keys.own(results[2]), FlashSequence::rounded(weights).mT().bmm(d_out));
  }
}

void run_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Stack arguments(stack->end() - std::ssize(schema.arguments()), stack->end());
  const int64_t outer = std::exchange(owed_kernels(), 0);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  if (std::exchange(owed_kernels(), outer) == 0) return;

  const c10::impl::ExcludeDispatchKeyGuard plain(kKey);
  const Access access;
  Stack results(stack->end() - std::ssize(schema.returns()), stack->end());
  for (Stack* values : {&arguments, &results}) {
    for (c10::IValue& value : *values) {
      if (value.isTensor() && is_dry(value.toTensor().numel())) return;
      value = on_cpu(value);
    }
  }
  if (schema.name().starts_with("aten::_flash_attention")) {
    compute_flash(schema, arguments, results);
    return;
  }
  op.callBoxed(&arguments);
  for (size_t i = 0; i < results.size() && !schema.is_mutable(); ++i) {
    results[i].toTensor().copy_(arguments[i].toTensor());
  }
}

}  // namespace

int64_t& owed_kernels() {
  thread_local int64_t count = 0;
  return count;
}

void compute_for_this_thread() { c10::impl::tls_set_dispatch_key_included(kKey, true); }

// NOLINTNEXTLINE
TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

}  // namespace fake_cuda
