#include "ops/linear/panels.h"

#include "base/error.h"
#include "ops/kernel_choice.h"

namespace headrace {

std::array<int64_t, 4> shape_in_panels(int64_t cols, int64_t depth, at::ScalarType type) {
  const int64_t per_word = type == at::kFloat ? 1 : 2;
  return {padded_for_panels(cols) / kPanelColumns, padded_for_panels(depth) / per_word,
          kPanelColumns, per_word};
}

void write_panels(const Tensor& matrix, const Tensor& panels) {
  const int64_t cols = matrix.size(-2);
  const int64_t depth = matrix.size(-1);
  HEADRACE_CHECK(panels.is_contiguous() && panels.dtype() == matrix.dtype() &&
                     panels.sizes().slice(matrix.dim() - 2) ==
                         at::IntArrayRef(shape_in_panels(cols, depth, matrix.scalar_type())),
                 "write_panels: {} {} does not fit {} {}", matrix.toString(),
                 c10::str(matrix.sizes()), panels.toString(), c10::str(panels.sizes()));
  if (matrix.dim() == 2 && matrix.is_cpu()) {
    if (const Kernels* kernels = kernels_for(Operation::kFewRows, {matrix, panels})) {
      kernels->pack_panels(to_matrix(matrix.t()), panels.data_ptr());
      return;
    }
  }
  const Tensor padded = read_panels(panels).zero_();
  padded.narrow(-2, 0, cols).narrow(-1, 0, depth).copy_(matrix);
  panels.copy_(padded.view(panels.transpose(-3, -2).sizes()).transpose(-3, -2));
}

Tensor read_panels(const Tensor& panels) {
  return panels.transpose(-3, -2).clone(at::MemoryFormat::Contiguous).flatten(-2).flatten(-3, -2);
}

}  // namespace headrace
