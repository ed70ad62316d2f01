// Mixtures of experts: the typed product, and that no placement changes a bit. The arithmetic of
// the families is compared with Transformers in tests/python.

#include "ops/kernel_choice.h"
#include "plan/serving/expert_cache.h"
#include "plan/training/sample.h"
#include "support/serving.h"
#include "support/session.h"

namespace headrace {
namespace {

// Each has several groups of experts.
constexpr std::array kExpertConfigs = {
    R"({"model_type": "gpt_oss", "vocab_size": 301, "hidden_size": 38, "intermediate_size": 45,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 10,
        "sliding_window": 9, "num_local_experts": 5, "num_experts_per_tok": 3,
        "swiglu_limit": 0.4})",
    R"({"model_type": "qwen3_moe", "vocab_size": 301, "hidden_size": 36, "intermediate_size": 150,
        "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1,
        "moe_intermediate_size": 21, "num_experts": 7, "num_experts_per_tok": 2,
        "mlp_only_layers": [1]})",
    R"({"model_type": "gpt_oss", "vocab_size": 301, "hidden_size": 32, "intermediate_size": 96,
        "num_hidden_layers": 1, "num_attention_heads": 8, "head_dim": 6, "num_local_experts": 5,
        "num_experts_per_tok": 1, "quantization_config": {"quant_method": "mxfp4"}})",
};

Tensor seeded_matrix(Dice& dice, int64_t rows, int64_t cols) {
  Tensor matrix = at::empty({rows, cols}, at::kFloat);
  for (float& value : std::span(matrix.data_ptr<float>(), matrix.numel())) {
    value = static_cast<float>(dice.between(-1000, 1000)) * 1e-3F;
  }
  return matrix;
}

TEST(TypedProduct, EqualsItsDefinitionItemByItem) {
  for (uint64_t seed = 0; seed < 24; ++seed) {
    Dice dice(seed);
    const KernelScope kernels(seed % 3 == 0 ? nullptr : kernels_in_use());
    const int64_t in = dice.between(1, 40);
    const int64_t out = dice.between(1, 40);
    std::vector<int32_t> types(dice.between(1, 30));
    for (int32_t& type : types) type = static_cast<int32_t>(dice.between(0, 5));
    const SortedItems sorted = sort_by_type(types, 6);
    const int64_t items = std::ssize(types);
    // As on a graph's edges, one type may meet a row several times.
    const auto some_rows = [&] {
      std::vector<int64_t> rows(items);
      for (int64_t& row : rows) row = dice.between(0, items / 2);
      return dice.flip() ? to_tensor(rows, c10::kCPU) : Tensor();
    };
    const RowMap map{some_rows(), some_rows(),
                     dice.flip() ? seeded_matrix(dice, 1, items)[0] : Tensor()};
    const Tensor matrices = seeded_matrix(dice, 6 * out, in).view({6, out, in});
    const Tensor biases = seeded_matrix(dice, 6, out);
    const Tensor x = seeded_matrix(dice, items, in);
    const Tensor d_y = seeded_matrix(dice, items, out);
    const auto zeros = [&] {
      return std::array{d_y.mul(0), x.mul(0), x.new_zeros({items}), matrices.mul(0), biases.mul(0)};
    };

    const std::array actual = zeros();
    std::array<std::array<GradientSink, 2>, 6> sinks;
    for (int type = 0; type < 6; ++type) sinks[type] = {{{actual[3][type]}, {actual[4][type]}}};
    const TypedWeights weights = [&](int32_t type) {
      return Affine{{matrices[type], false, &sinks[type].front()},
                    {biases[type], false, &sinks[type].back()}};
    };
    typed_product(x, sorted.segments, map, weights, actual[0]);
    typed_product_backward(x, sorted.segments, map, weights, d_y, actual[1], actual[2]);

    const std::array expected = zeros();
    for (int64_t i = 0; i < items; ++i) {
      const int32_t type = types[sorted.order[i]];
      const int64_t from = map.gather.defined() ? map.gather[i].item<int64_t>() : i;
      const int64_t to = map.scatter.defined() ? map.scatter[i].item<int64_t>() : i;
      const double scale = map.scales.defined() ? map.scales[i].item<double>() : 1;
      const Tensor product = matrices[type].mv(x[from]).add(biases[type]);
      expected[0][to].add_(product, scale);
      expected[1][from].add_(matrices[type].t().mv(d_y[to]), scale);
      if (map.scales.defined()) expected[2][i].copy_(product.dot(d_y[to]));
      expected[3][type].add_(d_y[to].outer(x[from]), scale);
      expected[4][type].add_(d_y[to], scale);
    }
    for (size_t i = 0; i < actual.size(); ++i) {
      EXPECT_TRUE(actual[i].allclose(expected[i], 1e-4, 1e-4)) << seed << ", result " << i;
    }
  }
}

