#pragma once

#include "models/core/stage.h"
#include "ops/nn/norm.h"

namespace headrace {

// The first stage of an MTP head after its embedding. It projects a token's embedding and a state,
// which are both bypasses, side by side. It is never trained.
class MtpInput final : public Block {
 public:
  struct Spec {
    int64_t width = 0;  // Of each of the two.
    int64_t hidden = 0;
    std::array<BypassId, 2> inputs{};
    AffineIds projection;
    std::array<AffineIds, 2> norms;  // They may be absent.
    NormForm form;
  };

  explicit MtpInput(const Spec& spec)
      : Block("mtp input", {spec.projection, spec.norms[0], spec.norms[1]}), spec_(spec) {}

  std::vector<Edge> edges() const override { return {{"joined", 2 * spec_.width}}; }
  std::vector<BypassUse> bypasses() const override {
    return {{spec_.inputs[0]}, {spec_.inputs[1]}};
  }
  bool is_row_wise() const override { return true; }
  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  BlockWork work(const Rows& rows) const override {
    return {.forward = Work::product(rows.tokens, spec_.hidden, 2 * spec_.width)};
  }
  void forward(const Operands& in, const Tensor& output) const override;
  void backward(const Operands& in, const Tensor& d_hidden) const override;

 private:
  Spec spec_;
};

}  // namespace headrace
