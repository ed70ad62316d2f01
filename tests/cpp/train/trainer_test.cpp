#include "train/trainer.h"

#include <cmath>
#include <numbers>

#include "device/simulated_device.h"
#include "ops/kernel_choice.h"
#include "plan/training/overheads.h"
#include "support/session.h"
#include "train/fallback.h"
#include "train/recipe.h"

namespace headrace {
namespace {

// Each family, trained whole and through an adapter.
class TrainerTest : public testing::TestWithParam<std::tuple<const char*, bool>> {
 protected:
  Plan resident(const StateFormat& format, int64_t chunk_tokens = 150) const {
    return resident_plan(model_, {format, kExamples * kLongest, kLongest, chunk_tokens});
  }

  Session scattered(const StateFormat& format, bool simulated, Dice& dice,
                    const Origin& origin = {}, int64_t chunk_tokens = 150) const {
    Plan plan = scatter(model_, resident(format, chunk_tokens).layout.shape, simulated, dice);
    const SimulatedDevice::Options delays{.seed = static_cast<uint64_t>(dice.between(0, 99))};
    return {model_, std::move(plan),
            simulated ? std::make_unique<SimulatedDevice>(delays) : make_cpu_device(), origin};
  }

  // Every parameter's gradient of the mean loss, end to end.
  Tensor gradient_of(const Batch& batch, int64_t chunk_tokens) const {
    Session session(model_, resident({DType::kF32}, chunk_tokens));
    session.trainer.step(batch, 0);
    return session.gradients();
  }

