#pragma once

#include "models/core/stage.h"
#include "ops/linear/linear.h"
#include "ops/nn/norm.h"

namespace headrace {

// A projection that fills `width` columns of a wider result.
struct Projection {
  AffineIds ids;
  int64_t width = 0;
};

// Appends those projections of some rows, with their results side by side.
void add_parts(std::span<const Projection> projections, const Weights& weights, Reach rows,
               std::vector<ProductPart>& parts);

// What most blocks share: output = scale * (input + post_norm(out(mix(in(norm(input)))))), where
// only `mix` differs. The normalised input is cheap, so the backward pass computes it again.
struct ResidualFrame {
  std::string name;
  int64_t hidden = 0;
  AffineIds norm;  // It may be absent, as may the last three.
  NormForm form;
  std::vector<Projection> in;  // Their results lie side by side.
  AffineIds out;
  AffineIds post_norm;
  ParameterId scale = kNoParameter;         // A constant. It comes only with a post_norm.
  ParameterId branch_scale = kNoParameter;  // Of each column, in place of a post_norm.

  std::vector<AffineIds> parameters() const;
  int64_t projected_width() const;
  bool has_post_norm() const {
    return post_norm.weight != kNoParameter || branch_scale != kNoParameter;
  }
  // A block's saved tensors, and after them the result of `out` if a norm follows it.
  std::vector<Edge> with_branch(std::vector<Edge> saved) const;
  // Whether a forward pass must go on to project_out.
  bool needs_out(const Tensor& output) const { return output.defined() || has_post_norm(); }

  Tensor normalise(const Weights& weights, const Tensor& input) const;
  void project_in(const Weights& weights, const Tensor& input, const Tensor& projected) const;
  // Into the first edge.
  void project_in(const Operands& own) const { project_in(own.weights, own.input, own.edges[0]); }
  void project_out(const Operands& own, const Tensor& mixed, const Tensor& output) const;
  // The part of that which follows `out`, where there is a post_norm.
  void join(const Weights& weights, const Tensor& input, const Tensor& branch,
            const Tensor& output) const;

  // Returns the gradient of the result of `out`. It leaves what flows around the block in
  // `d_hidden`, and may return that too.
  Tensor join_backward(const Weights& weights, const Tensor& branch, const Tensor& d_hidden) const;
  LinearBackward project_out_backward(const Operands& own, const Tensor& d_hidden) const {
    return {join_backward(own.weights, own.edges.back(), d_hidden), own.weights[out]};
  }
  // Adds what flows through the block to `d_hidden`.
  void project_in_backward(const Weights& weights, const Tensor& input, const Tensor& d_projected,
                           const Tensor& d_hidden) const;

  // For all of those, where the input of `out` has `mixed_width` columns.
  int64_t workspace_bytes(int64_t tokens, const Method& method, int64_t mixed_width) const;
  BlockWork work(const Rows& rows, int64_t mixed_width) const;
};

class ResidualBlock : public Block {
 protected:
  explicit ResidualBlock(ResidualFrame frame);

  const ResidualFrame& frame() const { return frame_; }
  int64_t projected_width() const { return frame_.projected_width(); }

 private:
  ResidualFrame frame_;
};

}  // namespace headrace
