#include "gpu/on_card.h"
#include "support/tiny_media.h"

namespace headrace {
namespace {

using CudaMedia = OnCard;

// Gemma 3's and Whisper's heads take flash attention in bf16.
DType precision_for(const char* config) {
  return config == kMediaConfigs[0] || config == kMediaConfigs[4] ? DType::kBF16 : DType::kF32;
}

TEST_F(CudaMedia, TrainingGivesTheLossesAndNormsOfTheCpu) {
  Dice dice(0);
  for (const char* config : kMediaConfigs) {
    SCOPED_TRACE(config);
    const TempFolder folder;
    make_tiny_model(config, folder);
    const Model model = tuned(folder, config == kMediaConfigs[2] ? kProjectorAlone : kAllTrained);
    Batch batch = random_media_batch(model, 0, 50);
    batch.resize(2);
    const StepShape shape = shape_for(model, batch, precision_for(config), 200);
    const std::vector<double> actual =
        Session(model, scatter(model, shape, true, dice), open_device("cuda")).step(batch);
    const std::vector<double> expected = Session(model, resident_plan(model, shape)).step(batch);
    for (const size_t i : {0, 1}) {
      EXPECT_NEAR(actual[i] / expected[i], 1, precision_for(config) == DType::kF32 ? 1e-4 : 2e-2);
    }
  }
}

TEST_F(CudaMedia, ServingGivesTheScoresOfTheCpu) {
  for (const char* config : {kMediaConfigs[0], kMediaConfigs[3], kMediaConfigs[4]}) {
    SCOPED_TRACE(config);
    const TempFolder folder;
    const Model model = make_tiny_model(config, folder);
    Request request = random_media_request(model, 0, 70);
    request.max_tokens = 2;
    request.sampling.logit_bias = {{7, 100}};
    const ServerOptions options{{precision_for(config)}};
    EXPECT_THAT(
        Server(model, options, open_device("cuda")).answer(request).logprobs,
        testing::Pointwise(testing::FloatNear(precision_for(config) == DType::kF32 ? 1e-3 : 0.15),
                           Server(model, options).answer(request).logprobs));
  }
}

}  // namespace
}  // namespace headrace
