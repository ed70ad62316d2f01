#pragma once

#include "models/blocks/residual_block.h"
#include "ops/nn/cross_entropy.h"
#include "ops/nn/norm.h"

namespace headrace {

// The rows of a micro-batch that predict a label, and those labels.
struct Targets {
  Tensor rows;
  Tensor ids;
  Tensor scales;  // fp32, if each one's loss has a factor of its own in the backward pass.
};

// What a call of the head does with the tiles that it is handed.
struct HeadPass {
  // Adds their logits to the totals. The tiles come in order, and the last one gives the loss.
  bool score = false;
  // Runs backward for `scale` times the loss. The tiles come in reverse, and the first one fills
  // `d_hidden`. Unless this call also scores, it computes their logits again.
  bool backward = false;
  float scale = 1;
  bool is_frozen = false;  // For its cost alone: the table gets no gradient.
  int64_t chunk_rows = 0;
  Tensor d_hidden;
  // These carry a row for each target from one call to the next. A call that gets every tile needs
  // neither.
  Tensor totals;    // fp32 [at least the targets, kSoftmaxTotals]
  Tensor d_normed;  // fp32 [at least the targets, hidden]
};

// The last stage: a norm, and the projection onto the vocabulary.
//
// Only the targets' rows are computed, a chunk at a time, so the logits never exist whole. One call
// with every tile and two sweeps with one tile each do the same sums in the same order.
class Head final : public Stage {
 public:
  struct Spec {
    int64_t hidden = 0;
    AffineIds norm;
    NormForm form;
    float cap = 0;  // If not 0, the logits pass through Curve::kCap with this limit.
    std::vector<Projection> to_state;
  };

  Head(const Spec& spec, Tiles table);

  // What a sweep over the tiles carries from call to call, as HeadPass has them.
  enum Carried : uint8_t { kTotals, kNormedGradient };

  // A whole head runs backward within its forward call.
  std::vector<Call> calls(const Split& split) const override;
  std::vector<Edge> edges() const override;

  // For a chunk of this many rows, and for a call on this many targets, with these tiles.
  int64_t workspace_bytes(int64_t rows, std::span<const Tile> tiles, const Method& method) const;
  Work work(int64_t targets, std::span<const Tile> tiles, const HeadPass& pass) const;

  // Fills the columns of the tiles at hand, in fp32 [tokens, vocabulary].
  void logits(const Weights& weights, const Tensor& input, const Tensor& out) const;

  // What an MTP head goes on from: the normed rows, or their projections side by side if it has
  // any.
  Tensor state(const Weights& weights, const Tensor& input) const;

  // Returns the sum of the targets' losses if it scores the last tile, and else zero.
  Tensor run(const Weights& weights, const Tensor& input, const Targets& targets,
             const HeadPass& pass) const;

 private:
  void project(const Weight& tile, const Tensor& normed, const Tensor& out) const;
  // `pass` holds the chunk's rows of the totals and of d_normed.
  void run_chunk(const Weights& weights, const Tensor& input, const Targets& targets,
                 const HeadPass& pass) const;

  Spec spec_;
};

}  // namespace headrace
