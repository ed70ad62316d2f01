#include "train/trainer.h"

#include <cmath>

#include "base/sizes.h"
#include "device/simulated_device.h"
#include "plan/slots.h"
#include "tensors/tiny_model.h"

namespace headrace {
namespace {

constexpr int64_t kLongest = 60;
constexpr int64_t kExamples = 9;

Batch random_batch(uint64_t seed, int64_t length = 0) {
  Dice dice(seed);
  Batch batch(kExamples);
  for (Example& example : batch) {
    for (int64_t left = length > 0 ? length : dice.between(2, kLongest); left > 0; --left) {
      example.ids.push_back(static_cast<int32_t>(dice.between(0, 300)));
      example.labels.push_back(left == 1 || dice.flip() ? example.ids.back() : kIgnoredLabel);
    }
  }
  return batch;
}

// A trainer with all that it needs.
struct Session {
  Session(const Model& model, Plan chosen, std::unique_ptr<Device> on = open_device("cpu"))
      : plan(std::move(chosen)),
        device(std::move(on)),
        trainer(model, plan, {*device, ram, vram, folder.path()},
                {.weight_decay = 0.1, .clip = 1}) {}

  // The losses and norms of three steps with an evaluation between them, and then the export.
  std::pair<std::vector<double>, std::string> outcome() {
    std::vector<double> figures;
    for (uint64_t step = 0; step < 3; ++step) {
      const StepResult result = trainer.step(random_batch(step), 1e-2);
      figures.insert(figures.end(), {result.loss.sum, result.gradient_norm});
      if (step == 1) figures.push_back(trainer.evaluate(random_batch(9)).sum);
    }
    trainer.export_weights(folder.path());
    std::ifstream file(folder.path() / "model.safetensors", std::ios::binary);
    return {figures, {std::istreambuf_iterator<char>(file), {}}};
  }

  TempFolder folder;
  Plan plan;
  std::unique_ptr<Device> device;
  Budget ram{"RAM", kGiB};
  Budget vram{"VRAM", kGiB};
  Trainer trainer;
};

class TrainerTest : public testing::TestWithParam<const char*> {
 protected:
  Plan resident(DType precision, int64_t micro_batch_tokens) const {
    return make_plan(model_, {precision, kExamples * kLongest, 2, micro_batch_tokens}, {},
                     {.ram_bytes = kGiB});
  }

  // Any entry anywhere, some stages recomputed, and few slots.
  Plan scattered(DType precision, bool simulated, Dice& dice) const {
    Plan plan = resident(precision, 150);
    plan.recomputed_stages = static_cast<int32_t>(dice.between(0, model_.stage_count() - 1));
    plan.layout = make_layout(model_, plan.shape, plan.recomputed_stages);
    for (Entry& entry : plan.layout.entries) {
      if (entry.home != Home::kSource) {
        entry.home = static_cast<Home>(dice.between(simulated ? 0 : 1, 2));
      }
    }
    const std::array schedules = {
        parameter_schedule(plan.layout, Task::Kind::kLoad),
        pass_schedule(model_, plan.layout, {.backward = true, .update = true})};
    plan.slots = size_slots(plan.layout.entries, schedules, !simulated, dice.between(1, 3));
    return plan;
  }

  // Every parameter's gradient of the mean loss, end to end.
  Tensor gradient_of(const Batch& batch, int64_t micro_batch_tokens,
                     int64_t head_chunk_rows) const {
    Plan plan = resident(DType::kF32, micro_batch_tokens);
    plan.head_chunk_rows = head_chunk_rows;
    Session session(model_, plan);
    session.trainer.step(batch, 0);
    Tensor all = at::empty({model_.parameter_count()});
    int64_t at = 0;
    for (ParameterId id = 0; id < std::ssize(model_.parameters); ++id) {
      const Tensor gradient = session.trainer.pending_gradient(id).flatten();
      all.narrow(0, std::exchange(at, at + gradient.numel()), gradient.numel()).copy_(gradient);
    }
    return all;
  }

