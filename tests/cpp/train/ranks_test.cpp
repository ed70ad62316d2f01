// What ranks work out alone. tests/python/test_ranks.py runs them together.

#include <numeric>

#include "plan/training/plan.h"
#include "run/pace.h"
#include "support/basics.h"
#include "train/data/micro_batch.h"

namespace headrace {
namespace {

Model model_of_size(int64_t vocabulary, int64_t hidden, int64_t inner) {
  const Json config = {{"model_type", "llama"},  {"vocab_size", vocabulary},
                       {"hidden_size", hidden},  {"intermediate_size", inner},
                       {"num_hidden_layers", 3}, {"num_attention_heads", 8}};
  return build_model(Config::parse(config.dump(), "config"));
}

TEST(Shards, CoverEveryValueOnceInWholeSlicesAndEvenly) {
  Dice dice(0);
  for (int round = 0; round < 30; ++round) {
    const Model model =
        model_of_size(dice.between(100, 200000), 16 * dice.between(1, 250), dice.between(1, 30000));
    const int64_t slice = slice_values_of(model);
    const auto count = static_cast<int32_t>(dice.between(2, 9));
    std::vector<int64_t> held(count);
    for (size_t id = 0; const ParameterShards& dealt : deal_shards(model, {count}, slice)) {
      int64_t end = 0;
      for (const Shard& shard : dealt.shards) {
        ASSERT_EQ(shard.first, std::exchange(end, end + shard.values));
        ASSERT_EQ(shard.first % slice, 0);
        ASSERT_EQ(dealt.of(shard.rank).first, shard.first);
        held[shard.rank] += shard.values;
      }
      ASSERT_EQ(end, model.parameters[id++].size());
      ASSERT_LE(std::ranges::max(held) - std::ranges::min(held), slice);
    }
  }
}

TEST(Shards, KeyHeadsAreRepeatedNoMoreThanAnEvenSplitTakes) {
  EXPECT_EQ(HeadShares(32, 8, 4).repeats, 1);
  EXPECT_EQ(HeadShares(32, 2, 8).repeats, 4);
  EXPECT_EQ(HeadShares(9, 3, 2).key_heads, 9);
}

TEST(MicroBatches, OfAnyBatchFitEachRanksPlanAndPoolAlike) {
  const Model model = build_model(Config::parse(
      R"({"model_type": "mixtral", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1,
          "num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 6, "num_experts_per_tok": 2})",
      "config"));
  Dice dice(0);
  for (int round = 0; round < 60; ++round) {
    Batch batch(dice.between(1, 20));
    DataShape data{std::ssize(batch)};
    for (Example& example : batch) {
      example.labels = example.ids = std::vector(dice.between(2, dice.between(2, 90)), 1);
      data.tokens += std::ssize(example.ids);
      data.longest = std::max(data.longest, std::ssize(example.ids));
    }
    Job job{.batch_tokens = data.tokens,
            .data = data,
            .micro_batch_tokens = dice.between(1, 120),
            .ranks = {.count = static_cast<int32_t>(dice.between(2, 6)), .splits_experts = true}};
    int64_t labels = 0;
    std::vector<std::vector<int64_t>> pools;
    for (int32_t& rank = job.ranks.own; rank < job.ranks.count; ++rank) {
      const StepShape shape = smallest_plan(model, job, {}, {}).layout.shape;
      const std::vector<MicroBatch> parts = pack_micro_batches(batch, shape, model, c10::kCPU);
      ASSERT_LE(std::ssize(parts), shape.max_micro_batches());
      int64_t tokens = 0;
      for (size_t index = 0; const MicroBatch& part : parts) {
        if (rank == 0) pools.push_back(part.pool_starts);
        ASSERT_EQ(part.pool_starts, pools.at(index++));
        ASSERT_EQ(part.pool_starts[rank + 1] - part.pool_starts[rank], part.tokens());
        ASSERT_LE(part.tokens(), shape.micro_batch_tokens());
        tokens += part.tokens();
        labels += part.targets.rows.numel();
      }
      ASSERT_EQ(parts.size(), pools.size());
      ASSERT_LE(tokens, shape.step_tokens);
    }
    ASSERT_EQ(labels, data.tokens - data.examples);
  }
}

TEST(Pace, NamesARankThatIsSlowForItsTokensInStepAfterStep) {
  Pace pace;
  std::vector<int> steps;
  for (int step = 1; step <= 20; ++step) {
    // The first has more to do, and the second stumbles now and then.
    const std::vector<Pace::Share> shares = {{"a", 3, 300},
                                             {"b", step % 3 == 0 ? 9.0 : 1.0, 100},
                                             {"c", 4, 200},
                                             {"d", 1, 100},
                                             {"e", 1, 100}};
    for (const Alarm& alarm : pace.check(shares)) {
      EXPECT_THAT(alarm.text, testing::StartsWith("c takes 2.0 times as long"));
      steps.push_back(step);
    }
  }
  EXPECT_THAT(steps, testing::ElementsAre(4, 11));
}

}  // namespace
}  // namespace headrace
