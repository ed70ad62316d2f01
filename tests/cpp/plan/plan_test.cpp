#include "plan/training/plan.h"

#include <cmath>
#include <numeric>

#include "base/sizes.h"
#include "plan/training/advice.h"
#include "support/basics.h"

namespace headrace {
namespace {

const Model& one_billion() {
  static const Model model = build_model(Config::parse(
      R"({"model_type": "llama", "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 8192,
          "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8})",
      "config"));
  return model;
}

Job job_of(int64_t batch_tokens = 8192, int64_t length = 1024) {
  return {.batch_tokens = batch_tokens, .data = DataShape::uniform(1'000'000, length)};
}

Hardware workstation(double disk_bytes_per_second = 3e9) {
  return {.device = {.bf16 = {1e12, 5e11, 2e10, 1e-5}},
          .host = {64 * kGiB, 16, 4e10},
          .disk = {1000 * kGiB, disk_bytes_per_second, disk_bytes_per_second}};
}

Budgets budgets_of(int64_t ram_bytes, int64_t disk_bytes = 1000 * kGiB) {
  return {.ram_bytes = ram_bytes, .disk_bytes = disk_bytes, .baseline_bytes = 300 * kMiB};
}

Plan plan_for(const Budgets& budgets, const Hardware& hardware = workstation(),
              const Job& job = job_of()) {
  std::optional<Plan> plan = find_plan(one_billion(), job, hardware, budgets);
  if (!plan) fail("no plan fits");
  return std::move(*plan);
}

int recomputed_blocks(const Plan& plan) {
  return to_json(plan, one_billion())["recomputed_blocks"];
}

// Checkpoints of version 1 are cut by these rules, and are too large to be stored as a test.
TEST(Plan, TilesAndSlicesOfLargeModelsNeverChange) {
  EXPECT_EQ(one_billion().head->table()[0].rows, 8192);
  EXPECT_EQ(slice_values_of(one_billion()), 1 << 20);
  const Model wide = build_model(Config::parse(
      R"({"model_type": "llama", "vocab_size": 1000001, "hidden_size": 8192,
          "intermediate_size": 28672, "num_hidden_layers": 1, "num_attention_heads": 64})",
      "config"));
  EXPECT_EQ(wide.head->table()[0].rows, 31251);
  EXPECT_EQ(slice_values_of(wide), 1 << 23);
}

TEST(Plan, WithRoomToSpareNothingIsStreamedOrRecomputed) {
  const Plan plan = plan_for(budgets_of(100 * kGiB));
  EXPECT_EQ(plan.store.disk_bytes, 0);
  EXPECT_EQ(recomputed_blocks(plan), 0);
  EXPECT_STREQ(plan.prediction.limited_by(), "compute");
  // Six operations for each weight and token, and some attention.
  const double flops = 6.0 * static_cast<double>(one_billion().parameter_count()) * 8192;
  EXPECT_NEAR(plan.prediction.step_seconds / (flops / 1e12), 1.05, 0.1);
}

TEST(Plan, StaysInsideEachBudgetAndMoreMemoryIsNeverSlower) {
  double seconds = INFINITY;
  for (int64_t budget = kGiB; budget < 20 * kGiB; budget += budget / 2) {
    const Plan plan = plan_for(budgets_of(budget));
    EXPECT_LE(plan.ram_bytes, budget);
    EXPECT_GT(plan.ram_bytes, budget / 5 * 4);
    EXPECT_LT(plan.prediction.step_seconds,
              1.02 * std::exchange(seconds, plan.prediction.step_seconds));
  }
}

TEST(Plan, SpillsToAFastDiskAndRecomputesBesideASlowOrSmallOne) {
  const Plan spilling = plan_for(budgets_of(4 * kGiB));
  EXPECT_EQ(recomputed_blocks(spilling), 0);
  EXPECT_GT(recomputed_blocks(plan_for(budgets_of(4 * kGiB, spilling.store.disk_bytes - 4 * kGiB))),
            0);
  const Plan slow = plan_for(budgets_of(4 * kGiB), workstation(1e8));
  EXPECT_GT(recomputed_blocks(slow), 0);
  EXPECT_STREQ(slow.prediction.limited_by(), "disk");
}

TEST(Plan, TheLeastBudgetsWorkAndAreTight) {
  const auto fits = [](const Budgets& budgets) {
    return find_plan(one_billion(), job_of(), workstation(), budgets).has_value();
  };
  const int64_t ram =
      smallest_plan(one_billion(), job_of(), workstation(), budgets_of(0)).ram_bytes;
  EXPECT_TRUE(fits(budgets_of(ram)));
  EXPECT_FALSE(fits(budgets_of(ram - 1)));
  const int64_t disk =
      least_scratch_bytes(one_billion(), job_of(), workstation(), budgets_of(4 * kGiB));
  EXPECT_TRUE(fits(budgets_of(4 * kGiB, disk)));
  EXPECT_FALSE(fits(budgets_of(4 * kGiB, disk / 100 * 98)));
}

