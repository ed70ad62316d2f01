#include "ops/linear/linear.h"

#include "base/error.h"

namespace headrace {
namespace {

// Narrow matrices take the factor, as they have the fewest values.
Tensor scaled(const Tensor& narrow, const Adaptation& adaptation) {
  const float factor = adaptation.scale / (1 - adaptation.dropout.rate);
  return factor == 1 ? narrow : narrow.mul_(factor);
}

Tensor dropped(const Tensor& x, const Adaptation& adaptation) {
  if (adaptation.dropout.rate == 0) return x;
  Tensor kept = new_rows(x, x.size(1));
  drop(adaptation.dropout, x, kept);
  return kept;
}

Tensor narrowed(const Tensor& kept, const Adaptation& adaptation) {
  const Tensor narrow = new_rows(kept, adaptation.down.rows());
  project(kept, {adaptation.down}, narrow);
  return scaled(narrow, adaptation);
}

// Projecting with it multiplies by W, and not by its transpose.
Weight turned(const Tensor& matrix) { return {matrix, true}; }

Tensor replacements_of(const Tensor& all, const RowRun& run) {
  return all.narrow(0, run.place, run.count);
}

Tensor replaced_columns(const Tensor& all, const RowRun& run) {
  return columns_of(all, run.row, run.count);
}

void add_to_sink(const Weight& weight, const Tensor& d_out, const Tensor& x) {
  GradientSink* sink = weight.gradient;
  if (sink == nullptr) return;
  multiply((weight.transposed ? x : d_out).t(), weight.transposed ? d_out : x, sink->sum,
           sink->take_addend());
}

}  // namespace

void linear(const Tensor& x, const Affine& affine, const Tensor& out, const Tensor& addend) {
  const std::span<const Adaptation> adaptations = adaptations_of(affine.weight);
  if (adaptations.empty() || !adaptations[0].is_low_rank()) {
    project(x, affine, out, addend);
    for (const Adaptation& adaptation : adaptations) {
      HEADRACE_CHECK(!addend.defined() && !affine.bias.value.defined(),
                     "linear: a table with replaced rows takes no addend and no bias");
      for (const RowRun& run : adaptation.runs) {
        multiply(adaptation.reach.of(x), replacements_of(adaptation.replacements.value, run).t(),
                 replaced_columns(adaptation.reach.of(out), run));
      }
    }
    return;
  }
  if (const Adaptation& own = adaptations[0]; own.reach.covers(x)) {
    project_both(x, affine, narrowed(dropped(x, own), own), own.up, out, addend);
    return;
  }
  const Tensor sum = new_rows(x, out.size(1), DType::kF32);
  addend.defined() ? sum.copy_(addend) : sum.zero_();
  for (const Adaptation& adaptation : adaptations) {
    const Tensor own = adaptation.reach.of(sum);
    project(narrowed(dropped(adaptation.reach.of(x), adaptation), adaptation), {adaptation.up}, own,
            own);
  }
  project_onto(x, affine, out, sum);
}

void linear_together(const Tensor& x, std::span<const ProductPart> parts, const Tensor& out) {
  JoinedProducts joined(x, out);
  for (const ProductPart& part : parts) {
    if (adaptations_of(part.affine.weight).empty() && joined.add(part)) continue;
    linear(part.rows.of(x), part.affine, columns_of(part.rows.of(out), part.column, part.width));
  }
  joined.run();
}

LinearBackward::LinearBackward(Tensor d_out, Affine affine)
    : d_out_(std::move(d_out)), affine_(std::move(affine)) {
  const Adaptation* own = adaptation();
  if (own == nullptr) return;
  HEADRACE_CHECK(own->reach.covers(d_out_), "linear: no gradient for some tokens' adapter alone");
  if (!own->is_low_rank()) return;
  d_narrow_ = new_rows(d_out_, own->down.rows());
  multiply(d_out_, matrix_of(own->up), d_narrow_);
  scaled(d_narrow_, *own);
}

const Adaptation* LinearBackward::adaptation() const {
  const std::span<const Adaptation> all = adaptations_of(affine_.weight);
  return all.empty() ? nullptr : all.data();
}

void LinearBackward::to_input(const Tensor& d_x, const Tensor& addend) const {
  const Tensor matrix = matrix_of(affine_.weight);
  const Adaptation* own = adaptation();
  if (own == nullptr || !own->is_low_rank()) {
    multiply(d_out_, matrix, d_x, addend);
    if (own == nullptr) return;
    const Tensor replaced = new_rows(d_x, d_x.size(1), DType::kF32);
    for (const RowRun& run : own->runs) {
      multiply(replaced_columns(d_out_, run), matrix.narrow(0, run.row, run.count), replaced);
      multiply(replaced_columns(d_out_, run), replacements_of(own->replacements.value, run), d_x,
               d_x.sub_(replaced));
    }
    return;
  }
  if (own->dropout.rate == 0) {
    project_both(d_out_, {turned(matrix)}, d_narrow_, turned(matrix_of(own->down)), d_x, addend);
    return;
  }
  const Tensor sum = new_rows(d_x, d_x.size(1), DType::kF32);
  multiply(d_narrow_, matrix_of(own->down), sum);
  drop(own->dropout, sum, sum, addend);
  project_onto(d_out_, {turned(matrix)}, d_x, sum);
}

void LinearBackward::to_weights(const Tensor& x) const {
  add_to_sink(affine_.weight, d_out_, x);
  if (GradientSink* sink = affine_.bias.gradient) {
    const Tensor sum = sink->for_adding().unsqueeze(0);
    multiply(d_out_.new_ones({1, d_out_.size(0)}), d_out_, sum, sum);
  }
  const Adaptation* own = adaptation();
  if (own == nullptr) return;
  if (own->is_low_rank()) {
    const Tensor kept = dropped(x, *own);
    add_to_sink(own->up, d_out_, narrowed(kept, *own));
    add_to_sink(own->down, d_narrow_, kept);
  } else if (GradientSink* sink = own->replacements.gradient) {
    for (const RowRun& run : own->runs) {
      const Tensor sum = replacements_of(sink->for_adding(), run);
      multiply(replaced_columns(d_out_, run).t(), x, sum, sum);
    }
  }
}

int64_t linear_workspace_bytes(int64_t rows, int64_t width, int64_t hidden, const Method& method) {
  const int64_t bytes = product_workspace_bytes(rows, width, hidden, method);
  const int64_t rank = method.adapter_rank;
  if (rank == 0) return bytes;
  const int64_t widest = std::max(width, hidden);
  const int64_t size = size_of(method.precision);
  // The fp32 sum, the input after dropout, and the narrow matrices.
  return std::max(bytes, method.reference_bytes(rows * widest)) +
         rows * (widest * 4 + std::min(width, hidden) * 4 + rank * (3 * size + 4));
}

}  // namespace headrace
