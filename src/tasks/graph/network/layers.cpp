#include "tasks/graph/network/layers.h"

#include <cmath>

#include "base/error.h"

namespace headrace::graph {
namespace {

constexpr Value kX = Program::kInput;
constexpr float kUsualSlope = 0.2F;

// A program that also declares its parameters. Their names and shapes are PyG's where they can be.
struct Writer : Program {
  explicit Writer(const LayerShape& shape)
      : Program(shape.in),
        in(shape.in),
        out(shape.out),
        heads(shape.heads),
        relations(shape.relations) {}

  int64_t head_width() const { return out / heads; }

  Value declare(LayerParameter declared, const StackShape& stack) {
    parameters.push_back(std::move(declared));
    return parameter(static_cast<int32_t>(parameters.size()) - 1, stack);
  }
  // As Glorot and Bengio start them, and smaller if the products of several are `summed`.
  Value matrices(const char* name, Shape shape, const StackShape& stack, int64_t summed = 1) {
    const double spread = std::sqrt(6.0 / static_cast<double>(summed * (stack.in + stack.out)));
    return declare({name, std::move(shape), spread}, stack);
  }
  // As torch.nn.Linear keeps it.
  Value linear(const char* name, int64_t from) {
    return transposed(matrices(name, {out, from}, {1, 1, out, from}));
  }
  Value by_relation(const char* name, int64_t summed = 1) {
    return matrices(name, {relations, in, out}, {relations, 1, in, out}, summed);
  }
  Value by_relation_and_head(const char* name) {
    const StackShape stack{relations, heads, head_width(), head_width()};
    return matrices(name, {relations, heads, stack.in, stack.out}, stack);
  }
  Value with_bias(Value rows, const char* name) {
    return biased(rows, declare({name, {out}}, {1, 1, 1, out}));
  }
  Value affine(Value rows, const std::string& prefix) {
    const Value weights = linear((prefix + "weight").c_str(), nodes[rows].width);
    return with_bias(product(rows, weights), (prefix + "bias").c_str());
  }

