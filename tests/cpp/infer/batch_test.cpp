#include <set>

#include "infer/batch/batch_sizing.h"
#include "ops/kernel_choice.h"
#include "support/serving.h"

namespace headrace {
namespace {

// Each starts with some of an earlier one, so prefixes nest, and they come in no order.
std::vector<Request> branching_requests(uint64_t seed, int64_t count, int64_t max_tokens) {
  Dice dice(seed);
  std::vector<Request> requests;
  while (std::ssize(requests) < count) {
    Request request = random_request(seed * 1000 + requests.size(), dice.between(150, 290),
                                     dice.between(1, max_tokens));
    if (!requests.empty() && dice.between(0, 4) > 0) {
      const std::vector<TokenId>& other =
          requests[dice.between(0, std::ssize(requests) - 1)].prompt;
      const int64_t most = std::min(std::ssize(other), std::ssize(request.prompt));
      std::copy_n(other.begin(), std::min(dice.between(20, 400), most), request.prompt.begin());
    }
    requests.push_back(std::move(request));
  }
  return requests;
}

BatchOrder order_of(const std::vector<Request>& requests) {
  BatchPlanner planner;
  for (const Request& request : requests) {
    planner.add({&request.prompt, 1}, request.cache_salt, 1, request.max_tokens);
  }
  return planner.plan();
}

std::vector<Request> in_planned_order(const std::vector<Request>& requests) {
  const BatchOrder order = order_of(requests);
  std::vector<Request> planned;
  planned.reserve(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    planned.emplace_back(requests[order.entries[i]]).kept_tokens = order.kept_tokens[i];
  }
  return planned;
}

std::vector<Answer> with_nothing_shared(const Model& model, const std::vector<Request>& requests) {
  Server server(model, {});
  std::vector<Answer> answers;
  for (Request request : requests) {
    request.cache_salt = std::to_string(answers.size());
    answers.push_back(server.answer(request));
  }
  return answers;
}

TEST(BatchPlanner, LeavesEachDistinctBlockToBeComputedOnce) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    std::vector<Request> requests = branching_requests(seed, 40, 30);
    requests[seed].cache_salt = "apart";
    std::set<std::pair<std::string, std::vector<TokenId>>> distinct;
    int64_t rest = 0;
    for (const Request& request : requests) {
      for (int64_t end = kBlockTokens; end <= std::ssize(request.prompt); end += kBlockTokens) {
        distinct.insert(
            {request.cache_salt, {request.prompt.begin(), request.prompt.begin() + end}});
      }
      rest += std::ssize(request.prompt) % kBlockTokens;
    }
    const BatchOrder order = order_of(requests);
    EXPECT_EQ(order.workload.unshared_tokens, std::ssize(distinct) * kBlockTokens + rest);
    EXPECT_EQ(std::set(order.entries.begin(), order.entries.end()).size(), requests.size());
  }
}

TEST(BatchPlanner, StartsWithTheGroupsThatDecodeMostForTheirPrefill) {
  const std::vector<Request> requests = {random_request(0, 200, 2), random_request(1, 70, 90),
                                         random_request(2, 10, 4), random_request(0, 210, 9),
                                         random_request(1, 80, 1)};
  const BatchOrder order = order_of(requests);
  EXPECT_THAT(order.entries, testing::ElementsAre(1, 4, 2, 3, 0));
  EXPECT_THAT(order.kept_tokens, testing::ElementsAre(64, 0, 0, 192, 0));
}

class PlannedBatch : public testing::Test {
 protected:
  TempFolder folder_;
  Model model_ = make_tiny_model(kFullAttentionConfig, folder_);
};

