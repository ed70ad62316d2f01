#include "ops/kernel_choice.h"
#include "support/serving.h"

namespace headrace {
namespace {

using testing::ElementsAre;

// Its first `full` layers of three attend to every token.
std::string windowed_config(int64_t window, int full = 1) {
  return fmt::format(
      R"({{"model_type": "qwen3", "vocab_size": 301, "hidden_size": 32, "intermediate_size": 150,
          "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
          "use_sliding_window": true, "sliding_window": {}, "max_window_layers": {}}})",
      window, full);
}

class WindowCache : public testing::Test {
 protected:
  // Its full layer has room for many prompts, and its windows for so many blocks.
  static ServerOptions with_window_blocks(int64_t blocks) {
    return {.job = {.step_tokens = 64, .cache_tokens = 2048}, .pool = CacheSize{64, blocks}};
  }

  TempFolder folder_;
  TempFolder kv_;
  Model model_ = make_tiny_model(windowed_config(40), folder_);  // A window takes three blocks.
};

TEST_F(WindowCache, ALongSequenceNeedsOneWindowsSlotsAndGivesTheBitsOfKeepingAll) {
  const Request request = random_request(1, 250, 60);
  const Answer expected = Server(model_, with_window_blocks(64)).answer(request);
  Server server(model_, with_window_blocks(3));
  EXPECT_EQ(server.answer(request), expected);
  EXPECT_EQ(server.engine.statistics()["preemptions"], 0);

  const Answer exact = Server(model_, {{DType::kF32}}).answer(request);
  const KernelScope references(nullptr);
  const Answer gathered =
      Server(model_, {.job = {DType::kF32}, .pool = CacheSize{10, 3}}).answer(request);
  EXPECT_THAT(gathered.logprobs, testing::Pointwise(testing::FloatNear(1e-4), exact.logprobs));
}

TEST_F(WindowCache, AChatGoesOnAfterALongPromptHasPassedThroughThePool) {
  Server server(model_, with_window_blocks(12));
  Request next = random_request(1, 200, 30);
  std::ranges::copy(server.answer(next).ids, std::back_inserter(next.prompt));
  server.answer(random_request(2, 310, 1));
  EXPECT_THAT(cached(model_, server, {next}), ElementsAre(224));
}

TEST_F(WindowCache, PromptsThatComeTogetherComputeWhatTheyShareOnce) {
  Server server(model_, with_window_blocks(12));
  EXPECT_THAT(cached(model_, server,
                     {forked_request(200, 300, 1), forked_request(200, 250, 2),
                      forked_request(70, 150, 3)}),
              ElementsAre(0, 192, 64));
}

TEST_F(WindowCache, APrefixThatComesAgainKeepsItsWindow) {
  Server server(model_, with_window_blocks(9));
  EXPECT_THAT(cached(model_, server, {forked_request(100, 310, 1)}), ElementsAre(0));
  server.answer(random_request(9, 310, 1));
  EXPECT_THAT(cached(model_, server, {forked_request(100, 310, 2)}), ElementsAre(0));
  EXPECT_THAT(cached(model_, server, {forked_request(100, 310, 3)}), ElementsAre(96));
}

TEST_F(WindowCache, TheDiskHasEveryBlockAndARestoreLoadsOneWindow) {
  ServerOptions options = with_window_blocks(5);
  options.kv_dir = kv_.path();
  Server(model_, options).answer(forked_request(300, 300, 1));
  for (const int64_t shared : {290, 170}) {
    Server server(model_, options, shared == 170 ? make_simulated() : make_cpu_device());
    const int64_t blocks = shared / kBlockTokens;
    EXPECT_THAT(cached(model_, server, {forked_request(shared, 310, shared)}),
                ElementsAre(blocks * kBlockTokens));
    EXPECT_EQ(server.count("disk", "loaded_bytes"), server.plan.cache.bytes({blocks, 2}));
  }
}

TEST_F(WindowCache, ADamagedBlockOfAWindowIsAMissAndIsMended) {
  const Request request = random_request(1, 170, 2);
  const ServerOptions options{.kv_dir = kv_.path()};
  Server(model_, options).answer(request);
  const CacheLayout layout = CacheLayout::of(model_, DType::kBF16);
  std::fstream file(find_disk_cache(kv_.path(), {}, layout)[1].folder / "blocks");
  file.seekp(4 * layout.groups[1].layer_bytes).write("damage", 6).flush();
  {
    Server server(model_, options);
    EXPECT_THAT(cached(model_, server, {request}), ElementsAre(128));
    EXPECT_EQ(server.count("disk", "damaged_blocks"), 1);
  }
  EXPECT_EQ(Server(model_, options).answer(request).cached_tokens, 160);
}

