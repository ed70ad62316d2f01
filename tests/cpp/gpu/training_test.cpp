#include <ATen/ops/empty.h>

#include "gpu/on_card.h"
#include "plan/hardware/profile.h"
#include "support/tiny_prequantised.h"

namespace headrace {
namespace {

using CudaTraining = OnCard;

Session on_cpu(const Model& model, const StateFormat& format, const Origin& origin = {}) {
  return {model, resident_plan(model, {format, kExamples * kLongest, kLongest, 150}),
          make_cpu_device(), origin};
}

void expect_close(const std::vector<double>& actual, const std::vector<double>& expected,
                  const StateFormat& format) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_NEAR(actual[i] / expected[i], 1, format.precision == DType::kF32 ? 1e-4 : 2e-2)
        << name_of(format.precision) << " " << name_of(format.moments) << ", figure " << i;
  }
}

TEST_F(CudaTraining, AnyPlacementGivesTheLossesAndNormsOfTheCpu) {
  Dice dice(0);
  const auto compare = [&](const char* config, const StateFormat& format) {
    SCOPED_TRACE(config);
    const TempFolder folder;
    const Model model = make_tiny_model(config, folder);
    Session actual = scattered(model, format, dice);
    Session expected = on_cpu(model, format);
    // After one update of Qwen3.5 or Gemma 4, even two builds for the CPU differ by more.
    const uint64_t steps = config == kTinyConfigs[3] || config == kTinyConfigs[4] ? 1 : 3;
    for (uint64_t seed = 0; seed < steps; ++seed) {
      Batch batch = random_batch(seed);
      batch.resize(config == kAlignedConfig ? 6 : 2);
      expect_close(actual.step(batch), expected.step(batch), format);
    }
  };
  for (const char* config : kTinyConfigs) compare(config, {DType::kF32});
  for (const StateFormat& format : kFormats) compare(kAlignedConfig, format);
}

TEST_F(CudaTraining, AnAdapterAndEachObjectiveGiveTheLossesAndNormsOfTheCpu) {
  Dice dice(2);
  const Model model = with_adapter(make_tiny_model(kAlignedConfig, folder_), tiny_lora(8));
  for (const auto& [precision, objective] :
       {std::pair{DType::kBF16, "sft"}, {DType::kF32, "dpo"}, {DType::kF32, "kto"}}) {
    const StepShape shape{{precision}, kExamples * kLongest, kLongest, 150, false};
    Session actual = scattered(model, {precision}, dice, {}, objective);
    Session expected(model, resident_plan(model, shape), make_cpu_device(), {}, objective);
    for (uint64_t seed = 0; seed < 2; ++seed) {
      Batch batch = random_batch(seed, 40);
      batch.resize(4);
      batch[0].mark = 1;
      for (Example& example : batch) example.mismatch = std::make_shared<Example>(example);
      expect_close(actual.step(batch), expected.step(batch), {precision});
    }
  }
}

TEST_F(CudaTraining, AnAdapterOverQuantisedWeightsGivesTheLossesAndNormsOfTheCpu) {
  Dice dice(3);
  make_tiny_model(kAlignedConfig, folder_);
  Batch batch = random_batch(0, 40);
  batch.resize(2);
  const auto compare = [&](Model frozen) {
    const Model model = with_adapter(std::move(frozen), tiny_lora(8));
    expect_close(scattered(model, {}, dice).step(batch), on_cpu(model, {}).step(batch), {});
  };
  compare(open_model(folder_.path(), WeightFormat::kFp6));
  compare(make_tiny_prequantised(kTinyPrequantised[2], folder_, 168));
}

TEST_F(CudaTraining, ItsCheckpointGoesOnOnTheCpuAndOnTheCard) {
  const Model model = make_tiny_model(kAlignedConfig, folder_);
  Dice dice(1);
  Session first = scattered(model, {}, dice);
  first.advance(0);
  first.trainer.begin_save(create_records(first.folder.path(), model, {}));
  const Outcome expected = first.outcome(1);
  const Origin origin{records_of(first.finish_checkpoint(model), model), 1};
  expect_close(on_cpu(model, {}, origin).outcome(1).first, expected.first, {});
  expect_close(scattered(model, {}, dice, origin).outcome(1).first, expected.first, {});
}

TEST_F(CudaTraining, TheBudgetIsACapAndPassingItIsOneMessage) {
  const std::unique_ptr<Device> device = open_device("cuda");
  const auto take = [&](int64_t bytes) {
    device->launch("take", [&] { at::empty({bytes}, at::dtype(at::kByte).device(card_)); });
  };
  {
    const auto claim = device->claim_workspace(200 * kMiB, device->reserved_bytes() + 256 * kMiB);
    take(200 * kMiB);
    EXPECT_THAT([&] { take(300 * kMiB); }, throws<Error>("cuda:0 is out of memory"));
    EXPECT_LE(device->peak_bytes(), device->reserved_bytes() + 256 * kMiB);
  }
  EXPECT_NO_THROW(take(300 * kMiB));
}

}  // namespace
}  // namespace headrace
