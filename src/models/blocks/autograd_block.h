#pragma once

#include <functional>
#include <string>
#include <vector>

#include "models/core/stage.h"

namespace headrace {

// A stage of an encoder that is given as its forward pass over one medium, in the operations of
// ops/tape.h and ATen's. Its backward pass computes that again under autograd. It may change the
// width of its rows, and turn rows into tokens.
class AutogradBlock final : public Block {
 public:
  struct Input {
    Tensor x;
    const Medium& medium;
    const Weights& weights;
    std::vector<Tensor> rope_tables;
  };

  // For each row of its input.
  struct Cost {
    int64_t values = 0;    // Of all the results that the forward pass makes, in the weights' type.
    int64_t products = 0;  // Multiplications.
    int64_t widest = 0;    // The longest side of any of its matrices.
    std::optional<CacheShape> heads;  // If it has attention.
    int64_t fixed_bytes = 0;          // What does not grow with the rows.
  };

  struct Spec {
    std::string name;
    std::vector<AffineIds> parameters;
    Cost cost;
    std::function<Tensor(const Input&)> compute;
  };

  // Between these kinds of rows.
  AutogradBlock(Spec spec, RowKind from, RowKind to);

  int64_t workspace_bytes(int64_t tokens, const Method& method) const override;
  int64_t forward_workspace_bytes(int64_t tokens, const Method& method) const override;
  BlockWork work(const Rows& rows) const override;

  void forward(const Operands& in, const Tensor& output) const override;
  void backward(const Operands& in, const Tensor& d_hidden) const override;

 private:
  // Calls use(its input, the first row of that, the first row of its output).
  template <class Use>
  void for_each_medium(const Operands& in, const Use& use) const;

  Spec spec_;
  RowKind from_;
  RowKind to_;
};

}  // namespace headrace
