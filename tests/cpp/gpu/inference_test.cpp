#include "gpu/on_card.h"
#include "support/serving.h"
#include "support/tiny_prequantised.h"

namespace headrace {
namespace {

using CudaInference = OnCard;

// Prompts are scored, so that rounding cannot send the two sides down different paths.
void expect_scores_of_cpu(const Model& model, Server& server,
                          const std::vector<Request>& requests) {
  const DType precision = server.plan.precision;
  const ServingJob job{.precision = precision, .has_int8_cache = server.plan.cache.is_int8()};
  const std::vector<Answer> expected = Server(model, {job}).answer_all(requests);
  const std::vector<Answer> actual = server.answer_all(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    EXPECT_THAT(actual[i].logprobs,
                testing::Pointwise(testing::FloatNear(precision == DType::kF32 ? 1e-3 : 0.15),
                                   expected[i].logprobs));
  }
}

Request with_fixed_answer(Request request) {
  request.sampling.logit_bias = {{7, 100}};
  return request;
}

TEST_F(CudaInference, GivesTheScoresOfTheCpuResidentOrStreamed) {
  const std::vector<Request> requests = {with_fixed_answer(random_request(0, 3, 3)),
                                         with_fixed_answer(random_request(1, 280, 2))};
  for (const auto& [config, precision, streams] : {std::tuple{kAlignedConfig, DType::kBF16, false},
                                                   {kTinyConfigs[2], DType::kF32, true},
                                                   {kTinyConfigs[3], DType::kF32, false},
                                                   {kTinyConfigs[4], DType::kF32, false}}) {
    const TempFolder folder;
    const Model model = make_tiny_model(config, folder);
    Server server(model, {.job = {precision}, .streams = streams}, open_device("cuda"));
    expect_scores_of_cpu(model, server, requests);
  }
}

// The long prompt's weights are widened, and the other steps go to the tensor cores.
TEST_F(CudaInference, GivesTheScoresOfTheCpuWithQuantisedWeights) {
  make_tiny_model(kAlignedConfig, folder_);
  for (const WeightFormat format : {WeightFormat::kInt8, WeightFormat::kFp6, WeightFormat::kInt4}) {
    const Model model = open_model(folder_.path(), format);
    Server server(model, {.streams = format == WeightFormat::kFp6}, open_device("cuda"));
    expect_scores_of_cpu(model, server, {with_fixed_answer(random_request(1, 90, 2))});
  }
}

TEST_F(CudaInference, GivesTheScoresOfTheCpuWithAnInt8Cache) {
  const Model model = make_tiny_model(kAlignedConfig, folder_);
  Server server(model, {.job = {.has_int8_cache = true}}, open_device("cuda"));
  expect_scores_of_cpu(model, server, {with_fixed_answer(random_request(1, 70, 3))});
}

TEST_F(CudaInference, GivesTheScoresOfTheCpuWhileItSpeculates) {
  const Model model = make_tiny_model(kAlignedConfig, folder_);
  for (const Speculation kind : {Speculation::kModel, Speculation::kSelf}) {
    Server server(
        model, {.drafters = drafter_from(kind, folder_.path(), model), .hooks = {.is_eager = true}},
        open_device("cuda"));
    expect_scores_of_cpu(model, server, {with_fixed_answer(random_request(1, 29, 7))});
    EXPECT_GT(server.engine.statistics()["accepted_tokens"], 0);
  }
}

TEST_F(CudaInference, GivesTheScoresOfTheCpuWithAPrequantisedCheckpoint) {
  for (const char* settings : kTinyPrequantised) {
    const TempFolder folder;
    const Model model = make_tiny_prequantised(settings, folder, 168);
    Server server(model, {.streams = true}, open_device("cuda"));
    expect_scores_of_cpu(model, server, {with_fixed_answer(random_request(1, 70, 2))});
  }
}

TEST_F(CudaInference, MixesRequestsWithAndWithoutAnAdapter) {
  Model model = make_tiny_model(kAlignedConfig, folder_);
  const TempFolder adapter;
  save_tiny_adapter(folder_, adapter, tiny_lora(8), 0);
  add_stored_adapter(model, adapter.path());
  std::vector<Request> requests(2, with_fixed_answer(random_request(0, 20, 3)));
  requests[0].adapter = 0;
  Server server(model, {}, open_device("cuda"));
  expect_scores_of_cpu(model, server, requests);
}

TEST_F(CudaInference, SharesPrefixesWithinAStepWhileLayersSpill) {
  const Model model = make_tiny_model(kAlignedConfig, folder_);
  std::vector<Request> requests = forking_requests();
  requests.resize(4);
  Server server(model, {{DType::kBF16, 320, 320, 4, 640, 1, true}}, open_device("cuda"));
  expect_scores_of_cpu(model, server, requests);
  EXPECT_GT(server.engine.statistics()["kv_spilled_bytes"], 0);
}

TEST_F(CudaInference, RestoresFromRamAndFromWhatTheCpuStored) {
  const Model model = make_tiny_model(kAlignedConfig, folder_);
  const ServerOptions options{{DType::kBF16, 96, 96, 2, 96}, folder_.path()};
  const Request request = with_fixed_answer(random_request(0, 70, 2));
  Server(model, options).answer(request);
  Server server(model, options, open_device("cuda"));
  expect_scores_of_cpu(model, server, {request});
  server.answer(random_request(1, 90, 1));
  expect_scores_of_cpu(model, server, {request});
  // Two blocks of the full layer, and one of the window.
  EXPECT_EQ(server.count("disk", "loaded_bytes"), server.plan.cache.bytes({2, 1}));
  EXPECT_EQ(server.count("ram", "loaded_bytes"), server.plan.cache.bytes({2, 1}));
}

}  // namespace
}  // namespace headrace