  TempFolder folder_;
  Model model_ = make_tiny_model(GetParam(), folder_);
};

INSTANTIATE_TEST_SUITE_P(Families, TrainerTest, testing::ValuesIn(kTinyConfigs),
                         [](const auto& config) {
                           return build_model(Config::parse(config.param, "config")).family;
                         });

double relative_error(const Tensor& actual, const Tensor& expected) {
  return actual.sub(expected).abs().max().item<double>() / expected.abs().max().item<double>();
}

TEST_P(TrainerTest, AnyMicroBatchSplitGivesTheSameGradient) {
  const Batch batch = random_batch(0);
  const Tensor whole = gradient_of(batch, kExamples * kLongest, 512);
  for (const int64_t tokens : {60, 77, 130, 250}) {
    EXPECT_LT(relative_error(gradient_of(batch, tokens, tokens / 9), whole), 1e-5) << tokens;
  }
}

TEST_P(TrainerTest, PackedEqualsUnpacked) {
  const Batch batch = random_batch(1);
  const Tensor packed = gradient_of(batch, kExamples * kLongest, 512);
  const Tensor sum = packed.new_zeros(packed.sizes());
  int64_t labels = 0;
  for (const Example& example : batch) {
    const auto own = std::count_if(example.labels.begin() + 1, example.labels.end(),
                                   [](int32_t id) { return id != kIgnoredLabel; });
    sum.add_(gradient_of({example}, kLongest, 512), own);
    labels += own;
  }
  EXPECT_LT(relative_error(packed, sum.div_(labels)), 1e-5);
}

TEST_P(TrainerTest, RamDiskAndTheSimulatedDeviceGiveTheSameBits) {
  Dice dice(0);
  for (const DType precision : {DType::kBF16, DType::kF32}) {
    const auto expected = Session(model_, resident(precision, 150)).outcome();
    ASSERT_TRUE(std::isfinite(expected.first.back()));
    for (uint64_t trial = 0; trial < 8; ++trial) {
      const bool simulated = trial % 2 == 1;
      std::unique_ptr<Device> device = open_device("cpu");
      if (simulated) {
        device = std::make_unique<SimulatedDevice>(SimulatedDevice::Options{.seed = trial});
      }
      Session session(model_, scattered(precision, simulated, dice), std::move(device));
      const auto [figures, weights] = session.outcome();
      EXPECT_EQ(figures, expected.first) << "trial " << trial;
      EXPECT_TRUE(weights == expected.second) << "trial " << trial;
      EXPECT_GT(session.trainer.counters().disk_write_bytes, 0);
      EXPECT_EQ(session.trainer.counters().upload_bytes > 0, simulated);
    }
  }
}

TEST_P(TrainerTest, TemporariesStayInsideThePlan) {
  for (const DType precision : {DType::kBF16, DType::kF32}) {
    constexpr int64_t kLength = 500;
    Plan plan = make_plan(model_, {precision, kExamples * kLength, kLength, kExamples * kLength},
                          {}, {.ram_bytes = kGiB});
    plan.recomputed_stages = model_.stage_count() - 1;
    plan.layout = make_layout(model_, plan.shape, plan.recomputed_stages);
    Session session(model_, plan);
    session.trainer.step(random_batch(0, kLength), 1e-3);
    EXPECT_LE(session.trainer.workspace_high_water_bytes(), plan.workspace_bytes);
    EXPECT_GT(session.trainer.workspace_high_water_bytes(), plan.workspace_bytes / 3);
  }
}

TEST_P(TrainerTest, AStepThatIsNotFiniteIsSkipped) {
  Session session(model_, resident(DType::kBF16, 150));
  EXPECT_FALSE(session.trainer.step(random_batch(0), 1e30).skipped);
  EXPECT_TRUE(session.trainer.step(random_batch(1), 1e-3).skipped);
  session.trainer.export_weights(session.folder.path());
  session.folder.write("config.json", GetParam());
  // Loading refuses weights that are not finite.
  const Model exported = open_model(session.folder.path());
  EXPECT_NO_THROW(
      Session(exported, make_plan(exported, {DType::kBF16, 2, 2}, {}, {.ram_bytes = kGiB})));
}

}  // namespace
}  // namespace headrace
