#include "plan/plan.h"

#include <numeric>

#include "base/sizes.h"
#include "support.h"

namespace headrace {
namespace {

const Model& one_billion() {
  static const Model model = build_model(Config::parse(
      R"({"model_type": "llama", "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 8192,
          "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8})",
      "config"));
  return model;
}

Plan plan_for(int64_t ram_bytes, int64_t disk_bytes = 1000 * kGiB) {
  return make_plan(one_billion(), {.step_tokens = 8192, .longest_example = 1000},
                   {.threads = 8, .baseline_bytes = 300 * kMiB},
                   {.ram_bytes = ram_bytes, .disk_bytes = disk_bytes});
}

TEST(Plan, WithRoomToSpareNothingIsStreamedOrRecomputed) {
  const Plan plan = plan_for(100 * kGiB);
  EXPECT_EQ(plan.store.disk_bytes, 0);
  EXPECT_EQ(plan.recomputed_stages, 0);
}

TEST(Plan, StaysInsideEachBudgetAndUsesIt) {
  for (int64_t budget = 3 * kGiB; budget < 20 * kGiB; budget += budget / 3) {
    const Plan plan = plan_for(budget);
    EXPECT_LE(plan.ram_bytes, budget);
    EXPECT_GT(plan.ram_bytes, budget / 5 * 4);
  }
}

TEST(Plan, RecomputesWhenTheDiskCannotTakeTheActivations) {
  const Plan spilling = plan_for(4 * kGiB);
  const Plan tight = plan_for(4 * kGiB, spilling.store.disk_bytes - kGiB);
  EXPECT_EQ(spilling.recomputed_stages, 0);
  EXPECT_GT(tight.recomputed_stages, 0);
  EXPECT_THAT([] { plan_for(4 * kGiB, kGiB); }, throws("too little disk"));
}

TEST(Plan, TheBudgetThatARefusalNamesWorksAndIsTight) {
  std::string message;
  try {
    plan_for(kMiB);
  } catch (const InputError& error) {
    message = error.what();
  }
  const int64_t named =
      parse_size(message.substr(message.rfind(' '), message.size() - message.rfind(' ') - 1));
  EXPECT_LE(plan_for(named).ram_bytes, named);
  EXPECT_THROW(plan_for(named - 16 * kMiB), InputError);
}

TEST(MicroBatches, KeepToTheLimitAndToTheCountThatTheLayoutAllows) {
  Dice dice(0);
  for (int trial = 0; trial < 5000; ++trial) {
    const int64_t limit = dice.between(1, 40);
    std::vector<int64_t> lengths(dice.between(1, 30));
    for (int64_t& length : lengths) {
      length = dice.between(1, dice.flip() ? limit : dice.between(1, limit));
    }
    const std::vector<size_t> firsts = split_micro_batches(lengths, limit);
    const StepShape shape{.step_tokens = std::reduce(lengths.begin(), lengths.end()),
                          .micro_batch_tokens = limit};
    ASSERT_LE(std::ssize(firsts) - 1, shape.max_micro_batches());
    ASSERT_EQ(firsts.back(), lengths.size());
    for (size_t i = 1; i < firsts.size(); ++i) {
      const int64_t tokens =
          std::reduce(lengths.data() + firsts[i - 1], lengths.data() + firsts[i]);
      ASSERT_TRUE(tokens > 0 && tokens <= limit);
    }
  }
}

}  // namespace
}  // namespace headrace