TEST(Windows, NoWindowPoolTierOrOrderChangesABit) {
  Dice dice(0);
  int64_t preemptions = 0;
  for (const int64_t window : {1, 32, 33, 70}) {
    const TempFolder folder;
    const TempFolder kv;
    const Model model = make_tiny_model(windowed_config(window, window == 33 ? 0 : 1), folder);
    std::vector<Request> requests;
    for (uint64_t seed = 1; seed <= 8; ++seed) {
      const int64_t length = seed == 3 ? 160 : dice.between(1, 240);
      requests.push_back(forked_request(dice.between(length / 2, length), length, seed));
      requests.back().max_tokens = dice.between(1, 70);
      if (seed % 4 == 0) requests.back().first_scored = dice.between(1, length);
    }
    const std::vector<Answer> expected = each_alone(model, DType::kBF16, requests);
    const int64_t least = CacheLayout::of(model, DType::kBF16).window_blocks();
    for (int round = 0; round < 6; ++round) {
      for (Request& request : requests) {
        request.kept_tokens = round % 3 == 2 ? std::optional(dice.between(0, 200)) : std::nullopt;
      }
      ServerOptions options{.job = {.step_tokens = dice.between(8, 200),
                                    .sequences = dice.between(2, 4),
                                    .cache_tokens = 640},
                            .kv_dir = kv.path(),
                            .pool = CacheSize{dice.between(10, 20), least + dice.between(0, 6)}};
      if (round % 2 == 1) options.ram_pool = {dice.between(1, 10), dice.between(1, least + 3)};
      if (round == 5) {
        options = {.job = {DType::kBF16, 320, 100, 4, 640, 1, true}};
      }
      Server server(model, options, round % 2 == 1 ? make_simulated(round) : make_cpu_device());
      EXPECT_EQ(server.answer_all(requests), expected) << window << " " << round;
      preemptions += server.engine.statistics()["preemptions"].get<int64_t>();
    }
  }
  EXPECT_GT(preemptions, 0);
}

TEST(Windows, TheReferenceAttendsToALongContextWithinThePlansMemory) {
  const TempFolder folder;
  const Model model = make_tiny_model(
      R"({"model_type": "qwen3", "vocab_size": 301, "hidden_size": 16, "intermediate_size": 150,
          "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256,
          "use_sliding_window": true, "sliding_window": 600, "max_window_layers": 1})",
      folder);
  const KernelScope references(nullptr);
  // Behind a device, the temporaries have a budget of their own with nothing to spare.
  Server server(model, {{DType::kBF16, 1280, 128, 1}}, make_simulated());
  EXPECT_EQ(server.answer(random_request(0, 1270, 2)).finish, Finish::kLength);
}

TEST(Windows, TheContextGrowsBeforeTheNumberOfWindows) {
  const Model model = build_model(Config::parse(
      R"({"model_type": "mistral", "vocab_size": 1000, "hidden_size": 1024, "intermediate_size": 2048,
          "num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 2,
          "max_position_embeddings": 32768, "sliding_window": 4096})",
      "config"));
  const ServingPlan plan = plan_serving(model, {}, {}, {400 * kMiB, 0, 0});
  EXPECT_EQ(plan.context_tokens, 32768);
  EXPECT_LT(plan.pool.window_blocks * kBlockTokens, 16384);
}

TEST(Windows, ALongerContextCostsOnlyTheFullLayers) {
  const Model model = build_model(Config::parse(
      R"({"model_type": "qwen3", "vocab_size": 1000, "hidden_size": 1024, "intermediate_size": 2048,
          "num_hidden_layers": 12, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128,
          "max_position_embeddings": 131072, "use_sliding_window": true, "sliding_window": 1024,
          "max_window_layers": 2})",
      "config"));
  const auto pool_bytes = [&](int64_t tokens) {
    const ServingJob job{.context_tokens = tokens, .sequences = 1};
    return plan_serving(model, job, {}, {8 * kGiB, 0, 0}).pool_bytes();
  };
  EXPECT_EQ(pool_bytes(65536) - pool_bytes(32768), 4 * kKiB * 2 * 32768);
}

}  // namespace
}  // namespace headrace
