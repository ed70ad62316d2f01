#include "gpu/on_card.h"
#include "support/serving.h"

namespace headrace {
namespace {

using CudaExperts = OnCard;

// Every token goes to every expert, so that rounding cannot change a route.
constexpr const char* kAllRoutedConfig =
    R"({"model_type": "gpt_oss", "vocab_size": 304, "hidden_size": 32, "intermediate_size": 64,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
        "num_local_experts": 3, "num_experts_per_tok": 3, "swiglu_limit": 0.4})";
constexpr const char* kRoutedConfig =
    R"({"model_type": "qwen3_moe", "vocab_size": 304, "hidden_size": 30, "intermediate_size": 304,
        "num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1,
        "moe_intermediate_size": 45, "num_experts": 5, "num_experts_per_tok": 2,
        "mlp_only_layers": [0]})";

TEST_F(CudaExperts, TrainAndAnswerAsOnTheCpu) {
  Dice dice(0);
  for (const auto& [config, precision, allowed] :
       {std::tuple{kAllRoutedConfig, DType::kBF16, 2e-2}, {kRoutedConfig, DType::kF32, 1e-4}}) {
    const TempFolder folder;
    const Model model = make_tiny_model(config, folder);
    {
      Session actual = scattered(model, {precision}, dice);
      Session expected(model,
                       resident_plan(model, {{precision}, kExamples * kLongest, kLongest, 150}));
      for (uint64_t seed = 0; seed < 2; ++seed) {
        Batch batch = random_batch(seed, 9);
        batch.resize(2);
        EXPECT_THAT(actual.step(batch),
                    testing::Pointwise(testing::DoubleNear(allowed * 20), expected.step(batch)));
      }
    }
    Request request = random_request(0, 12, 3);
    request.sampling.logit_bias = {{7, 100}};
    const Answer expected = Server(model, {{precision}}).answer(request);
    Server server(model, {.job = {.precision = precision, .host_rows = 1}, .streams = true},
                  open_device("cuda"));
    EXPECT_THAT(server.answer(request).logprobs,
                testing::Pointwise(testing::FloatNear(allowed * 8), expected.logprobs));
  }
}

}  // namespace
}  // namespace headrace
