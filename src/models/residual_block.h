#pragma once

#include "models/stage.h"

namespace headrace {

// A projection that fills `width` columns of a wider result.
struct Projection {
  AffineIds ids;
  int64_t width = 0;
};

// What attention and the MLP share: output = input + out(mix(in(norm(input)))), where only `mix`
// differs. The normalised input is cheap, so the backward pass computes it again.
class ResidualBlock : public Block {
 public:
  struct Frame {
    std::string name;
    int64_t hidden = 0;
    AffineIds norm;
    float epsilon = 0;
    std::vector<Projection> in;  // Their results lie side by side.
    AffineIds out;
  };

 protected:
  explicit ResidualBlock(Frame frame);

  const Frame& frame() const { return frame_; }
  int64_t projected_width() const { return projected_width_; }

  void project_in(const Weights& weights, const Tensor& input, const Tensor& projected) const;
  // Adds what flows through the block to `d_hidden`, which holds what flows around it.
  void project_in_backward(const Weights& weights, const Tensor& input, const Tensor& d_projected,
                           const Tensor& d_hidden) const;
  // For those two, and for the products with `out`, whose input has `mixed_width` columns.
  int64_t frame_workspace_bytes(int64_t tokens, const Method& method, int64_t mixed_width) const;
  BlockWork frame_work(const Rows& rows, int64_t mixed_width) const;

 private:
  Frame frame_;
  int64_t projected_width_ = 0;
};

}  // namespace headrace