  int64_t in;
  int64_t out;
  int64_t heads;
  int64_t relations;
  std::vector<LayerParameter> parameters;
};

void write_linear(Writer& w) { w.affine(kX, ""); }

// Hamilton et al., 2017
void write_sage(Writer& w) {
  const Value neighbours = w.mean(w.on_edges(kX, w.linear("lin_l.weight", w.in)));
  const Value own = w.targets(kX);
  w.with_bias(w.add(neighbours, w.product(own, w.linear("lin_r.weight", w.in))), "lin_l.bias");
}

// Schlichtkrull et al., 2018
void write_rgcn(Writer& w) {
  const Value neighbours =
      w.mean(w.on_edges(kX, w.by_relation("weight", w.relations)), Weighting::kRelationMean);
  const Value root = w.matrices("root", {w.in, w.out}, {1, 1, w.in, w.out});
  w.with_bias(w.add(neighbours, w.product(w.targets(kX), root)), "bias");
}

// Each end of an edge gives a term of its score.
void attend_to_messages(Writer& w, Value weights, Value of_source, Value of_target) {
  const Value messages = w.on_edges(kX, weights);
  const std::array terms{w.product(messages, of_source),
                         w.product(w.on_edges(w.targets(kX), weights), of_target)};
  w.with_bias(w.attend({.heads = w.heads, .terms = terms, .slope = kUsualSlope}, messages), "bias");
}

// Veličković et al., 2018
void write_gat(Writer& w) {
  const StackShape by_head{1, w.heads, w.head_width(), 1};
  const Value weights = w.linear("lin.weight", w.in);
  const Value of_source = w.matrices("att_src", {1, w.heads, by_head.in}, by_head);
  attend_to_messages(w, weights, of_source,
                     w.matrices("att_dst", {1, w.heads, by_head.in}, by_head));
}

// Busbridge et al., 2019: additive attention, across relations
void write_rgat(Writer& w) {
  const StackShape to_heads{1, 1, w.out, w.heads};
  const Value weights = w.by_relation("weight");
  const Value of_source = w.matrices("k", {w.out, w.heads}, to_heads);
  attend_to_messages(w, weights, of_source, w.matrices("q", {w.out, w.heads}, to_heads));
}

// Hu et al., 2020, for nodes of one type
void write_hgt(Writer& w) {
  const Value own = w.targets(kX);
  const Value priors = w.declare({"p_rel", {w.relations, w.heads}, 0, 1}, {w.relations, w.heads});
  const Value to_keys = w.scaled(w.by_relation_and_head("k_rel"), priors,
                                 1 / std::sqrt(static_cast<float>(w.head_width())));
  const Value to_values = w.by_relation_and_head("v_rel");
  const Attention attention{.heads = w.heads,
                            .keys = w.on_edges(w.affine(kX, "k_lin."), to_keys),
                            .queries = w.affine(own, "q_lin.")};
  const Value sum = w.attend(attention, w.on_edges(w.affine(kX, "v_lin."), to_values));
  const Value fresh = w.affine(w.gelu(sum), "out_lin.");
  if (w.in == w.out) w.blend(fresh, own, w.declare({"skip", {1}, 0, 1}, {}));
}

struct Kind {
  std::string_view name;
  void (*write)(Writer&);
  bool has_heads = false;
  bool uses_relations = false;
  bool adds_self_loops = false;
};

constexpr Kind kKinds[] = {
    {"linear", write_linear},
    {"sage", write_sage},
    {.name = "gat", .write = write_gat, .has_heads = true, .adds_self_loops = true},
    {.name = "rgcn", .write = write_rgcn, .uses_relations = true},
    {.name = "rgat", .write = write_rgat, .has_heads = true, .uses_relations = true},
    {.name = "hgt", .write = write_hgt, .has_heads = true, .uses_relations = true},
};

const Kind& kind_named(const std::string& name) {
  const auto* kind = std::ranges::find(kKinds, name, &Kind::name);
  if (kind == std::end(kKinds)) {
    refuse("unknown layer \"{}\"\n  Known layers: sage, gat, rgcn, rgat, hgt.", name);
  }
  return *kind;
}

}  // namespace

void check_layer(const LayerShape& shape) {
  const Kind& kind = kind_named(shape.kind);
  if (std::min(shape.in, shape.out) < 1 || std::max(shape.in, shape.out) > kMostWidth) {
    refuse("a layer's widths go from 1 to {}, got {} and {}", kMostWidth, shape.in, shape.out);
  }
  if (shape.relations < 1 || shape.relations > kMostRelations) {
    refuse("a layer takes from 1 to {} relations, got {}", kMostRelations, shape.relations);
  }
  if (shape.relations > 1 && !kind.uses_relations) {
    refuse("{} does not tell relations apart\n  rgcn, rgat and hgt do.", shape.kind);
  }
  if (shape.heads != 1 && !kind.has_heads) {
    refuse("{} has no heads\n  gat, rgat and hgt have.", shape.kind);
  }
  if (shape.heads < 1 || shape.out % shape.heads != 0) {
    refuse("a width of {} cannot be shared among {} heads", shape.out, shape.heads);
  }
}

bool uses_relations(const std::string& kind) { return kind_named(kind).uses_relations; }

Layer::Layer(LayerShape shape, const Passes& passes) : shape_(std::move(shape)) {
  const Kind& kind = kind_named(shape_.kind);
  check_layer(shape_);
  Writer writer(shape_);
  kind.write(writer);
  adds_self_loops_ = kind.adds_self_loops;
  programs_ = alternatives(writer, passes);
  parameters_ = std::move(writer.parameters);
}

const Program& Layer::program_for(const HopSize& size) const {
  return *std::ranges::min_element(
      programs_, {}, [&](const Program& program) { return estimate_cost(program, size); });
}

std::shared_ptr<Hop> Layer::make_hop(EdgeList edges, c10::Device device) const {
  return std::make_shared<Hop>(adds_self_loops_ ? with_self_loops(edges) : std::move(edges),
                               device);
}

}  // namespace headrace::graph
