#include <cmath>

#include "models/encoders/encoders.h"

namespace headrace {
namespace {

// Its processor makes up to so many tokens of an image, and usually the second.
constexpr int64_t kMaxGemmaTokens = 1120;
constexpr int64_t kUsualGemmaTokens = 280;

// A projection whose input and output may be held within stored bounds.
struct Clipped {
  AffineIds matrix;
  int64_t width = 0;
  std::vector<ParameterId> bounds;

  Tensor operator()(const Tensor& x, const Weights& weights) const {
    const auto clip = [&](const Tensor& own, size_t first) {
      return bounds.empty()
                 ? own
                 : own.clamp(weights[bounds[first]].value, weights[bounds[first + 1]].value);
    };
    return clip(tape::linear(clip(x, 0), weights[matrix], width), 2);
  }
};

// The parts of one half of a layer.
class GemmaBranch {
 public:
  GemmaBranch(const Config& config, int64_t layer, EncoderBuilder& builder)
      : builder_(builder),
        prefix_(fmt::format("encoder.layers.{}.", layer)),
        clips_(config.flag("use_clipped_linears", false)) {}

  AffineIds norm(const char* name, int64_t width) {
    return parameters.emplace_back(builder_.rms_norm(prefix_ + name, width));
  }

  Clipped project(const std::string& name, int64_t out, int64_t in) {
    Clipped own{
        parameters.emplace_back(builder_.linear(prefix_ + name + ".linear", out, in, false)), out};
    for (const char* bound : {".input_min", ".input_max", ".output_min", ".output_max"}) {
      if (!clips_) continue;
      own.bounds.push_back(builder_.constant(prefix_ + name + bound, {}));
      parameters.push_back({own.bounds.back()});
    }
    return own;
  }

  std::vector<AffineIds> parameters;

