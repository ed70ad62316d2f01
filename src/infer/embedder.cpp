#include "infer/embedder.h"

#include "base/system.h"
#include "ops/open_device.h"

namespace headrace {
namespace {

ServingSetup set_up_embedding(const ServingOptions& options, const Model& model,
                              const Device& device) {
  if (model.head) refuse("this model generates text, and embeds none");
  const ComputeScope compute(options.threads);
  return set_up_serving(options, model, device);
}

}  // namespace

Embedder::Embedder(const ServingOptions& options, Pooling pooling, bool normalises)
    : pooling_(pooling),
      normalises_(normalises),
      threads_(options.threads),
      device_(open_device(options.device)),
      model_(open_served_model(options).model),
      setup_(set_up_embedding(options, model_, *device_)),
      ram_("RAM", setup_.budgets.ram_bytes, setup_.budgets.baseline_bytes),
      vram_("VRAM", setup_.budgets.vram_bytes, device_->reserved_bytes()) {
  const ComputeScope compute(threads_);
  const ServingPlan& plan = setup_.plan;
  if (plan.disk_bytes > 0) create_directories(setup_.scratch_folder);
  runtime_
      .emplace(model_, plan, plan.slots, plan.workspace_bytes,
               Resources{*device_, ram_, vram_, setup_.scratch_folder, nullptr, options.make_disk})
      .load([](ParameterId) { return true; }, false);
  setup_.json["width"] = model_.hidden;
  plan_json_ = to_text(setup_.json);
}

std::string Embedder::statistics() const {
  return to_text({{"prompt_tokens", tokens_.load()}, {"peak_ram_bytes", peak_resident_bytes()}});
}

Medium Embedder::medium_of(const std::vector<TokenId>& text) const {
  if (text.empty()) refuse("a text has no tokens");
  if (std::ssize(text) > setup_.plan.context_tokens) {
    refuse("a text has {} tokens, but the model takes {}", text.size(), setup_.plan.context_tokens);
  }
  for (const TokenId id : text) {
    if (id < 0 || id >= model_.vocabulary) {
      refuse("token {} is outside the model's vocabulary of {}", id, model_.vocabulary);
    }
  }
  Medium medium{{Modality::kText, 1, std::ssize(text)},
                std::make_shared<std::string>(reinterpret_cast<const char*>(text.data()),
                                              std::span(text).size_bytes())};
  model_.encoders[0].measure(medium);
  return medium;
}

Tensor Embedder::pooled(const Tensor& rows) const {
  if (pooling_ == Pooling::kMean) return rows.sum(0, false, at::kFloat).div_(rows.size(0));
  return (pooling_ == Pooling::kMax ? rows.amax(0) : rows[pooling_ == Pooling::kFirst ? 0 : -1])
      .to(at::kFloat);
}

std::vector<float> Embedder::embed(const std::vector<std::vector<TokenId>>& texts) {
  constexpr double kLeastNorm = 1e-12;
  std::vector<Medium> media;
  media.reserve(texts.size());
  for (const std::vector<TokenId>& text : texts) media.push_back(medium_of(text));
  std::vector<float> vectors(texts.size() * model_.hidden);
  const Tensor all = view_bytes(std::as_writable_bytes(std::span(vectors)),
                                {std::ssize(texts), model_.hidden}, DType::kF32);

  const ComputeScope compute(threads_);
  const Encoder& encoder = model_.encoders[0];
  for (const std::span<const Medium> group : group_media(encoder, media, setup_.plan.media_rows)) {
    const auto pool = [&](const Tensor& output) {
      for (int64_t first = 0; const Medium& text : group) {
        const Tensor own =
            pooled(output.narrow(0, std::exchange(first, first + text.rows), text.rows));
        all[&text - media.data()].copy_(normalises_ ? own.div(own.norm().clamp_min_(kLeastNorm))
                                                    : own);
      }
    };
    EncoderPass{.encoder = encoder,
                .calls = calls_of(encoder, setup_.plan.calls),
                .media = group,
                .take_output = pool}
        .run(runtime_.value());
    tokens_ += rows_in(group, RowKind::kTokens);
  }
  return vectors;
}

}  // namespace headrace
