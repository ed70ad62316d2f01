#include "infer/embedder.h"
#include "support/tiny_media.h"

namespace headrace {
namespace {

using MediaServing = MediaModels;
INSTANTIATE_TEST_SUITE_P(Families, MediaServing, testing::ValuesIn(kMediaConfigs), media_family);

ServerOptions small_steps(int64_t step_tokens, int64_t sequences, bool streams = false) {
  return {.job = {.step_tokens = step_tokens,
                  .sequences = sequences,
                  .cache_tokens = 320,
                  .media_rows = 48},
          .streams = streams};
}

TEST_P(MediaServing, NeitherStepsNorNeighboursNorPlacementChangeABit) {
  std::vector<Request> requests(7);
  for (uint64_t seed = 0; seed < requests.size(); ++seed) {
    requests[seed] = random_media_request(model_, seed % 5, 60 + 20 * static_cast<int64_t>(seed));
  }
  const std::vector<Answer> expected = each_alone(model_, DType::kBF16, requests);
  EXPECT_EQ(Server(model_, {}).answer_all(requests), expected);
  EXPECT_EQ(Server(model_, small_steps(7, 3, true)).answer_all(requests), expected);
  EXPECT_EQ(Server(model_, small_steps(40, 4, true), make_simulated()).answer_all(requests),
            expected);
}

TEST_P(MediaServing, OnlyTheSameMediaShareBlocksAndAreNotEncodedAgain) {
  Request request = random_request(0, 100);
  request.media = {random_medium(model_, 0)};
  request.media[0].first_token = 63;
  Request other = request;
  other.media[0].digest[9] = 1;
  other.media[0].content = std::make_shared<std::string>(other.media[0].content_bytes(), 1);
  const bool is_attended = model_.attended_encoder() != nullptr;

  Server server(model_, {});
  EXPECT_THAT(cached(model_, server, {request}), testing::ElementsAre(0));
  EXPECT_THAT(cached(model_, server, {other}),
              testing::ElementsAre(testing::Le(is_attended ? 0 : 32)));
  EXPECT_NE(server.answer(other), server.answer(request));
  EXPECT_GE(server.answer(request).cached_tokens, 64);
  request.prompt[0] = (request.prompt[0] + 1) % 300;
  EXPECT_THAT(cached(model_, server, {request}), testing::ElementsAre(0));
  EXPECT_EQ(server.engine.statistics()["encoded_media"], 2);
}

TEST_P(MediaServing, MediaThatDoNotFitAreRefusedBeforeTheyStart) {
  const Server server(model_, {});
  Request request = random_request(0, 40);
  request.media = {random_medium(model_, 0)};
  EXPECT_NO_THROW(server.engine.check(request));
  const auto expect_refused = [&](const std::function<void(std::vector<Medium>&)>& spoil,
                                  const char* cause) {
    Request own = request;
    spoil(own.media);
    EXPECT_THAT([&] { server.engine.check(own); }, throws<InputError>(cause));
  };
  expect_refused([](auto& media) { media[0].content = std::make_shared<std::string>(5, 0); },
                 "has 5 bytes");
  expect_refused([](auto& media) { media[0].modality = Modality::kText; }, "takes no text");
  expect_refused([](auto& media) { media[0].width = 0; }, "is empty");
  expect_refused([](auto& media) { media.push_back(media[0]); },
                 model_.attended_encoder() != nullptr ? "one clip" : "overlap");
}

TEST(Embedder, AVectorDependsNeitherOnItsNeighboursNorOnTheDevice) {
  const TempFolder folder;
  const Model model =
      make_tiny_model(R"({"model_type": "bert", "vocab_size": 301, "hidden_size": 38,
      "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2})",
                      folder);
  ServingOptions options;
  options.model = folder.path();
  std::vector<std::vector<TokenId>> texts;
  for (const int64_t length : {1, 512, 33, 500, 500, 500, 70}) {
    texts.push_back(random_request(texts.size(), length).prompt);
  }
  Embedder embedder(options, Pooling::kMean, true);
  const std::vector<float> all = embedder.embed(texts);
  for (size_t i = 0; i < texts.size(); ++i) {
    const std::span own = std::span(all).subspan(i * model.hidden, model.hidden);
    EXPECT_THAT(embedder.embed({texts[i]}), testing::ElementsAreArray(own));
    EXPECT_NEAR(std::inner_product(own.begin(), own.end(), own.begin(), 0.0), 1, 1e-5);
  }
  options.device = "simulated";
  EXPECT_EQ(Embedder(options, Pooling::kMean, true).embed(texts), all);
  EXPECT_THAT([&] { embedder.embed({random_request(0, 513).prompt}); },
              throws<InputError>("takes 512"));
}

}  // namespace
}  // namespace headrace