TEST_F(PlannedBatch, ComputesLessThanWholeBlocksLeaveWithoutPreemptionAndChangesNoBit) {
  for (uint64_t seed = 0; seed < 3; ++seed) {
    const std::vector<Request> requests = in_planned_order(branching_requests(seed, 14, 12));
    const std::vector<Answer> expected = with_nothing_shared(model_, requests);
    for (const int64_t cache_tokens : {480, 4000}) {
      Server server(model_, {{DType::kBF16, 320, cache_tokens / 4, 12, cache_tokens}});
      EXPECT_EQ(server.answer_all(requests), expected);
      const Json figures = server.engine.statistics();
      EXPECT_LT(figures["computed_prompt_tokens"], order_of(requests).workload.unshared_tokens);
      EXPECT_EQ(figures["preemptions"], 0);
    }
  }
}

TEST_F(PlannedBatch, FreesAGroupsBlocksWhenItEnds) {
  std::vector<Request> requests(24);
  for (int64_t i = 0; i < 24; ++i) requests[i] = random_request(i % 8, 260 + i / 8, 2);
  Server server(model_, {{DType::kBF16, 320, 300, 24, 24 * 320}});
  server.answer_all(in_planned_order(requests));
  EXPECT_LE(server.engine.statistics()["peak_kv_tokens"], 3 * (256 + 3 * kBlockTokens));
}

TEST_F(PlannedBatch, AGroupSharesThePassThatComputesItsPrefix) {
  Server server(model_, {});
  server.answer_all(
      {random_request(0, 130, 1), random_request(0, 140, 1), random_request(0, 128, 1)});
  EXPECT_EQ(server.engine.statistics()["steps"], 1);
  EXPECT_EQ(server.engine.statistics()["computed_prompt_tokens"], 130 + 12 + 1);
}

TEST_F(PlannedBatch, EveryBuildSharesAPrefixToItsLastTokenWithoutChangingABit) {
  const std::vector<Request> requests = forking_requests();
  for (const Kernels* kernels : cpu::supported_kernels()) {
    const KernelScope scope(kernels);
    Server server(model_, {{DType::kBF16, 320, 1024}});
    EXPECT_EQ(server.answer_all(requests), with_nothing_shared(model_, requests)) << kernels->name;
    EXPECT_EQ(server.engine.statistics()["computed_prompt_tokens"], 270 + 11 + 7 + 3 + 130 + 125);
  }
  const std::vector<Answer> expected = Server(model_, {{DType::kF32}}).answer_all(requests);
  const KernelScope references(nullptr);
  const std::vector<Answer> actual = Server(model_, {{DType::kF32}}).answer_all(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    EXPECT_THAT(actual[i].logprobs,
                testing::Pointwise(testing::FloatNear(1e-4), expected[i].logprobs));
  }
}

TEST_F(PlannedBatch, OneLayerOfCacheIsEnoughForRequestsThatEndInTheirStep) {
  std::vector<Request> requests = in_planned_order(branching_requests(0, 14, 1));
  for (size_t i = 0; i < requests.size(); i += 3) {
    requests[i].first_scored = std::ssize(requests[i].prompt) - 2;
  }
  const std::vector<Answer> expected = with_nothing_shared(model_, requests);
  for (const bool behind_a_link : {false, true}) {
    Server server(model_, {{DType::kBF16, 320, 700, 6, 900, 1}},
                  behind_a_link ? make_simulated() : make_cpu_device());
    EXPECT_EQ(server.answer_all(requests), expected);
    EXPECT_GT(server.engine.statistics()["cached_tokens"], 0);
    EXPECT_THAT([&] { server.engine.check(random_request(0, 9, 2)); }, throws("than one step"));
  }
}

ServerOptions spilling(int64_t layers) {
  return {.job = {DType::kBF16, 320, 400, 12, 2400, layers, true}, .streams = layers == 2};
}

TEST_F(PlannedBatch, LayersSpillToRam) {
  const std::vector<Request> requests = in_planned_order(branching_requests(1, 12, 6));
  const std::vector<Answer> expected = with_nothing_shared(model_, requests);
  for (const int64_t layers : {1, 2}) {
    Server server(model_, spilling(layers), make_simulated(layers));
    EXPECT_EQ(server.answer_all(requests), expected);
    EXPECT_GT(server.engine.statistics()["kv_spilled_bytes"], 0);
  }
}

