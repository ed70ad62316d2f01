#include "models/core/rope_config.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>

namespace headrace {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Every scaling divides some frequencies by its factor and leaves others. This gives the share of
// the divided one in the blend, from a frequency's index and value.
using Blend = std::function<double(int64_t index, double frequency)>;

Blend llama3_blend(const Config& scaling, double trained_positions) {
  const double low = scaling.number("low_freq_factor");
  const double high = scaling.number("high_freq_factor");
  if (high <= low) scaling.reject("high_freq_factor", "Expected more than low_freq_factor.");
  return [=](int64_t, double frequency) {
    const double turns = trained_positions * frequency / kTurn;
    return std::clamp((high - turns) / (high - low), 0.0, 1.0);
  };
}

Blend yarn_blend(const Config& scaling, double trained_positions, double theta, double head_dim) {
  const auto index_making = [&](double turns) {
    return head_dim * std::log(trained_positions / (turns * kTurn)) / (2 * std::log(theta));
  };
  double low = index_making(scaling.number("beta_fast", 32));
  double high = index_making(scaling.number("beta_slow", 1));
  if (scaling.flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, head_dim - 1);
  if (low == high) high += 0.001;
  return [=](int64_t index, double) {
    return std::clamp((static_cast<double>(index) - low) / (high - low), 0.0, 1.0);
  };
}

double yarn_factor(const Config& scaling, double stretch) {
  const auto magnitude = [&](double weight) {
    return stretch <= 1 ? 1 : 1 + 0.1 * weight * std::log(stretch);
  };
  const double own = scaling.number("mscale", 0);
  const double all = scaling.number("mscale_all_dim", 0);
  return scaling.number("attention_factor",
                        own > 0 && all > 0 ? magnitude(own) / magnitude(all) : magnitude(1));
}

}  // namespace

Rope read_rope(const Config& config, int64_t head_dim, int64_t max_positions,
               const RopeDefaults& defaults) {
  const bool old_form = !config.object("rope_scaling").keys().empty();
  const Config scaling = old_form || config.has("rope_parameters")
                             ? config.object(old_form ? "rope_scaling" : "rope_parameters")
                             : Config::parse(defaults.scaling, "the default rope");
  for (const char* key : {"full_attention", "sliding_attention"}) {
    if (scaling.has(key)) scaling.reject(key, "Rope settings per layer type are not supported.");
  }
  RopeDefaults own = defaults;
  own.theta = config.number("rope_theta", defaults.theta);
  return make_rope(config, scaling, head_dim, max_positions, own);
}

Config rope_of_layer_type(const Config& config, bool full) {
  const Config all = config.object("rope_parameters");
  for (const char* key : {"rope_type", "rope_theta"}) {
    if (all.has(key)) all.reject(key, "Expected it under full_attention or sliding_attention.");
  }
  return all.object(full ? "full_attention" : "sliding_attention");
}

Rope make_rope(const Config& config, const Config& scaling, int64_t head_dim, int64_t max_positions,
               const RopeDefaults& defaults) {
  config.require("rope_interleaved", false);
  const double theta = scaling.number("rope_theta", defaults.theta);
  const std::string type = scaling.choice(scaling.has("rope_type") ? "rope_type" : "type",
                                          {"default", "linear", "llama3", "yarn", "proportional"});
  const std::string share_key = "partial_rotary_factor";
  const Config& holder = scaling.has(share_key) ? scaling : config;
  const double share = holder.number(share_key, defaults.share.value_or(1));
  const auto turning = static_cast<int64_t>(std::min(share, 2.0) * static_cast<double>(head_dim));
  // A proportional rope pairs the halves of the whole head, and leaves the last pairs as they are.
  if (type != "proportional") {
    if (share != 1 && !defaults.share) holder.reject(share_key, "Only 1 is supported.");
    if (turning == 0 || turning % 2 != 0) {
      holder.reject(share_key, "Expected a share of a head that is an even number of values.");
    }
    head_dim = turning;
  }
  if (share > 1) holder.reject(share_key, "Expected at most 1.");
  const std::string trained_key = "original_max_position_embeddings";
  const auto trained =
      static_cast<double>(config.count(trained_key, scaling.count(trained_key, max_positions)));

  Rope rope{.max_positions = max_positions};
  double stretch = 1;
  Blend blend = [](int64_t, double) { return 1.0; };
  if (type == "yarn") {
    stretch = scaling.number("factor", static_cast<double>(max_positions) / trained);
    blend = yarn_blend(scaling, trained, theta, static_cast<double>(head_dim));
    rope.factor = static_cast<float>(yarn_factor(scaling, stretch));
    // Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings as it was.
    const double stretched = std::min(trained * stretch, static_cast<double>(Config::kMaxCount));
    rope.max_positions = std::max(max_positions, static_cast<int64_t>(stretched));
  } else if (type != "default") {
    stretch = type == "proportional" ? scaling.number("factor", 1) : scaling.number("factor");
    if (type == "llama3") blend = llama3_blend(scaling, trained);
  }
  rope.settings = {{"type", type}, {"theta", theta}, {"factor", stretch}, {"trained", trained}};
  for (int64_t i = 0; i < head_dim / 2; ++i) {
    // In fp32, as Transformers has it: a position multiplies any difference.
    const double frequency = 1 / std::pow(static_cast<float>(theta),
                                          static_cast<float>(2 * i) / static_cast<float>(head_dim));
    rope.frequencies.push_back(
        static_cast<float>(std::lerp(frequency, frequency / stretch, blend(i, frequency))));
  }
  std::fill(rope.frequencies.begin() + turning / 2, rope.frequencies.end(), 0);
  return rope;
}

}  // namespace headrace
