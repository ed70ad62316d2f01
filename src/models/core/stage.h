#pragma once

#include <map>
#include <string>
#include <vector>

#include "models/core/context.h"
#include "models/core/work.h"
#include "ops/attention/paged_attention.h"
#include "ops/linear/weight.h"

namespace headrace {

// An index into Model::parameters.
using ParameterId = int32_t;
inline constexpr ParameterId kNoParameter = -1;

struct AffineIds {
  ParameterId weight = kNoParameter;
  ParameterId bias = kNoParameter;
  ParameterId scales = kNoParameter;  // Of a weight in MXFP4.
};

// A table of the vocabulary's size is several parameters, each of about the size of a layer's
// largest matrix, so that it need never be in memory whole.
struct Tile {
  ParameterId id = kNoParameter;
  int64_t first_id = 0;  // The token of its first row.
  int64_t rows = 0;
};

using Tiles = std::vector<Tile>;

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

// A step of a model. It holds no tensors and no state: it names its parameters, and is handed them
// for each call. It knows nothing of where they live.
//
// A stage with a table may be called once for each tile, with only that tile beside its other
// parameters.
class Stage {
 public:
  virtual ~Stage() = default;

  const std::string& name() const { return name_; }
  // Those that are not tiles.
  const std::vector<ParameterId>& parameters() const { return parameters_; }
  const Tiles& table() const { return table_; }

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

 private:
  std::string name_;
  std::vector<ParameterId> parameters_;
  Tiles table_;
};

// An inner activation that a block's backward pass needs, as [tokens, width].
struct SavedTensor {
  std::string name;
  int64_t width = 0;
  bool always_fp32 = false;

  DType dtype(DType precision) const { return always_fp32 ? DType::kF32 : precision; }
};

// An index into Model::bypass_widths. A bypass is an activation that one block hands to some later
// ones, past those between.
using BypassId = int32_t;

struct BypassUse {
  BypassId id = 0;
  bool writes = false;
};

// What a block works on. The caller owns all of it, and so decides what is kept and where.
struct Activations {
  Tensor input;               // [tokens, hidden]. Absent for the first block.
  std::vector<Tensor> saved;  // As Block::saved() lists them.
  // As Block::bypasses() lists them. What it writes is there only in the pass that first does so.
  std::vector<Tensor> bypassed;
  // Their gradients. A block that reads one adds to its gradient, if that is wanted.
  std::vector<Tensor> d_bypassed;
};

// A stage that yields hidden vectors.
class Block : public Stage {
 public:
  virtual std::vector<SavedTensor> saved() const { return {}; }
  virtual std::vector<BypassUse> bypasses() const { return {}; }
  // Whether it treats each row alone and ignores the context, so that it may be given any rows.
  virtual bool is_row_wise() const { return false; }
  // What inference keeps of each token for it, if anything.
  virtual std::optional<CacheShape> cache_shape() const { return std::nullopt; }
  // Whether those are the keys and values of the block that writes its bypass.
  virtual bool borrows_cache() const { return false; }
  // Or what it keeps of a whole sequence.
  virtual std::optional<RecurrentShape> state_shape() const { return std::nullopt; }

  // An upper bound on the temporaries of any one call on `tokens` rows.
  virtual int64_t workspace_bytes(int64_t tokens, const Method& method) const = 0;
  // The same for the forward pass alone, apart from what its context does.
  virtual int64_t forward_workspace_bytes(int64_t tokens, const Method& method) const {
    return workspace_bytes(tokens, method);
  }
  virtual BlockWork work(const Rows& rows) const = 0;

  // Fills the saved tensors and `output`. Without an output it stops once the saved tensors are
  // full, which is all that recomputation needs.
  virtual void forward(const Weights& weights, const Context& context,
                       const Activations& activations, const Tensor& output) const = 0;

  // Turns `d_hidden` from the gradient of the output into that of the input, and adds to the sinks
  // of the weights.
  virtual void backward(const Weights& weights, const Context& context,
                        const Activations& activations, const Tensor& d_hidden) const = 0;

 protected:
  using Stage::Stage;
};

}  // namespace headrace
