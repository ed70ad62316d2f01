#include "ops/attention/recurrent.h"
#include "ops/selfcheck/arguments.h"

namespace headrace {

// Two runs, of which one goes on from a stored state and stores two. Then both, backward.
Results try_recurrent(Arguments& make) {
  if (make.dtype() != DType::kF32) return {};
  const auto dim = [&] { return std::min<int64_t>(make.width(), kMaxRecurrentDim); };
  RecurrentShape shape{make.between(1, 2), 0, dim(), dim()};
  shape.heads = shape.key_heads * make.between(1, 2);
  const std::vector<int64_t> starts{0, make.between(2, 6), make.between(7, 10)};
  const auto rows = [&](int64_t cols) { return make.matrix(starts.back(), cols); };
  const auto make_inputs = [&] {
    return DeltaInputs{rows(shape.key_width()), rows(shape.key_width()).div_(shape.key_dim),
                       rows(shape.value_width()), rows(shape.heads).abs_().div_(2),
                       rows(shape.heads).abs_().div_(2)};
  };
  const DeltaInputs in = make_inputs();
  const Tensor x = rows(shape.mixed_width());
  const Tensor taps = make.matrix(kTaps, shape.mixed_width());

  const Tensor pool = x.new_zeros({3, shape.state_values() + 1});
  const StateSlots states{pool.data_ptr<float>(), pool.stride(0)};
  StateSlots history = states;
  history.first = shape.delta_values();
  Results results{pool};
  for (const int32_t from : {-1, 2}) {
    const std::array routes{StateRoute{from, {{1, 0}, {starts[1], 2}}},
                            StateRoute{-1, {{starts[2] - starts[1]}}}};
    const Scans scans(routes, make.device());
    convolve(scans, history, x, taps, results.emplace_back(rows(shape.mixed_width())));
    delta_rule(shape, scans, states, in, results.emplace_back(rows(shape.value_width())));
  }

  const Scans whole(starts, make.device());
  const Tensor d_x = rows(shape.mixed_width());
  results.push_back(convolve_backward(whole, x, taps, rows(shape.mixed_width()), d_x));
  const DeltaInputs d_in = make_inputs();
  delta_rule_backward(shape, whole, in, rows(shape.value_width()), d_in);
  results.insert(results.end(), {d_x, d_in.q, d_in.k, d_in.v, d_in.kept, d_in.written});
  return results;
}

}  // namespace headrace