TEST(TypedProduct, RefusesARowOrATypeThatIsNotThere) {
  const Tensor x = at::empty({2, 3});
  EXPECT_THAT(
      [&] { move_rows(x, {.gather = to_tensor(std::array<int64_t, 2>{0, 2}, c10::kCPU)}, x); },
      throws<Error>("one of 2 rows"));
  EXPECT_THAT([] { sort_by_type(std::array{0, 3}, 3); }, throws<Error>("3 is not one of 3 types"));
}

class Experts : public testing::TestWithParam<const char*> {
 protected:
  TempFolder folder_;
  Model model_ = make_tiny_model(GetParam(), folder_);
};

INSTANTIATE_TEST_SUITE_P(Families, Experts, testing::ValuesIn(kExpertConfigs), [](const auto& own) {
  const Model model = build_model(Config::parse(own.param, "config"));
  return model.family + (model.has_quantised() ? "_mxfp4" : "");
});

TEST_P(Experts, TrainToTheSameBitsWhereverTheyAre) {
  Dice dice(0);
  for (const bool adapts : {false, true}) {
    if (!adapts && model_.has_quantised()) continue;
    if (adapts) model_ = with_adapter(std::move(model_));
    // With the adapter, an example is longer than a chunk.
    const StepShape shape{kFormats[adapts ? 1 : 0], kExamples * kLongest, kLongest,
                          adapts ? 40 : 150};
    const Outcome expected = Session(model_, resident_plan(model_, shape)).outcome();
    ASSERT_TRUE(std::isfinite(expected.first.back()));
    for (const bool simulated : {false, true}) {
      const auto [figures, weights] = Session(model_, scatter(model_, shape, simulated, dice),
                                              simulated ? make_simulated() : make_cpu_device())
                                          .outcome();
      EXPECT_EQ(figures, expected.first);
      EXPECT_TRUE(weights == expected.second);
    }
  }
}

TEST_P(Experts, AnswerWithTheSameBitsInAnyBatchAndFromAnyPlace) {
  const std::vector<Request> requests = {random_request(0, 1), random_request(1, 45),
                                         random_request(2, 5), random_request(3, 19)};
  for (const DType precision : {DType::kBF16, DType::kF32}) {
    Server alone(model_, {{precision}});
    std::vector<Answer> expected(requests.size());
    std::ranges::transform(requests, expected.begin(), std::bind_front(&Server::answer, &alone));
    // So few tokens that a step's experts take several rounds.
    ServingJob job{.precision = precision, .step_tokens = 8};
    EXPECT_EQ(Server(model_, {job}).answer_all(requests), expected);
    EXPECT_EQ(Server(model_, {.job = {precision}, .streams = true}).answer_all(requests), expected);
    job.host_rows = precision == DType::kF32 ? 3 : 0;
    EXPECT_EQ(Server(model_, {.job = job, .streams = true}, make_simulated()).answer_all(requests),
              expected);
  }
}

