#include "ops/attention/recurrent.h"

#include <ATen/ops/cat.h>

#include "base/error.h"
#include "base/sizes.h"
#include "ops/kernel_choice.h"

namespace headrace {
namespace {

// For the references: a matrix of [rows, columns] for each of some heads, as a state holds it.
class StoredState {
 public:
  StoredState(const ScanArgs& on_host, const Tensor& like, std::array<int64_t, 3> shape)
      : args_(on_host), like_(like), shape_(shape) {}

  Tensor read(int32_t slot) const {
    const Tensor bands = like_.new_zeros({shape_[0], bands_in(shape_[2]), shape_[1], kBandColumns});
    if (slot >= 0) bands.copy_(stored(slot, bands));
    return bands.transpose(1, 2).flatten(2).narrow(2, 0, shape_[2]).contiguous();
  }

  void write(int32_t slot, const Tensor& state) const {
    if (slot < 0) return;
    const Tensor padded =
        like_.new_zeros({shape_[0], shape_[1], bands_in(shape_[2]), kBandColumns});
    padded.flatten(2).narrow(2, 0, shape_[2]).copy_(state);
    stored(slot, padded.transpose(1, 2)).copy_(padded.transpose(1, 2));
  }

 private:
  Tensor stored(int32_t slot, const Tensor& bands) const {
    auto* start = reinterpret_cast<std::byte*>(args_.state_at(slot, 0));
    return view_memory(start, bands.numel(), at::kFloat, bands.device()).view(bands.sizes());
  }

  ScanArgs args_;
  const Tensor& like_;
  std::array<int64_t, 3> shape_;
};

Tensor rows_of_run(const Scans& scans, const ScanRun& run, const Tensor& all) {
  return all.slice(0, run.first_row, scans.stops_of(run).back().end_row);
}

void check_delta(const RecurrentShape& shape, const Scans& scans, const DeltaInputs& in,
                 const Tensor& out) {
  HEADRACE_CHECK(shape.heads % shape.key_heads == 0 &&
                     std::max(shape.key_dim, shape.value_dim) <= kMaxRecurrentDim,
                 "delta rule: cannot take {} heads and {} key heads of {} by {}", shape.heads,
                 shape.key_heads, shape.key_dim, shape.value_dim);
  const auto expect = [&](const char* what, const Tensor& tensor, int64_t cols) {
    expect_rows("delta rule", what, tensor, scans.rows(), cols, at::kFloat);
  };
  expect("q", in.q, shape.key_width());
  expect("k", in.k, shape.key_width());
  expect("v", in.v, shape.value_width());
  expect("kept", in.kept, shape.heads);
  expect("written", in.written, shape.heads);
  expect("the result", out, shape.value_width());
}

DeltaArgs delta_args(const RecurrentShape& shape, const ScanArgs& scans, const DeltaInputs& in,
                     const Tensor& out) {
  return {scans,           shape.key_dim,   shape.value_dim,    to_matrix(in.q),
          to_matrix(in.k), to_matrix(in.v), to_matrix(in.kept), to_matrix(in.written),
          to_matrix(out)};
}

// The references' view of a token, whose tensors broadcast over [heads, key_dim, value_dim].
struct DeltaToken {
  DeltaToken(const RecurrentShape& shape, const DeltaInputs& in, int64_t row)
      : shape(shape),
        row(row),
        q(shared(in.q)),
        k(shared(in.k)),
        kept(in.kept[row].view({-1, 1, 1})),
        written(in.written[row].view({-1, 1, 1})),
        v(values(in.v)) {}

  Tensor shared(const Tensor& all) const {
    return all[row]
        .view({shape.key_heads, 1, -1})
        .expand({-1, shape.heads / shape.key_heads, -1})
        .reshape({shape.heads, -1, 1});
  }
  Tensor keys(const Tensor& all) const { return all[row].view({shape.heads, -1, 1}); }
  Tensor values(const Tensor& all) const { return all[row].view({shape.heads, 1, -1}); }

  // Returns the error that it corrects.
  Tensor advance(const Tensor& state) const {
    Tensor error = v.sub(state.mul_(kept).mul(k).sum(1, true));
    state.add_(k.mul(error.mul(written)));
    return error;
  }