  TempFolder folder_;
  Model model_ = [this] {
    Model model = make_tiny_model(std::get<0>(GetParam()), folder_);
    return std::get<1>(GetParam()) ? with_adapter(std::move(model)) : std::move(model);
  }();
};

INSTANTIATE_TEST_SUITE_P(
    Families, TrainerTest, testing::Combine(testing::ValuesIn(kTinyConfigs), testing::Bool()),
    [](const auto& config) {
      return build_model(Config::parse(std::get<0>(config.param), "config")).family +
             (std::get<1>(config.param) ? "_lora" : "");
    });

TEST_P(TrainerTest, AnyMicroBatchSplitGivesTheSameGradient) {
  // In one micro-batch, the head takes these in two chunks. Below their length, the MLP splits
  // them.
  Batch batch = random_batch(0, kLongest);
  for (Example& example : batch) example.labels = example.ids;
  const Tensor whole = gradient_of(batch, kExamples * kLongest);
  for (const int64_t tokens : {7, 31, 60, 130, 250}) {
    EXPECT_LT(relative_error(gradient_of(batch, tokens), whole), 1e-5) << tokens;
  }
}

TEST_P(TrainerTest, PackedEqualsUnpacked) {
  for (Adapter& adapter : model_.adapters) adapter.dropout = 0;  // It goes by a token's number.
  const Batch batch = random_batch(1);
  const Tensor packed = gradient_of(batch, kExamples * kLongest);
  const Tensor sum = packed.new_zeros(packed.sizes());
  int64_t labels = 0;
  for (const Example& example : batch) {
    const auto own = std::count_if(example.labels.begin() + 1, example.labels.end(),
                                   [](int32_t id) { return id != kIgnoredLabel; });
    sum.add_(gradient_of({example}, kLongest), own);
    labels += own;
  }
  EXPECT_LT(relative_error(packed, sum.div_(labels)), 1e-5);
}

TEST_P(TrainerTest, RamDiskAndTheSimulatedDeviceGiveTheSameBits) {
  Dice dice(0);
  for (const StateFormat& format : kFormats) {
    const int64_t chunk_tokens = format.moments == Moments::kBF16 ? 25 : 150;
    const Outcome expected = Session(model_, resident(format, chunk_tokens)).outcome();
    ASSERT_TRUE(std::isfinite(expected.first.back()));
    for (const bool simulated : {false, true}) {
      Session session = scattered(format, simulated, dice, {}, chunk_tokens);
      const auto [figures, weights] = session.outcome();
      EXPECT_EQ(figures, expected.first) << "simulated: " << simulated;
      EXPECT_TRUE(weights == expected.second) << "simulated: " << simulated;
      const Pager::Counters moved = session.trainer.runtime().pager().counters();
      EXPECT_GT(moved.disk_write_bytes, 0);
      EXPECT_EQ(moved.upload_bytes > 0, simulated);
    }
  }
}

TEST_P(TrainerTest, AStopAfterAnyActionLosesOnlyItsOwnPass) {
  Session unbroken(model_, resident({}));
  unbroken.actions_to_stop = 0;
  for (uint64_t stage = 0; stage < 4; ++stage) unbroken.advance(stage);
  const int64_t tasks = -unbroken.actions_to_stop;
  const Outcome expected = Session(model_, resident({})).outcome();
  Dice dice(1);
  int stops = 0;
  for (int trial = 0; trial < 12; ++trial) {
    Session session = scattered({}, trial % 4 == 3, dice);
    session.actions_to_stop = dice.between(1, tasks);
    EXPECT_TRUE(session.outcome() == expected) << "trial " << trial;
    stops += session.stops;
  }
  EXPECT_GE(stops, 10);
}

TEST_P(TrainerTest, ACheckpointIsTheSameUnderAnyPlacementAndGoesOnToTheSameBits) {
  Dice dice(2);
  for (const StateFormat& format : kFormats) {
    // The save is written behind the next stages, or else at once.
    const auto save = [&](Session& session, bool behind) {
      session.advance(0);
      session.trainer.begin_save(create_records(session.folder.path(), model_, format));
      if (!behind) session.trainer.finish_save();
      session.actions_to_stop = dice.between(0, 1) * dice.between(1, 60);
      return session.outcome(1);
    };
    Session first(model_, resident(format));
    const Outcome expected = save(first, false);
    Session second = scattered(format, dice.flip(), dice);
    EXPECT_TRUE(save(second, true) == expected);
    const Checkpoint checkpoint = second.finish_checkpoint(model_);
    EXPECT_EQ(checkpoint.manifest(), first.finish_checkpoint(model_).manifest());
    EXPECT_TRUE(
        scattered(format, dice.flip(), dice, {records_of(checkpoint, model_), 1}).outcome(1) ==
        expected);
  }
}

TEST_P(TrainerTest, TemporariesStayInsideThePlan) {
  constexpr int64_t kLength = 500;
  Batch batch = random_batch(0, kLength);
  for (Example& example : batch) example.labels = example.ids;
  for (const auto& [precision, references] :
       {std::pair{DType::kBF16, false}, {DType::kF32, false}, {DType::kBF16, true}}) {
    const KernelScope kernels(references ? nullptr : kernels_in_use());
    for (const int64_t chunk_tokens : {kExamples * kLength, int64_t{128}}) {
      Plan plan = resident_plan(model_, {.format = {precision},
                                         .step_tokens = kExamples * kLength,
                                         .longest_example = kLength,
                                         .chunk_tokens = chunk_tokens,
                                         .whole_head = chunk_tokens > kLength,
                                         .references = references,
                                         .halves_inputs = precision == DType::kF32});
      for (size_t stage = 0; stage < plan.layout.stages.size(); ++stage) {
        recompute(plan.layout, stage);
      }
      const int64_t planned =
          std::max(workspace_bytes(model_, plan.layout), host_workspace_bytes(model_, plan.layout));
      Session session(model_, plan);
      session.trainer.step(batch, 1e-3);
      session.trainer.settle();
      const int64_t used = session.trainer.runtime().workspace().high_water_bytes();
      EXPECT_LE(used, planned);
      EXPECT_GT(used, references ? 0 : planned / 3);
    }
  }
}

TEST_P(TrainerTest, AStepThatIsNotFiniteIsSkipped) {
  Session session(model_, resident({}));
  EXPECT_FALSE(session.trainer.step(random_batch(0), 1e30).skipped);
  EXPECT_TRUE(session.trainer.step(random_batch(1), 1e-3).skipped);
  session.trainer.export_weights(session.folder.path());
  Model exported = open_model(folder_.path());
  if (model_.adapters.empty()) {
    session.folder.write("config.json", std::get<0>(GetParam()));
    exported = open_model(session.folder.path());
  } else {
    session.folder.write(kAdapterConfigName, model_.adapters[0].config);
    add_stored_adapter(exported, session.folder.path());
  }
  // It refuses weights that are not finite.
  EXPECT_NO_THROW(checksum_weights(exported, [](double) {}));
}

TEST_P(TrainerTest, AFallbackUndoesStepsBitForBit) {
  Dice dice(3);
  for (const StateFormat& format : kFormats) {
    const Outcome expected = Session(model_, resident(format)).outcome();
    Session session = scattered(format, format.precision == DType::kF32, dice);
    TrainerFallback fallback(session.trainer, model_, session.folder.path());
    for (const bool from_source : {true, false}) {
      for (int64_t steps = dice.between(1, 2); steps > 0; --steps) session.step(random_batch(9));
      fallback.restore();
      if (!from_source) continue;
      session.advance(0);
      fallback.take();
    }
    const auto [figures, weights] = session.outcome(1);
    EXPECT_EQ(figures, std::vector(expected.first.begin() + 2, expected.first.end()));
    EXPECT_TRUE(weights == expected.second);
  }
}

TEST_P(TrainerTest, ObjectivesWithReferencesStartLevelAndGiveTheSameBitsUnderAnyPlacement) {
  for (Adapter& adapter : model_.adapters) adapter.dropout = 0;
  const StepShape shape{{}, kExamples * kLongest, kLongest, 70, false};
  Dice dice(4);
  for (const auto& [objective, first_loss] : {std::pair{"dpo", std::numbers::ln2}, {"kto", 0.5}}) {
    const auto losses = [&](Plan plan, std::unique_ptr<Device> device) {
      Session session(model_, std::move(plan), std::move(device), {}, objective);
      Batch batch = random_batch(0);
      batch.resize(kExamples - 1);
      const std::vector<double> references = session.trainer.log_probabilities(batch);
      for (size_t i = 0; i < batch.size(); ++i) {
        batch[i].reference = references[i];
        batch[i].mark = static_cast<double>(i % 2);
        batch[i].mismatch = std::make_shared<Example>(batch[i]);
      }
      std::vector<double> means(3);
      for (double& mean : means) mean = session.trainer.step(batch, 1e-3).loss.mean();
      return means;
    };
    const std::vector<double> expected = losses(resident_plan(model_, shape), make_cpu_device());
    EXPECT_DOUBLE_EQ(expected[0], first_loss);
    EXPECT_LT(expected[2], expected[1]);
    const bool simulated = (first_loss == 0.5) == std::get<1>(GetParam());
    EXPECT_EQ(losses(scatter(model_, shape, simulated, dice),
                     simulated ? std::make_unique<SimulatedDevice>(SimulatedDevice::Options())
                               : make_cpu_device()),
              expected);
  }
}

TEST(Checkpoint, FindsParametersByNameInAnyOrder) {
  const TempFolder folder;
  const Model model = make_tiny_model(kTinyConfigs[0], folder);
  Session session(model, resident_plan(model, {{}, kExamples * kLongest, kLongest, 70}));
  session.advance(0);
  session.trainer.begin_save(create_records(session.folder.path(), model, {}));
  const Checkpoint checkpoint = session.finish_checkpoint(model);
  Model reordered = open_model(folder.path());
  std::ranges::reverse(reordered.parameters);
  const std::vector<FileRange> expected = records_of(checkpoint, model);
  for (size_t id = expected.size(); const FileRange& range : records_of(checkpoint, reordered)) {
    EXPECT_EQ(range.offset, expected[--id].offset);
    EXPECT_EQ(range.checksums, expected[id].checksums);
  }
  const auto weights_of = [](const Model& own) {
    Json recipe;
    add_weights(recipe, own, checksum_weights(own, [](double) {}));
    return recipe["weights_by_name"];
  };
  EXPECT_EQ(weights_of(reordered), weights_of(model));
  reordered.parameters[0].name += ".other";
  EXPECT_THAT([&] { records_of(checkpoint, reordered); }, throws("not those of the model"));
}

}  // namespace
}  // namespace headrace
