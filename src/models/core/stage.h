#pragma once

#include <map>
#include <string>
#include <vector>

#include "models/core/call.h"
#include "models/core/context.h"
#include "models/core/work.h"
#include "ops/attention/paged_attention.h"
#include "ops/linear/typed_product.h"
#include "ops/nn/routing.h"

namespace headrace {

struct AffineIds {
  ParameterId weight = kNoParameter;
  ParameterId bias = kNoParameter;
  ParameterId scales = kNoParameter;  // Of a weight in MXFP4.
};

// The handles of a stage's parameters, for the length of one call.
class Weights {
 public:
  void set(ParameterId id, Weight weight) { weights_[id] = std::move(weight); }
  void adapt(ParameterId id, Adaptation adaptation) {
    adaptations_[id].push_back(std::move(adaptation));
  }
  bool has(ParameterId id) const { return weights_.contains(id); }

  Weight operator[](ParameterId id) const {
    if (id == kNoParameter) return {};
    Weight weight = weights_.at(id);
    const auto found = adaptations_.find(id);
    if (found != adaptations_.end()) weight.adaptations = &found->second;
    return weight;
  }
  Affine operator[](AffineIds ids) const {
    Affine affine{(*this)[ids.weight], (*this)[ids.bias]};
    if (affine.weight.quantised) affine.weight.scales = (*this)[ids.scales].value;
    return affine;
  }

 private:
  std::map<ParameterId, Weight> weights_;
  std::map<ParameterId, std::vector<Adaptation>> adaptations_;
};

// A step of a model. It holds no tensors and no state: it declares its calls, their parameters and
// the activations between them, and is handed those for each call. It knows nothing of where they
// live.
class Stage {
 public:
  virtual ~Stage() = default;

  const std::string& name() const { return name_; }
  // Those that are not tiles.
  const std::vector<ParameterId>& parameters() const { return parameters_; }
  const Tiles& table() const { return table_; }

  virtual std::vector<Call> calls(const Split& split) const = 0;
  virtual std::vector<Edge> edges() const { return {}; }
  virtual std::vector<BypassUse> bypasses() const { return {}; }
  // Whether it takes hidden vectors. Otherwise it starts from its context, and looks its table up.
  virtual bool has_input() const { return true; }

  // Of a mixture of experts, whose routes decide which of its calls a token needs.
  virtual std::optional<RouterShape> router() const { return std::nullopt; }
  virtual std::vector<ParameterId> expert_parameters(int32_t /*expert*/) const { return {}; }

 protected:
  Stage(std::string name, std::initializer_list<AffineIds> parameters, Tiles table = {})
      : name_(std::move(name)), table_(std::move(table)) {
    for (const AffineIds ids : parameters) add_parameters(ids);
  }

  void add_parameters(AffineIds ids) {
    for (const ParameterId id : {ids.weight, ids.bias, ids.scales}) {
      if (id != kNoParameter) parameters_.push_back(id);
    }
  }

  // With these tiles, and no uses yet.
  Call call_with(Tiles tiles) const;

 private:
  std::string name_;
  std::vector<ParameterId> parameters_;
  Tiles table_;
};

// What a block works on. The caller owns all of it, and so decides what is kept and where.
struct Activations {
  Tensor input;  // [tokens, hidden]. Absent if the block has none.
  // As Stage::edges() lists them. A whole call gets all, and any other only those that it uses.
  std::vector<Tensor> edges;
  // As Stage::bypasses() lists them. What it writes is there only in the pass that first does so.
  std::vector<Tensor> bypassed;
  // Their gradients. A block that reads one adds to its gradient, if that is wanted.
  std::vector<Tensor> d_bypassed;
  // In a backward pass: where the gradient of the input goes, if that is wanted. Unless the block
  // changes the form of its rows, this is `d_hidden` itself.
  Tensor d_input;
  // In inference, the rows that were routed to a call's experts, and which of those each takes. The
  // output, in fp32, then gets what they make of them, before their gates.
  Tensor routed_rows;
  std::span<const Segment> routed_segments;
};

// All that one call of a block is handed.
struct Operands : Activations {
  const Call& call;
  const Weights& weights;
  const Context& context;
};

// A stage that yields hidden vectors.
class Block : public Stage {
 public:
  // One call, or one for each tile.
  std::vector<Call> calls(const Split& split) const override;
  // Whether it treats each row alone and ignores the context, so that it may be given any rows.
  virtual bool is_row_wise() const { return false; }
  // The matrices that suffer most from few bits. Early layers and the last one write the few huge
  // activations on which all others rely. Quantised folders depend on the answer.
  virtual std::vector<ParameterId> delicate(bool /*is_early_or_last*/) const { return {}; }
  // What inference keeps of each token for it, if anything.
  virtual std::optional<CacheShape> cache_shape() const { return std::nullopt; }
  // How many of the last tokens it attends to, or 0 for all.
  virtual int64_t window() const { return 0; }
  // Whether its keys and values are those of the block that writes its bypass.
  virtual bool borrows_cache() const { return false; }
  // What inference keeps of each of an encoder's rows for it, if it has cross-attention.
  virtual std::optional<CacheShape> encoder_cache_shape() const { return std::nullopt; }
  // Those keys and values, side by side.
  virtual Tensor encoder_keys(const Weights& /*weights*/, const Tensor& /*features*/) const {
    return {};
  }
  // The shape of its recurrent state, if it has one.
  virtual std::optional<RecurrentShape> state_shape() const { return std::nullopt; }

  // An upper bound on the temporaries of any one call on `tokens` rows.
  virtual int64_t workspace_bytes(int64_t tokens, const Method& method) const = 0;
  // The same for the forward pass alone, apart from what its context does.
  virtual int64_t forward_workspace_bytes(int64_t tokens, const Method& method) const {
    return workspace_bytes(tokens, method);
  }
  // What more it takes for so many of an encoder's rows.
  virtual int64_t encoder_workspace_bytes(int64_t /*rows*/, const Method& /*method*/) const {
    return 0;
  }
  virtual BlockWork work(const Rows& rows) const = 0;
  virtual BlockWork work_of(const Call& /*call*/, const Rows& rows) const { return work(rows); }

  // Fills its edges and `output`. Without an output, a whole call stops once the edges are
  // full, which is all that recomputation needs.
  virtual void forward(const Operands& in, const Tensor& output) const = 0;

  // Turns `d_hidden` from the gradient of the output into that of the input, and adds to the sinks
  // of the weights.
  virtual void backward(const Operands& in, const Tensor& d_hidden) const = 0;

 protected:
  using Stage::Stage;
};

}  // namespace headrace