  const RecurrentShape& shape;
  int64_t row;
  Tensor q, k, kept, written, v;
};

// What the backward kernel fills.
struct DeltaTerms {
  Tensor error, d_v, d_q, d_k;
};

void delta_terms_by_reference(const RecurrentShape& shape, const Scans& scans,
                              const DeltaInputs& in, const Tensor& d_out, const DeltaTerms& terms) {
  const Tensor state = d_out.new_empty({shape.heads, shape.key_dim, shape.value_dim});
  for (const ScanRun& run : scans.runs()) {
    const int64_t end = scans.stops_of(run).back().end_row;
    state.zero_();
    for (int64_t row = run.first_row; row < end; ++row) {
      const DeltaToken token(shape, in, row);
      token.values(terms.error).copy_(token.advance(state));
      token.keys(terms.d_q).copy_(state.mul(token.values(d_out)).sum(2, true));
    }
    const Tensor& d_state = state.zero_();
    for (int64_t row = end - 1; row >= run.first_row; --row) {
      const DeltaToken token(shape, in, row);
      d_state.add_(token.q.mul(token.values(d_out)));
      const Tensor d_v = d_state.mul(token.k).sum(1, true).mul_(token.written);
      token.values(terms.d_v).copy_(d_v);
      token.keys(terms.d_k).copy_(
          d_state.mul(token.values(terms.error)).sum(2, true).mul_(token.written));
      d_state.sub_(token.k.mul(d_v)).mul_(token.kept);
    }
    state.zero_();
    for (int64_t row = run.first_row; row < end; ++row) {
      const DeltaToken token(shape, in, row);
      token.keys(terms.d_k).sub_(state.mul(token.values(terms.d_v)).sum(2, true).mul_(token.kept));
      token.advance(state);
    }
  }
}

}  // namespace

int64_t RecurrentShape::state_values() const {
  return delta_values() +
         round_up(bands_in(mixed_width()) * (kTaps - 1) * kBandColumns, band_values());
}

Scans::Scans(std::span<const int64_t> starts, c10::Device device) {
  for (int32_t i = 0; i + 1 < std::ssize(starts); ++i) {
    runs_.push_back({static_cast<int32_t>(starts[i]), -1, i, i + 1});
    stops_.push_back({static_cast<int32_t>(starts[i + 1])});
  }
  upload(device);
}

Scans::Scans(std::span<const StateRoute> routes, c10::Device device) {
  for (const StateRoute& route : routes) {
    ScanRun run{stops_.empty() ? 0 : stops_.back().end_row, route.from,
                static_cast<int32_t>(stops_.size())};
    for (const auto& [tokens, to] : route.stops) {
      stops_.push_back({run.first_row + static_cast<int32_t>(tokens), to});
    }
    run.end_stop = static_cast<int32_t>(stops_.size());
    runs_.push_back(run);
  }
  upload(device);
}

void Scans::upload(c10::Device device) {
  if (device.is_cpu() || runs_.empty()) return;
  std::vector<int32_t> all;
  for (const ScanRun& run : runs_) {
    all.insert(all.end(), {run.first_row, run.from, run.first_stop, run.end_stop});
  }
  for (const ScanStop& stop : stops_) all.insert(all.end(), {stop.end_row, stop.to});
  on_device_ = to_int32(all, device);
}

ScanArgs Scans::args(const StateSlots& states, bool on_host) const {
  if (on_host) return {runs_.data(), std::ssize(runs_), stops_.data(), states};
  const auto* runs = static_cast<const ScanRun*>(on_device_.data_ptr());
  return {runs, std::ssize(runs_), reinterpret_cast<const ScanStop*>(runs + runs_.size()), states};
}

void convolve(const Scans& scans, const StateSlots& states, const Tensor& x, const Tensor& taps,
              const Tensor& out) {
  const int64_t cols = x.size(1);
  expect_rows("convolve", "x", x, scans.rows(), cols, at::kFloat);
  expect_rows("convolve", "the taps", taps, kTaps, cols, at::kFloat);
  expect_rows("convolve", "the result", out, scans.rows(), cols, at::kFloat);
  if (const Kernels* kernels = kernels_for(Operation::kRecurrent, {x, taps, out})) {
    kernels->convolve(
        {scans.args(states, x.is_cpu()), to_matrix(x), to_matrix(taps), to_matrix(out)});
    return;
  }
  const StoredState state(scans.args(states, true), x, {1, kTaps - 1, cols});
  for (const ScanRun& run : scans.runs()) {
    const Tensor rows = at::cat({state.read(run.from)[0], rows_of_run(scans, run, x)});
    const Tensor own = rows_of_run(scans, run, out).zero_();
    for (int i = 0; i < kTaps; ++i) own.add_(rows.narrow(0, i, own.size(0)).mul(taps[i]));
    for (const ScanStop& stop : scans.stops_of(run)) {
      state.write(stop.to, rows.narrow(0, stop.end_row - run.first_row, kTaps - 1));
    }
  }
}

Tensor convolve_backward(const Scans& scans, const Tensor& x, const Tensor& taps,
                         const Tensor& d_out, const Tensor& d_x) {
  for (const Tensor& rows : {x, d_out, d_x}) {
    expect_rows("convolve", "an activation", rows, scans.rows(), taps.size(1), at::kFloat);
  }
  expect_rows("convolve", "the taps", taps, kTaps, x.size(1), at::kFloat);
  Tensor d_taps = taps.new_zeros(taps.sizes());
  if (const Kernels* kernels = kernels_for(Operation::kRecurrent, {x, taps, d_out, d_x})) {
    kernels->convolve({scans.args({}, x.is_cpu()), to_matrix(x), to_matrix(taps), to_matrix(d_out),
                       to_matrix(d_x), to_matrix(d_taps)});
    return d_taps;
  }
  d_x.zero_();
  for (const ScanRun& run : scans.runs()) {
    for (int age = 0; age < kTaps; ++age) {
      const Tensor later = rows_of_run(scans, run, d_out).slice(0, age);
      d_x.narrow(0, run.first_row, later.size(0)).add_(later.mul(taps[kTaps - 1 - age]));
      d_taps[kTaps - 1 - age].add_(x.narrow(0, run.first_row, later.size(0)).mul(later).sum(0));
    }
  }
  return d_taps;
}

void delta_rule(const RecurrentShape& shape, const Scans& scans, const StateSlots& states,
                const DeltaInputs& in, const Tensor& out) {
  check_delta(shape, scans, in, out);
  if (const Kernels* kernels =
          kernels_for(Operation::kRecurrent, {in.q, in.k, in.v, in.kept, in.written, out})) {
    kernels->delta_rule(delta_args(shape, scans.args(states, out.is_cpu()), in, out));
    return;
  }
  const StoredState stored(scans.args(states, true), out,
                           {shape.heads, shape.key_dim, shape.value_dim});
  for (const ScanRun& run : scans.runs()) {
    const Tensor state = stored.read(run.from);
    int64_t row = run.first_row;
    for (const ScanStop& stop : scans.stops_of(run)) {
      for (; row < stop.end_row; ++row) {
        const DeltaToken token(shape, in, row);
        token.advance(state);
        token.values(out).copy_(state.mul(token.q).sum(1, true));
      }
      stored.write(stop.to, state);
    }
  }
}

void delta_rule_backward(const RecurrentShape& shape, const Scans& scans, const DeltaInputs& in,
                         const Tensor& d_out, const DeltaInputs& d_in) {
  check_delta(shape, scans, in, d_out);
  check_delta(shape, scans, d_in, {});
  const int64_t key_width = shape.heads * shape.key_dim;
  const DeltaTerms terms{new_rows(d_out, shape.value_width()), d_in.v, new_rows(d_out, key_width),
                         new_rows(d_out, key_width)};
  const Kernels* kernels =
      kernels_for(Operation::kRecurrent, {in.q, in.k, in.v, in.kept, in.written, d_out, d_in.v});
  if (kernels != nullptr) {
    DeltaArgs args = delta_args(shape, scans.args({}, d_out.is_cpu()), in, d_out);
    args.error = to_matrix(terms.error);
    args.d_v = to_matrix(terms.d_v);
    args.d_q = to_matrix(terms.d_q);
    args.d_k = to_matrix(terms.d_k);
    kernels->delta_rule(args);
  } else {
    delta_terms_by_reference(shape, scans, in, d_out, terms);
  }
  const auto by_key_head = [&](const Tensor& all) {
    return all.unflatten(1, {shape.key_heads, -1, shape.key_dim});
  };
  const auto sum_by_head = [&](const Tensor& all) {
    return all.view({all.size(0), shape.heads, -1}).sum(2);
  };
  by_key_head(d_in.q).copy_(by_key_head(terms.d_q).sum(2, true));
  by_key_head(d_in.k).copy_(by_key_head(terms.d_k).sum(2, true));
  d_in.written.copy_(sum_by_head(terms.error.mul_(d_in.v)));
  // Fading at a token scales what earlier values wrote, as later queries read it. So its gradient
  // is what those values gave in all, less what earlier queries took.
  const Tensor balance = sum_by_head(terms.error.copy_(in.v).mul_(d_in.v))
                             .sub_(sum_by_head(by_key_head(terms.d_q).mul_(by_key_head(in.q))));
  if (kernels != nullptr) {
    kernels->sum_before({scans.args({}, d_out.is_cpu()), to_matrix(balance), to_matrix(d_in.kept)});
    return;
  }
  for (const ScanRun& run : scans.runs()) {
    d_in.kept[run.first_row].zero_();
    for (int64_t row = run.first_row + 1; row < scans.stops_of(run).back().end_row; ++row) {
      d_in.kept[row].copy_(d_in.kept[row - 1]).add_(balance[row - 1]);
    }
  }
}

int64_t delta_workspace_bytes(const RecurrentShape& shape, int64_t tokens, const Method& method) {
  const int64_t width =
      shape.value_width() + 2 * shape.heads * shape.key_dim + shape.key_width() + 8 * shape.heads;
  return tokens * width * 4 + scan_workspace_bytes(shape, tokens, method);
}

int64_t scan_workspace_bytes(const RecurrentShape& shape, int64_t tokens, const Method& method) {
  const int64_t taps = 4 * shape.mixed_width() * kTaps;
  const int64_t reference = 4 * shape.delta_values() + 2 * tokens * shape.mixed_width();
  return (taps + (method.references ? reference : 0)) * 4;
}

}  // namespace headrace
