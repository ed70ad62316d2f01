#include "ops/kernel_choice.h"
#include "plan/training/overheads.h"
#include "support/tiny_media.h"

namespace headrace {
namespace {

using MediaTraining = MediaModels;
INSTANTIATE_TEST_SUITE_P(Families, MediaTraining, testing::ValuesIn(kMediaConfigs), media_family);

std::pair<std::vector<double>, Tensor> two_steps(Session& session, const Batch& batch) {
  std::vector<double> figures = session.step(batch);
  std::ranges::copy(session.step(batch), std::back_inserter(figures));
  return {figures, session.gradients()};
}

TEST_P(MediaTraining, AnyPlacementGivesTheSameBits) {
  Dice dice(0);
  for (const Tuning& tuning : kTunings) {
    const Model model = tuned(folder_, tuning);
    const Batch batch = random_media_batch(model, 0);
    const StepShape shape = shape_for(model, batch, DType::kBF16, 70);
    Session resident(model, resident_plan(model, shape));
    const auto [figures, gradients] = two_steps(resident, batch);
    ASSERT_GT(figures.back(), 0);
    ASSERT_NE(figures[2], figures[0]);
    for (const bool simulated : {false, true}) {
      Session session(model, scatter(model, shape, simulated, dice),
                      simulated ? make_simulated() : make_cpu_device());
      const auto [own_figures, own_gradients] = two_steps(session, batch);
      EXPECT_EQ(own_figures, figures);
      EXPECT_TRUE(own_gradients.equal(gradients));
    }
  }
}

// Short ones have no medium of some kind.
TEST_P(MediaTraining, AnyMicroBatchSplitGivesTheSameGradient) {
  const Model model = tuned(folder_, kAllTrained);
  const Batch batch = random_media_batch(model, 1);
  const auto gradient = [&](int64_t chunk_tokens) {
    Session session(model,
                    resident_plan(model, shape_for(model, batch, DType::kF32, chunk_tokens)));
    session.step(batch);
    return session.gradients();
  };
  const Tensor whole = gradient(2000);
  for (const int64_t tokens : {11, 130}) {
    EXPECT_LT(relative_error(gradient(tokens), whole), 1e-5) << tokens;
  }
}

TEST_P(MediaTraining, AFrozenEncoderTakesEachMediumOnceAndGivesWhatATrainedOneDoes) {
  const Model frozen = tuned(folder_, {.llm = Treatment::kTrained});
  const Model trained = tuned(folder_, kAllTrained);
  Batch batch = random_media_batch(frozen, 2);
  const StepShape shape = shape_for(frozen, batch, DType::kF32, 130);
  const double expected = Session(trained, resident_plan(trained, shape)).step(batch)[0];

  std::map<int64_t, int> loads;
  std::map<int64_t, int> once;
  for (Example& example : batch) {
    for (Medium& medium : example.media) {
      medium.content = nullptr;
      once[medium.number] = 1;
    }
  }
  Session session(frozen, resident_plan(frozen, shape));
  session.load_media = [&](int64_t number) {
    ++loads[number];
    return random_medium(frozen, number).content;
  };
  EXPECT_EQ(session.step(batch)[0], expected);
  session.step(batch);
  EXPECT_EQ(loads, once);
}

TEST_P(MediaTraining, ServingScoresAsTrainingDoes) {
  Batch batch = random_media_batch(model_, 3, kLongest);
  batch.resize(1);
  Example& example = batch[0];
  ASSERT_FALSE(example.media.empty());
  const int64_t first = example.media.back().end_token() + 1;
  example.labels = example.ids;
  std::fill_n(example.labels.begin(), first, kIgnoredLabel);
  const double loss =
      Session(model_, resident_plan(model_, shape_for(model_, batch, DType::kF32, 200)))
          .trainer.evaluate(batch)
          .sum;
  const Answer answer = Server(model_, {{DType::kF32}})
                            .answer({.prompt = example.ids,
                                     .max_tokens = 0,
                                     .logprobs = 0,
                                     .first_scored = first,
                                     .media = example.media});
  EXPECT_NEAR(-std::reduce(answer.logprobs.begin(), answer.logprobs.end(), 0.0), loss, 1e-5 * loss);
}

TEST_P(MediaTraining, TemporariesStayInsideThePlan) {
  for (const auto& [precision, references] :
       {std::pair{DType::kBF16, false}, {DType::kF32, false}, {DType::kBF16, true}}) {
    const KernelScope kernels(references ? nullptr : kernels_in_use());
    for (const Tuning& tuning : {kAllTrained, kProjectorAlone}) {
      const Model model = tuned(folder_, tuning);
      Batch batch = random_media_batch(model, 0, 400, 6);
      batch.resize(2);
      StepShape shape = shape_for(model, batch, precision, 128);
      shape.references = references;
      Plan plan = resident_plan(model, shape);
      for (size_t stage = 0; stage < plan.layout.stages.size(); ++stage) {
        recompute(plan.layout, stage);
      }
      Session session(model, plan);
      session.step(batch);
      EXPECT_LE(
          session.trainer.runtime().workspace().high_water_bytes(),
          std::max(workspace_bytes(model, plan.layout), host_workspace_bytes(model, plan.layout)));
    }
  }
}

}  // namespace
}  // namespace headrace
