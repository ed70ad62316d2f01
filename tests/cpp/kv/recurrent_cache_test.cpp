#include <fstream>

#include "support/serving.h"

namespace headrace {
namespace {

// Its state takes several blocks, so that few snapshots come by their period alone.
constexpr const char* kRecurrentConfig =
    R"({"model_type": "qwen3_5_text", "vocab_size": 301, "hidden_size": 32, "head_dim": 16,
        "intermediate_size": 150, "num_hidden_layers": 4, "num_attention_heads": 2,
        "num_key_value_heads": 1, "full_attention_interval": 2, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 9})";

class RecurrentCache : public testing::Test {
 protected:
  TempFolder folder_;
  TempFolder kv_;
  Model model_ = make_tiny_model(kRecurrentConfig, folder_);
};

using testing::ElementsAre;

TEST_F(RecurrentCache, AChatGoesOnFromItsAnswerOrFromBeforeThePromptsEnd) {
  const Request first = random_request(1, 100, 70);
  Request next = first;
  {
    Server server(model_, {.kv_dir = kv_.path()});
    ASSERT_EQ(server.plan.cache.state_period(), 8);
    std::ranges::copy(server.answer(first).ids, std::back_inserter(next.prompt));
    // Its blocks, and two states: the answer's last has replaced the one before.
    EXPECT_EQ(server.count("disk", "blocks"), 5 + 2);
  }
  Server server(model_, {.kv_dir = kv_.path()}, make_simulated());
  EXPECT_THAT(cached(model_, server, {next}), ElementsAre(160));
  next.prompt[95] = (next.prompt[95] + 1) % 300;
  EXPECT_THAT(cached(model_, server, {next}), ElementsAre(64));
}

TEST_F(RecurrentCache, PromptsThatComeTogetherComputeWhatTheyShareOnce) {
  for (const int64_t step_tokens : {23, 256}) {
    Server server(model_, {{.step_tokens = step_tokens}});
    EXPECT_THAT(cached(model_, server,
                       {forked_request(140, 250, 1), forked_request(140, 200, 2),
                        forked_request(70, 150, 3)}),
                ElementsAre(0, 128, 64));
  }
}

TEST_F(RecurrentCache, APrefixThatComesAgainGetsAStateAndSoDoesEachPeriod) {
  Server server(model_, {});
  EXPECT_THAT(cached(model_, server, {forked_request(300, 310, 1)}), ElementsAre(0));
  EXPECT_THAT(cached(model_, server, {forked_request(270, 280, 2)}), ElementsAre(256));
  EXPECT_THAT(cached(model_, server, {forked_request(100, 200, 3), forked_request(100, 200, 4)}),
              ElementsAre(0, 96));
  EXPECT_THAT(cached(model_, server, {forked_request(140, 200, 5)}), ElementsAre(96));
  EXPECT_THAT(cached(model_, server, {forked_request(140, 200, 6)}), ElementsAre(128));
}

TEST_F(RecurrentCache, ADamagedStateIsAMissAndIsMended) {
  const Request request = random_request(1, 110, 2);
  const ServerOptions options{.kv_dir = kv_.path()};
  const CacheLayout layout = CacheLayout::of(model_, DType::kBF16);
  for (int64_t slot = 0; slot < 4; ++slot) {
    std::filesystem::remove_all(kv_.path());
    Server(model_, options).answer(request);
    // Three blocks, and then the state.
    std::fstream file(find_disk_cache(kv_.path(), {}, layout)[slot / 3].folder / "blocks");
    file.seekp(slot % 3 * layout.groups[0].layer_bytes).write("damage", 6).flush();
    {
      Server server(model_, options);
      EXPECT_THAT(cached(model_, server, {request}), ElementsAre(0)) << slot;
      EXPECT_EQ(server.count("disk", "damaged_blocks"), 1);
    }
    EXPECT_EQ(Server(model_, options).answer(request).cached_tokens, 96) << slot;
  }
}

TEST_F(RecurrentCache, NoPoolTierOrOrderChangesABit) {
  Dice dice(0);
  std::vector<Request> requests;
  for (uint64_t seed = 1; seed <= 10; ++seed) {
    const int64_t length = dice.between(1, 140);
    requests.push_back(forked_request(dice.between(0, length), length, seed));
    requests.back().max_tokens = dice.between(1, 110);
    if (seed % 4 == 0) requests.back().first_scored = dice.between(1, length);
  }
  const std::vector<Answer> expected = each_alone(model_, DType::kBF16, requests);
  int64_t preemptions = 0;
  for (int trial = 0; trial < 6; ++trial) {
    for (Request& request : requests) {
      request.kept_tokens = trial % 4 == 2 ? std::optional(dice.between(0, 200)) : std::nullopt;
    }
    Server server(model_,
                  {.job = {.context_tokens = 256,
                           .step_tokens = dice.between(8, 200),
                           .sequences = dice.between(2, 4),
                           .cache_tokens = 256},
                   .kv_dir = kv_.path(),
                   .ram_pool = trial % 2 == 1 ? std::optional(CacheSize{dice.between(1, 8), 0,
                                                                        dice.between(1, 3)})
                                              : std::nullopt,
                   .pool = CacheSize{8, 0, dice.between(2, 4)}},
                  trial % 2 == 1 ? make_simulated(trial) : make_cpu_device());
    EXPECT_EQ(server.answer_all(requests), expected) << trial;
    preemptions += server.engine.statistics()["preemptions"].get<int64_t>();
  }
  EXPECT_GT(preemptions, 0);
}

}  // namespace
}  // namespace headrace
