#include "ops/linear/panels.h"

#include "base/error.h"
#include "ops/kernel_choice.h"

namespace headrace {

std::array<int64_t, 4> shape_in_strips(int64_t cols, int64_t depth, at::ScalarType type) {
  const int64_t per_word = type == at::kFloat ? 1 : 2;
  return {padded_for_strips(cols) / kStripColumns, padded_for_strips(depth) / per_word,
          kStripColumns, per_word};
}

void write_strips(const Tensor& matrix, const Tensor& strips) {
  const int64_t cols = matrix.size(-2);
  const int64_t depth = matrix.size(-1);
  HEADRACE_CHECK(strips.is_contiguous() && strips.dtype() == matrix.dtype() &&
                     strips.sizes().slice(matrix.dim() - 2) ==
                         at::IntArrayRef(shape_in_strips(cols, depth, matrix.scalar_type())),
                 "write_strips: {} {} does not fit {} {}", matrix.toString(),
                 c10::str(matrix.sizes()), strips.toString(), c10::str(strips.sizes()));
  if (matrix.dim() == 2 && matrix.is_cpu()) {
    if (const Kernels* kernels = kernels_for(Operation::kFewRows, {matrix, strips})) {
      kernels->pack_strips(to_matrix(matrix.t()), strips.data_ptr());
      return;
    }
  }
  const Tensor padded = read_strips(strips).zero_();
  padded.narrow(-2, 0, cols).narrow(-1, 0, depth).copy_(matrix);
  strips.copy_(padded.view(strips.transpose(-3, -2).sizes()).transpose(-3, -2));
}

Tensor read_strips(const Tensor& strips) {
  return strips.transpose(-3, -2).clone(at::MemoryFormat::Contiguous).flatten(-2).flatten(-3, -2);
}

}  // namespace headrace
