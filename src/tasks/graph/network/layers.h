#pragma once

#include "formats/safetensors.h"
#include "tasks/graph/network/passes.h"

namespace headrace::graph {

inline constexpr int64_t kMostWidth = 1 << 20;

struct LayerShape {
  std::string kind;  // "sage", "gat", "rgcn", "rgat" or "hgt"; or "linear", which reads no edges.
  int64_t in = 0;
  int64_t out = 0;  // Of all heads together.
  int64_t heads = 1;
  int64_t relations = 1;
};

struct LayerParameter {
  std::string name;
  Shape shape;
  // It starts uniform within `spread` of `centre`. Weight decay is for those with a spread.
  double spread = 0;
  double centre = 0;
};

// Throws InputError for an unknown kind or an impossible shape.
void check_layer(const LayerShape& shape);

// Whether layers of this kind tell relations apart.
bool uses_relations(const std::string& kind);

// What a layer computes, apart from the values of its parameters.
class Layer {
 public:
  // Throws as check_layer does.
  explicit Layer(LayerShape shape, const Passes& passes = {});

  const LayerShape& shape() const { return shape_; }
  const std::vector<LayerParameter>& parameters() const { return parameters_; }
  const std::vector<Program>& programs() const { return programs_; }
  // The one that is estimated to be fastest.
  const Program& program_for(const HopSize& size) const;

  // The edges as this layer takes them.
  std::shared_ptr<Hop> make_hop(EdgeList edges, c10::Device device) const;
  bool adds_self_loops() const { return adds_self_loops_; }

 private:
  LayerShape shape_;
  bool adds_self_loops_ = false;
  std::vector<LayerParameter> parameters_;
  std::vector<Program> programs_;
};

}  // namespace headrace::graph
