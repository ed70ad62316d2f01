#include <cmath>

#include "models/encoders/encoders.h"
#include "models/loading/multimodal.h"

namespace headrace {
namespace {

constexpr int64_t kMaxQwenPatches = 65536;
constexpr int64_t kLeastQwenPatches = 1024;
constexpr float kQwenEpsilon = 1e-6F;

// The two places along one side of the learned square that a patch lies between.
struct Between {
  std::array<int64_t, 2> places{};
  std::array<float, 2> weights{};

  Between(int64_t index, int64_t count, int64_t side) {
    const float place = static_cast<float>(index * (side - 1)) /
                        static_cast<float>(std::max<int64_t>(count - 1, 1));
    const float low = std::floor(place);
    places = {static_cast<int64_t>(low), std::min(static_cast<int64_t>(low) + 1, side - 1)};
    weights = {1 - (place - low), place - low};
  }
};

// Adds the learned positions, interpolated bilinearly.
Tensor with_positions(const Tensor& x, const Weight& table, int64_t side, const Medium& medium) {
  Tensor sum = x.to(at::kFloat);
  for (const size_t corner : {0, 1, 2, 3}) {
    std::vector<int64_t> rows;
    std::vector<float> weights;
    for (int64_t patch = 0; patch < medium.rows; ++patch) {
      const Between down(patch / medium.grid_width, medium.grid_height, side);
      const Between across(patch % medium.grid_width, medium.grid_width, side);
      rows.push_back(down.places[corner / 2] * side + across.places[corner % 2]);
      weights.push_back(down.weights[corner / 2] * across.weights[corner % 2]);
    }
    const Tensor factors =
        view_bytes(std::as_writable_bytes(std::span(weights)), {-1, 1}, DType::kF32);
    sum =
        sum.addcmul(tape::look_up(table, rows, x), factors.to(x.device(), at::kFloat, false, true));
  }
  return sum.to(x.scalar_type());
}

}  // namespace

void add_merger(EncoderBuilder& builder, int64_t inner, int64_t hidden) {
  const int64_t width = builder.width();
  const int64_t merge = builder.encoder().geometry.merge;
  const int64_t joined = width * merge * merge;
  const AffineIds norm = builder.layer_norm("norm", width);
  const AffineIds first = builder.linear("linear_fc1", inner, joined);
  const AffineIds second = builder.linear("linear_fc2", hidden, inner);
  builder.add_stage(
      {"mlp",
       {norm, first, second},
       {4 * width + (2 * inner + hidden) / merge, inner * (joined + hidden) / merge / merge,
        std::max({joined, inner, hidden})},
       [=](const EncoderBuilder::Input& in) {
         Tensor x =
             join_squares(tape::norm(in.x, in.weights[norm], {kQwenEpsilon}), in.medium, merge);
         x = tape::apply_curve(Curve::kExactGelu, tape::linear(x, in.weights[first], inner));
         return tape::linear(x, in.weights[second], hidden);
       }},
      hidden);
}

void add_qwen3_5_tower(const Config& config, Model& model) {
  const std::string prefix = "model.visual.";
  model.respellings.emplace_back(
      [prefix](StoredTensors& tensors) { respell_start(tensors, {"visual."}, prefix); });
  const Config tower = config.object("vision_config");
  const int64_t width = tower.count("hidden_size", 1152, kMaxWidth);
  const int64_t heads = read_heads(tower, "num_heads", 16, width);
  const int64_t patch = tower.count("patch_size", 16, kMaxLayers);
  const int64_t frames = tower.count("temporal_patch_size", 2, kMaxLayers);
  const int64_t merge = tower.count("spatial_merge_size", 2, kMaxLayers);
  const int64_t places = tower.count("num_position_embeddings", 2304);
  const auto side = static_cast<int64_t>(std::sqrt(places));
  tower.integer("in_channels", 3, 3, 3);
  tower.integer("out_hidden_size", model.hidden, model.hidden, model.hidden);

  Rope rope = axial_rope(tower, 1e4, width / heads / 2, 0);
  const std::vector<float> half = rope.frequencies;
  rope.frequencies.insert(rope.frequencies.end(), half.begin(), half.end());
  rope.axes.resize(2 * half.size(), 1);
  const Geometry geometry{.patch = patch,
                          .multiple = patch * merge,
                          .max_rows = kMaxQwenPatches,
                          .least_rows = kLeastQwenPatches};
  EncoderBuilder builder(
      {.family = "qwen3_5", .geometry = geometry, .ropes = {rope}, .has_grid_positions = true},
      prefix, model);

  builder.add_input();
  const int64_t depth = frames * builder.width();
  const AffineIds patches =
      builder.convolution("patch_embed.proj", {width, 3, frames, patch, patch});
  const ParameterId positions = builder.table("pos_embed.weight", {places, width});
  builder.add_stage({"embedding",
                     {patches, {positions}},
                     {depth + 16 * width, depth * width, std::max(depth, width)},
                     [=](const EncoderBuilder::Input& in) {
                       // An image is a video that stands still.
                       const Tensor video =
                           in.x.unflatten(1, {3, 1, -1}).expand({-1, -1, frames, -1});
                       const Tensor x = tape::linear(video.flatten(1), in.weights[patches], width);
                       return with_positions(x, in.weights[positions], side, in.medium);
                     }},
                    width);
  builder.add_layers({.prefix = "blocks.",
                      .count = tower.count("depth", 27, kMaxLayers),
                      .heads = heads,
                      .inner = tower.count("intermediate_size", 4304, kMaxWidth),
                      .activation = read_gelu(tower, "hidden_act", "gelu_pytorch_tanh"),
                      .epsilon = kQwenEpsilon,
                      .attention_norm = "norm1",
                      .qkv = {"attn.qkv"},
                      .attention_out = "attn.proj",
                      .mlp_norm = "norm2",
                      .mlp_in = "mlp.linear_fc1",
                      .mlp_out = "mlp.linear_fc2"});
  builder.begin_projector(prefix + "merger.", merge);
  add_merger(builder, width * merge * merge, model.hidden);
  builder.finish();

  // The language model's frequencies take time, height and width in turn, while each has some left.
  std::vector<int64_t> sections =
      config.object("text_config").object("rope_parameters").integers("mrope_section");
  if (sections.size() != 3) sections = {11, 11, 10};
  Rope& text = model.ropes.at(0);
  for (int64_t pair = 0; pair < std::ssize(text.frequencies); ++pair) {
    text.axes.push_back(pair / 3 < sections[pair % 3] ? pair % 3 : 0);
  }
}

}  // namespace headrace