 private:
  EncoderBuilder& builder_;
  std::string prefix_;
  bool clips_;
};

Tensor plain_norm(const Tensor& x, int64_t width, NormForm form) {
  return tape::norm(x, no_scale(x.detach(), width), {form.epsilon, 1});
}

void add_gemma_attention(const Config& config, int64_t layer, NormForm form,
                         EncoderBuilder& builder) {
  const int64_t width = builder.width();
  const int64_t dim = config.count("head_dim", 64, kMaxHeadDim);
  const int64_t heads = config.count("num_attention_heads", 12, kMaxLayers);
  const int64_t kv_heads = config.count("num_key_value_heads", 12, heads);
  if (heads % kv_heads != 0) {
    config.reject("num_key_value_heads", "Expected a divisor of the heads.");
  }
  GemmaBranch own(config, layer, builder);
  const AffineIds before = own.norm("input_layernorm", width);
  const Clipped q = own.project("self_attn.q_proj", heads * dim, width);
  const Clipped k = own.project("self_attn.k_proj", kv_heads * dim, width);
  const Clipped v = own.project("self_attn.v_proj", kv_heads * dim, width);
  const Clipped out = own.project("self_attn.o_proj", width, heads * dim);
  const AffineIds q_norm = own.norm("self_attn.q_norm", dim);
  const AffineIds k_norm = own.norm("self_attn.k_norm", dim);
  const AffineIds after = own.norm("post_attention_layernorm", width);
  const int64_t widest = std::max(width, heads * dim);
  builder.add_stage(
      {fmt::format("layer {} attention", layer),
       own.parameters,
       {24 * widest, 4 * width * heads * dim, widest, CacheShape{heads, kv_heads, dim}},
       [=](const EncoderBuilder::Input& in) {
         const Weights& weights = in.weights;
         const Tensor x = tape::norm(in.x, weights[before], form);
         const auto turned = [&](const Clipped& project, AffineIds norm) {
           return tape::rope_by_halves(tape::norm(project(x, weights), weights[norm], form),
                                       std::span(in.rope_tables).first<2>(), dim);
         };
         const Tensor mixed = tape::attention(
             {dim, 0, 1, Mask::kNone},
             {turned(q, q_norm), turned(k, k_norm), plain_norm(v(x, weights), dim, form)});
         return in.x.add(tape::norm(out(mixed, weights), weights[after], form));
       }},
      width);
}

void add_gemma_mlp(const Config& config, int64_t layer, NormForm form, EncoderBuilder& builder) {
  const int64_t width = builder.width();
  const int64_t inner = config.count("intermediate_size", 3072, kMaxWidth);
  GemmaBranch own(config, layer, builder);
  const AffineIds before = own.norm("pre_feedforward_layernorm", width);
  const Clipped gate = own.project("mlp.gate_proj", inner, width);
  const Clipped up = own.project("mlp.up_proj", inner, width);
  const Clipped down = own.project("mlp.down_proj", width, inner);
  const AffineIds after = own.norm("post_feedforward_layernorm", width);
  builder.add_stage({fmt::format("layer {} mlp", layer),
                     own.parameters,
                     {7 * width + 6 * inner, 3 * width * inner, std::max(width, inner)},
                     [=](const EncoderBuilder::Input& in) {
                       const Weights& weights = in.weights;
                       const Tensor x = tape::norm(in.x, weights[before], form);
                       const Tensor gated =
                           tape::apply_curve(Curve::kGelu, gate(x, weights), up(x, weights));
                       return in.x.add(tape::norm(down(gated, weights), weights[after], form));
                     }},
                    width);
}

// Each patch gets a learned vector for its column, and one for its row.
void add_gemma_embedding(const Config& config, EncoderBuilder& builder, Model& model) {
  const int64_t width = config.count("hidden_size", 768, kMaxWidth);
  const int64_t places = config.count("position_embedding_size", 10240);
  const int64_t depth = builder.width();
  const AffineIds patches = builder.linear("patch_embedder.input_proj", width, depth, false);
  model.parameters[patches.weight].may_be_quantised = false;
  const ParameterId positions =
      builder.table("patch_embedder.position_embedding_table", {2, places, width});
  builder.add_stage(
      {"embedding",
       {patches, {positions}},
       {depth + 9 * width, depth * width, std::max(depth, width)},
       [=](const EncoderBuilder::Input& in) {
         const int64_t wide = in.medium.grid_width;
         std::vector<int64_t> columns = counted(in.medium.rows);
         std::vector<int64_t> rows = columns;
         for (int64_t& own : columns) own = std::min(own % wide, places - 1);
         for (int64_t& own : rows) own = places + std::min(own / wide, places - 1);
         const Tensor x =
             tape::linear(in.x.unflatten(1, {3, -1}).mT().flatten(1), in.weights[patches], width);
         const Weight table = in.weights[positions];
         return x.add(tape::look_up(table, columns, x).add(tape::look_up(table, rows, x)));
       }},
      width);
}

}  // namespace

void add_gemma4_tower(const Config& config, Model& model) {
  if (!config.has("vision_config")) return;
  const Config tower = config.object("vision_config");
  const Config text = config.object("text_config");
  const int64_t patch = tower.count("patch_size", 16, kMaxLayers);
  const int64_t merge = tower.count("pooling_kernel_size", 3, kMaxLayers);
  const int64_t half = tower.count("head_dim", 64, kMaxHeadDim) / 2;
  const NormForm form{static_cast<float>(tower.number("rms_norm_eps", 1e-6))};
  tower.choice("hidden_activation", {"gelu_pytorch_tanh", "gelu_new"});
  model.media_id = text.integer("pad_token_id", 0, 0, model.vocabulary - 1);

  const Geometry geometry{.patch = patch,
                          .multiple = patch * merge,
                          .max_rows = kMaxGemmaTokens * merge * merge,
                          .least_rows = kUsualGemmaTokens * merge * merge};
  EncoderBuilder builder(
      {.family = "gemma4",
       .geometry = geometry,
       .ropes = {axial_rope(tower, 100, half, 1), axial_rope(tower, 100, half, 0)},
       .is_bidirectional = text.has("use_bidirectional_attention")},
      "model.vision_tower.", model);
  builder.add_input(0, true);
  add_gemma_embedding(tower, builder, model);
  for (int64_t layer = 0; layer < tower.count("num_hidden_layers", 16, kMaxLayers); ++layer) {
    add_gemma_attention(tower, layer, form, builder);
    add_gemma_mlp(tower, layer, form, builder);
  }

  const int64_t width = builder.width();
  const int64_t hidden = model.hidden;
  AffineIds standard;
  if (tower.flag("standardize", false)) {
    standard = {builder.constant("std_scale", {width}), builder.constant("std_bias", {width})};
  }
  builder.begin_projector("model.embed_vision.", merge);
  const AffineIds out = builder.linear("embedding_projection", hidden, width, false);
  builder.add_stage(
      {"linear",
       {standard, out},
       {8 * width + hidden / merge / merge, width * hidden / merge / merge,
        std::max(width, hidden)},
       [=](const EncoderBuilder::Input& in) {
         Tensor x = join_squares(in.x, in.medium, merge)
                        .unflatten(1, {-1, width})
                        .mean(1)
                        .to(at::kFloat)
                        .mul(std::sqrt(width));
         if (standard.weight != kNoParameter) {
           x = x.sub(in.weights[standard.bias].value).mul(in.weights[standard.weight].value);
         }
         return tape::linear(plain_norm(x.to(in.x.scalar_type()), width, form), in.weights[out],
                             hidden);
       }},
      hidden);
  builder.finish();
}

}  // namespace headrace