TEST_F(PlannedBatch, TheCopiesOfSpilledLayersMustWait) {
  const std::vector<Request> requests = in_planned_order(branching_requests(1, 12, 6));
  const std::vector<Answer> expected = with_nothing_shared(model_, requests);
  for (const Lane lane : {Lane::kUpload, Lane::kDownload}) {
    const SimulatedDevice::Options heedless{.max_delay_seconds = 20e-6, .heedless = lane};
    EXPECT_NE(Server(model_, spilling(1), std::make_unique<SimulatedDevice>(heedless))
                  .answer_all(requests),
              expected);
  }
}

TEST_F(PlannedBatch, WindowsTakeTurnsToo) {
  const TempFolder folder;
  const Model model = make_tiny_model(kTinyConfigs[0], folder);
  const std::vector<Request> requests = in_planned_order(branching_requests(0, 14, 1));
  Server server(model, {.job = {DType::kBF16, 320, 700, 6, 900, 1}, .pool = CacheSize{28}});
  EXPECT_EQ(server.answer_all(requests), with_nothing_shared(model, requests));
}

class BatchSizing : public testing::Test {
 protected:
  static Workload work_of(int64_t count, int64_t length, int64_t max_tokens) {
    BatchPlanner planner;
    for (TokenId i = 0; i < count; ++i) {
      const std::vector<TokenId> prompt(length, i);
      planner.add({&prompt, 1}, "", 1, max_tokens);
    }
    return planner.plan().workload;
  }

  ServingPlan plan(const Workload& work, int64_t ram_bytes, int64_t vram_bytes = 0) const {
    Hardware hardware;
    hardware.device = {.memory_bytes = vram_bytes, .is_gpu = vram_bytes > 0};
    hardware.host.threads = 8;
    ServingPlan plan = plan_batch(model_, {}, work, hardware, {ram_bytes, vram_bytes, 0});
    EXPECT_LE(plan.ram_bytes, ram_bytes);
    EXPECT_LE(plan.vram_bytes, vram_bytes);
    return plan;
  }

  // Few layers, so that it is quick to plan. It has 3.5 GB of weights, and 128 KiB of KV a token.
  Model model_ = build_model(Config::parse(
      R"({"model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
          "num_hidden_layers": 8, "num_attention_heads": 32})",
      "config"));
};

TEST_F(BatchSizing, StreamedWeightsGiveWayToSequences) {
  const Workload work = work_of(2000, 24, 8);
  const ServingPlan streamed = plan(work, 2 * kGiB);
  EXPECT_TRUE(streamed.streams);
  EXPECT_GE(streamed.sequences, 128);
  EXPECT_GE(streamed.pool.blocks, streamed.sequences);
  EXPECT_FALSE(plan(work, 8 * kGiB).streams);
}

TEST_F(BatchSizing, PromptsThatAreScoredGetRowsOfLogits) {
  Workload work = work_of(4, 500, 0);
  work.scored_tokens = 4 * int64_t{500};
  EXPECT_GE(plan(work, 2 * kGiB).sequences, 256);
}

TEST_F(BatchSizing, ASmallCardSpillsAndLabelsKeepNoCache) {
  const ServingPlan spilling = plan(work_of(2000, 100, 28), 32 * kGiB, 2 * kGiB);
  EXPECT_EQ(spilling.pool_layers, 3);
  EXPECT_EQ(spilling.ram_pool_bytes(), spilling.cache.bytes(spilling.pool));
  Workload labels = work_of(2000, 100, 1);
  labels.label_rows = 1;
  EXPECT_EQ(plan(labels, 2 * kGiB).pool_layers, 1);
}

}  // namespace
}  // namespace headrace