TEST(Plan, TheLeastMemoryHardlyGrowsWithLayersOrVocabulary) {
  const Model larger = build_model(Config::parse(
      R"({"model_type": "llama", "vocab_size": 256000, "hidden_size": 2048, "intermediate_size": 8192,
          "num_hidden_layers": 64, "num_attention_heads": 32, "num_key_value_heads": 8})",
      "config"));
  const auto least = [](const Model& model) {
    return smallest_plan(model, job_of(), workstation(), budgets_of(0)).ram_bytes;
  };
  EXPECT_LT(least(larger), least(one_billion()) + 64 * kMiB);
}

TEST(Plan, RemoteMemoryIsUsedOnlyWhereItIsFaster) {
  Hardware hardware = workstation(3e8);
  const double alone = plan_for(budgets_of(2 * kGiB), hardware).prediction.step_seconds;
  hardware.remote = {100 * kGiB, 1e10, 1e-5};
  const Plan fast = plan_for(budgets_of(2 * kGiB), hardware);
  EXPECT_GT(fast.store.remote_bytes, 10 * kGiB);
  EXPECT_LT(fast.prediction.step_seconds, 0.7 * alone);
  hardware.remote.latency_seconds = 30;
  EXPECT_EQ(plan_for(budgets_of(2 * kGiB), hardware).store.remote_bytes, 0);
}

Hardware with_gpu(double host_bytes_per_second = 6e10, double link_bytes_per_second = 25e9) {
  Hardware hardware = workstation();
  hardware.device = {24 * kGiB, {132e12, 99e12, 4e11, 8e-6}, {}, 768 * kMiB, true};
  hardware.link = {link_bytes_per_second};
  hardware.host.bytes_per_second = host_bytes_per_second;
  return hardware;
}

Json gpu_plan(int64_t vram_bytes, const Hardware& hardware = with_gpu(), const Job& job = job_of(),
              int64_t ram_bytes = 60 * kGiB) {
  Budgets budgets = budgets_of(ram_bytes);
  budgets.vram_bytes = vram_bytes;
  return to_json(plan_for(budgets, hardware, job), one_billion());
}

TEST(GpuPlan, SpareMemoryHoldsEverythingAndNothingCrossesTheLink) {
  const Json plan = gpu_plan(40 * kGiB);
  for (const char* purpose : {"weights", "gradients", "optimizer", "activations"}) {
    EXPECT_EQ(plan["placement"][purpose]["ram_bytes"], 0) << purpose;
  }
  EXPECT_EQ(plan["busy_seconds"]["link"], 0);
  EXPECT_EQ(plan["parameters_updated_on_device"], plan["parameters"]);
}

TEST(GpuPlan, StaysInsideEachBudgetAndMoreMemoryIsNeverSlower) {
  double seconds = INFINITY;
  for (int64_t budget = 3 * kGiB; budget < 20 * kGiB; budget += budget / 2) {
    const Json plan = gpu_plan(budget);
    EXPECT_LE(plan["vram_bytes"], budget);
    EXPECT_GT(plan["vram_bytes"], budget / 5 * 4);
    EXPECT_LT(plan["step_seconds"], 1.02 * std::exchange(seconds, plan["step_seconds"]));
  }
}

TEST(GpuPlan, TheUpdateRunsOnTheFasterSide) {
  const auto share_on_device = [](const Hardware& hardware) {
    const Json plan = gpu_plan(4 * kGiB, hardware);
    return plan["parameters_updated_on_device"].get<double>() / plan["parameters"].get<double>();
  };
  EXPECT_EQ(share_on_device(with_gpu(1e10, 1e11)), 1);
  EXPECT_LT(share_on_device(with_gpu(2e11, 1e10)), 0.3);
}

TEST(GpuPlan, ALargeBatchKeepsOneInputALayerOnlyWhereThatSparesTheDisk) {
  const auto kept = [](int64_t ram_bytes) {
    return gpu_plan(8 * kGiB, with_gpu(), job_of(1 << 17), ram_bytes)["inputs_kept_per_layer"];
  };
  EXPECT_EQ(kept(60 * kGiB), 2);
  EXPECT_EQ(kept(8 * kGiB), 1);
}

TEST(Advice, TheBatchGrowsToHideASlowDiskAsFarAsTheDataAllows) {
  const auto grown = [](double disk_bytes_per_second, int64_t examples) {
    Scenario scenario{&one_billion(), job_of(kLeastBatchTokens), workstation(disk_bytes_per_second),
                      budgets_of(8 * kGiB)};
    scenario.job.data = DataShape::uniform(examples, 1024);
    scenario.plan = plan_for(scenario.budgets, scenario.hardware, scenario.job);
    grow_batch(scenario, 32);
    return scenario.job.batch_tokens;
  };
  EXPECT_EQ(grown(1e10, 1'000'000), kLeastBatchTokens);
  EXPECT_GE(grown(2e8, 1'000'000), 4 * kLeastBatchTokens);
  EXPECT_EQ(grown(2e8, 256), 2 * kLeastBatchTokens);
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
                          .chunk_tokens = limit};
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
