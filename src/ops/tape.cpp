#include "ops/tape.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "ops/attention/rope.h"
#include "ops/linear/embedding.h"
#include "ops/linear/linear.h"

namespace headrace::tape {
namespace {

using torch::autograd::variable_list;

// From the gradient of a result, which it must not change, to those of the inputs.
using Backward = std::function<variable_list(const Tensor&)>;
// Autograd sees nothing of what an operation does inside.
using Unrecorded = at::AutoDispatchBelowADInplaceOrView;

thread_local bool is_recording = false;

class Step final : public torch::autograd::Node {
 public:
  Step(Backward backward, torch::autograd::edge_list&& inputs)
      : Node(std::move(inputs)), backward_(std::move(backward)) {}

  void release_variables() override { backward_ = nullptr; }

 protected:
  variable_list apply(variable_list&& gradients) override {
    const Unrecorded unrecorded;
    return backward_(gradients[0].contiguous());
  }

 private:
  Backward backward_;
};

// A result gets its step even if no input needs a gradient, as a weight may.
Tensor recorded(const Tensor& result, const variable_list& inputs, Backward backward) {
  if (!is_recording) return result;
  // The step may hold the result itself, which so must not hold the step.
  Tensor own = result.tensor_data();
  torch::autograd::set_history(
      own,
      std::make_shared<Step>(std::move(backward), torch::autograd::collect_next_edges(inputs)));
  return own;
}

Tensor rows_of(const Tensor& x) { return x.defined() ? x.tensor_data().contiguous() : x; }
Tensor new_like(const Tensor& x) { return x.defined() ? new_rows(x, x.size(1)) : x; }

}  // namespace

Tensor linear(const Tensor& x, const Affine& affine, int64_t width) {
  const Unrecorded unrecorded;
  const Tensor in = rows_of(x);
  const Tensor out = new_rows(in, width);
  headrace::linear(in, affine, out);
  return recorded(out, {x}, [in, affine, is_wanted = x.requires_grad()](const Tensor& d_out) {
    const LinearBackward backward(d_out, affine);
    backward.to_weights(in);
    const Tensor d_in = is_wanted ? new_like(in) : Tensor();
    if (is_wanted) backward.to_input(d_in);
    return variable_list{d_in};
  });
}

Tensor norm(const Tensor& x, const Affine& affine, NormForm form) {
  const Unrecorded unrecorded;
  const Tensor in = rows_of(x);
  return recorded(headrace::norm(in, affine, form), {x}, [in, affine, form](const Tensor& d_out) {
    const Tensor d_in = new_like(in);
    norm_backward(in, affine, form, d_out, d_in);
    return variable_list{d_in};
  });
}

Tensor apply_curve(Curve curve, const Tensor& x, const Tensor& factor) {
  const Unrecorded unrecorded;
  const Gated in{rows_of(x), rows_of(factor)};
  return recorded(headrace::apply_curve({curve}, in), {x, factor},
                  [curve, in](const Tensor& d_out) {
                    const Gated d_in{new_like(in.x), new_like(in.factor)};
                    curve_backward({curve}, in, d_out.clone(), d_in);
                    return variable_list{d_in.x, d_in.factor};
                  });
}

Tensor attention(const AttentionShape& shape, const Qkv& qkv) {
  const Unrecorded unrecorded;
  const Qkv in{rows_of(qkv.q), rows_of(qkv.k), rows_of(qkv.v)};
  const Sequences sequence({0, in.q.size(0)}, in.q.device());
  const Attended attended{new_like(in.q),
                          new_rows(in.q, in.q.size(1) / shape.head_dim, DType::kF32)};
  headrace::attention(shape, sequence, in, attended);
  return recorded(attended.out, {qkv.q, qkv.k, qkv.v}, [=](const Tensor& d_out) {
    const Qkv d_in{new_like(in.q), new_like(in.k), new_like(in.v)};
    attention_backward(shape, sequence, in, attended, d_out, d_in);
    return variable_list{d_in.q, d_in.k, d_in.v};
  });
}

Tensor rope_by_halves(const Tensor& x, std::span<const Tensor, 2> tables, int64_t head_dim) {
  const Unrecorded unrecorded;
  const auto turned = [head_dim, own = std::array{tables[0], tables[1]}](const Tensor& all,
                                                                         Rotation rotation) {
    const Tensor halves =
        all.unflatten(1, {-1, 2, head_dim / 2}).movedim(2, 0).clone(at::MemoryFormat::Contiguous);
    for (const int64_t half : {0, 1}) {
      rope(halves[half].flatten(1), own[half], head_dim / 2, rotation);
    }
    return halves.movedim(0, 2).flatten(1);
  };
  return recorded(turned(rows_of(x), Rotation::kForward), {x}, [turned](const Tensor& d_out) {
    return variable_list{turned(d_out, Rotation::kBackward)};
  });
}

Tensor look_up(const Weight& table, std::span<const int64_t> rows, const Tensor& like) {
  const Unrecorded unrecorded;
  const Lookup lookup(rows, like.device());
  const Tensor out = like.new_empty({std::ssize(rows), like.size(1)});
  embed({table}, lookup, out);
  return recorded(out, {}, [table, lookup](const Tensor& d_out) {
    embed_backward({table}, lookup, d_out);
    return variable_list();
  });
}

Tensor differentiate(const std::function<Tensor(const Tensor&)>& function, const Tensor& x,
                     const Tensor& d_out, bool wants_input) {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::impl::ForceDispatchKeyGuard with_autograd(
      keys.included_, keys.excluded_ - c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  // The workspace, the kernels and the stream are this thread's, so the backward pass stays on it.
  const c10::AutogradState outer = c10::AutogradState::get_tls_state();
  c10::AutogradState::get_tls_state().set_grad_mode(true);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  is_recording = true;
  const auto restore = c10::make_scope_exit([&] {
    c10::AutogradState::set_tls_state(outer);
    is_recording = false;
  });
  const Tensor leaf = x.tensor_data().requires_grad_(wants_input);
  torch::autograd::backward({function(leaf)}, {d_out});
  return leaf.grad();
}

}  // namespace headrace::tape