// Steps of one token, with experts in their file and the rest where the device computes.
struct OneByOne {
  OneByOne(const Model& model, std::unique_ptr<Device> on, int64_t cached, int64_t host_rows = 0)
      : device(std::move(on)),
        plan([&] {
          ServingPlan own =
              plan_for(model, *device, {{.precision = DType::kF32, .host_rows = host_rows}});
          const Hardware hardware = describe_machine(*device, ".");
          std::vector<Home> homes;
          for (ParameterId id = 0; id < std::ssize(model.parameters); ++id) {
            const Home near = hardware.shares_memory() ? Home::kRam : Home::kDevice;
            const bool of_mlp = model.parameters[id].name.find("layers.1.mlp") != std::string::npos;
            const Home dense = of_mlp ? Home::kRam : near;
            homes.push_back(own.roles[id].is_expert ? Home::kFile : dense);
          }
          own.place_weights(model, hardware, homes, 1);
          own.cached_experts = {hardware.shares_memory() ? cached : count_experts(own), cached};
          own.slots = slots_with_experts(own, hardware.shares_memory());
          return own;
        }()),
        runtime(model, plan, plan.slots, plan.workspace_bytes, {*device, ram, ram, "."}),
        runner(plan, loaded(), std::bind_front(&Resources::allocate, runtime.resources())) {}

  ModelRuntime& loaded() {
    runtime.load([](ParameterId) { return true; }, false);
    return runtime;
  }

  std::vector<float> step(int64_t id) {
    const std::array<int32_t, 1> blocks{};
    StepRows rows(plan.cache);
    rows.add_token(static_cast<TokenId>(id), 0, true, std::nullopt);
    rows.runs[0] = {{blocks, 0, 1}};
    const std::span logits = runner.run(rows, {&pool, 1}, [](const CachePlace&) {});
    return {logits.begin(), logits.end()};
  }

  int64_t count(const char* figure) const { return runner.statistics().at(figure); }

  std::unique_ptr<Device> device;
  ServingPlan plan;
  Budget ram{"RAM", kGiB};
  BlockPool pool{plan.cache.groups[0], 1, map_host_memory(plan.cache.block_bytes())};
  ModelRuntime runtime;
  ModelRunner runner;
};

// Two layers of 24, of which a token takes two each, around a dense one.
constexpr const char* kManyExperts =
    R"({"model_type": "qwen3_moe", "vocab_size": 301, "hidden_size": 32, "intermediate_size": 301,
        "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1,
        "moe_intermediate_size": 80, "num_experts": 24, "num_experts_per_tok": 2,
        "mlp_only_layers": [1]})";
constexpr int64_t kExpertBytes = int64_t{3} * 32 * 80 * 4;

TEST(ExpertCache, ReadsOnlyWhatIsRoutedToOrForeseenAndKeepsTheHotOnes) {
  const TempFolder folder;
  const Model model = make_tiny_model(kManyExperts, folder);
  OneByOne decoder(model, make_cpu_device(), 7);
  const Pager& pager = decoder.runtime.pager();
  const int64_t loaded_bytes = pager.counters().disk_read_bytes;
  const std::vector<float> first = decoder.step(5);
  EXPECT_EQ(decoder.count("expert_reads"), 4);
  const auto in_vain = [&] {
    return decoder.count("experts_read_ahead") - decoder.count("experts_foreseen");
  };
  EXPECT_THAT(
      pager.counters().disk_read_bytes - loaded_bytes,
      testing::AllOf(testing::Ge(4 * kExpertBytes), testing::Le((4 + in_vain()) * kExpertBytes)));
  for (int i = 0; i < 30; ++i) decoder.step(5);
  EXPECT_EQ(decoder.count("expert_reads"), 4);

  // Many more pass through than there are slots, which would leave nothing of an LRU cache.
  for (int64_t id = 10; id < 22; ++id) decoder.step(id);
  const int64_t reads = decoder.count("expert_reads");
  EXPECT_GT(reads, 4 + 2 * 7);
  EXPECT_EQ(decoder.step(5), first);
  EXPECT_EQ(decoder.count("expert_reads"), reads);
  EXPECT_EQ(decoder.count("expert_hits"), int64_t{44} * 4 - reads);
  // An expert may have lost only some of its matrices.
  EXPECT_LE(pager.counters().disk_read_bytes - loaded_bytes, (reads + in_vain()) * kExpertBytes);
}

