#include "models/blocks/mtp_input.h"

#include "base/error.h"
#include "ops/linear/linear.h"

namespace headrace {

int64_t MtpInput::workspace_bytes(int64_t tokens, const Method& method) const {
  return std::max(linear_workspace_bytes(tokens, spec_.hidden, 2 * spec_.width, method),
                  method.reference_bytes(tokens * spec_.width));
}

void MtpInput::forward(const Operands& in, const Tensor& output) const {
  for (int64_t half = 0; half < 2; ++half) {
    const Tensor own = columns_of(in.edges[0], half * spec_.width, spec_.width);
    if (spec_.norms[half].weight == kNoParameter) {
      own.copy_(in.bypassed[half]);
    } else {
      norm(in.bypassed[half], in.weights[spec_.norms[half]], spec_.form, own);
    }
  }
  linear(in.edges[0], in.weights[spec_.projection], output);
}

void MtpInput::backward(const Operands& /*in*/, const Tensor& /*d_hidden*/) const {
  fail("an MTP head is never trained");
}

}  // namespace headrace