TEST(ExpertCache, ReadingAheadChangesNoBitAndAGoodGuessIsUsed) {
  const TempFolder folder;
  const Model model = make_tiny_model(kManyExperts, folder);
  OneByOne roomy(model, make_cpu_device(), 48);
  OneByOne tight(model, make_cpu_device(), 8);
  OneByOne least(model, make_cpu_device(), 1);
  for (int64_t id = 0; id < 40; ++id) {
    const std::vector<float> expected = least.step(id);
    ASSERT_EQ(roomy.step(id), expected);
    ASSERT_EQ(tight.step(id), expected);
  }
  EXPECT_GT(tight.count("experts_foreseen"), 0);
  EXPECT_GE(tight.count("experts_read_ahead"), tight.count("experts_foreseen"));
}

TEST(ExpertCache, TheHostComputesWhatIsInRamUntilItIsHotEnoughForTheDevice) {
  const TempFolder folder;
  const Model model = make_tiny_model(kManyExperts, folder);
  const std::vector<float> expected = OneByOne(model, make_cpu_device(), 1).step(5);
  OneByOne moving(model, make_simulated(), 8);
  EXPECT_EQ(moving.step(5), expected);
  EXPECT_EQ(moving.count("expert_uploads"), 4);
  EXPECT_EQ(moving.count("experts_on_host") + moving.count("layers_on_host"), 0);

  OneByOne sharing(model, make_simulated(), 8, 1);
  const Pager& pager = sharing.runtime.pager();
  EXPECT_EQ(sharing.step(5), expected);
  EXPECT_EQ(sharing.count("experts_on_host"), 4);
  EXPECT_EQ(sharing.count("layers_on_host"), 1);
  const int64_t uploaded_bytes = pager.counters().upload_bytes;
  for (int i = 0; i < 3; ++i) EXPECT_EQ(sharing.step(5), expected);
  EXPECT_EQ(sharing.count("experts_on_host"), 4);
  EXPECT_EQ(sharing.count("layers_on_host"), 4);
  EXPECT_EQ(pager.counters().upload_bytes - uploaded_bytes, 4 * kExpertBytes);
}

TEST(ExpertPlan, MemoryFollowsAGroupAndASampleGivesTheWholeModelsFigures) {
  const auto with_experts = [](int count) {
    return build_model(Config::parse(
        fmt::format(R"({{"model_type": "qwen3_moe", "vocab_size": 4000, "hidden_size": 1024,
            "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 8,
            "moe_intermediate_size": 512, "num_experts": {}}})",
                    count),
        "config"));
  };
  const Model model = with_experts(250);
  ASSERT_LT(sampled_experts(model), 125);
  const Job job{{}, 1024, DataShape::uniform(100, 512), {}, 512, Overflow::kRecompute};
  const Budgets budgets{2 * kGiB, 0, 100 * kGiB};
  const Plan few = smallest_plan(with_experts(8), job, {}, budgets);
  EXPECT_EQ(smallest_plan(model, job, {}, budgets).workspace_bytes / kMiB,
            few.workspace_bytes / kMiB);

  const Plan plan = find_plan(model, job, {}, budgets).value_or(Plan());
  ASSERT_NE(plan.sample, nullptr);
  const Footprint whole = footprint_of(plan.layout.entries, plan.slots);
  EXPECT_EQ(whole.ram_bytes, plan.store.ram_bytes);
  EXPECT_EQ(whole.disk_bytes, plan.store.disk_bytes);
  const Prediction exact = replay_step(model, plan.layout, plan.slots, job, {});
  EXPECT_NEAR(plan.prediction.step_seconds / exact.step_seconds, 1, 0.05);
  EXPECT_NEAR(plan.prediction.compute_seconds / exact.compute_seconds, 1, 0.01);
}

}  // namespace
}  // namespace headrace
