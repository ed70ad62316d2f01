#include "ops/kernel_choice.h"
#include "support/serving.h"
#include "support/session.h"
#include "support/tiny_prequantised.h"

namespace headrace {
namespace {

TEST(Prequantised, NeitherThePlaceOfTheWeightsNorTheBatchChangesABit) {
  const std::vector<Request> requests = {random_request(0, 130, 2), random_request(1, 1, 4),
                                         random_request(2, 9, 3)};
  for (const char* settings : kTinyPrequantised) {
    const TempFolder folder;
    const Model model = make_tiny_prequantised(settings, folder);
    for (const Kernels* kernels : {default_kernels().kernels, cpu::supported_kernels().back()}) {
      const KernelScope scope(kernels);
      Server resident(model, {});
      Server streaming(model, {.streams = true});
      const ServingPlan& plan = streaming.plan;
      for (size_t id = 0; id < plan.parameters.size(); ++id) {
        EXPECT_FALSE(plan.roles[id].is_multiplied &&
                     plan.entries[plan.parameters[id].weights].home == Home::kDisk);
      }
      const std::vector<Answer> together = streaming.answer_all(requests);
      for (size_t i = 0; i < requests.size(); ++i) {
        EXPECT_EQ(resident.answer(requests[i]), together[i]) << settings << kernels->name;
      }
    }
    EXPECT_EQ(Server(model, {.streams = true}, make_simulated()).answer_all(requests),
              Server(model, {}).answer_all(requests));
  }
}

TEST(Prequantised, AnAdapterTrainsToTheSameBitsWhereverTheyLie) {
  const StepShape shape{{}, kExamples * kLongest, kLongest, 150};
  const Batch batch = random_batch(0, 40);
  for (const char* settings : kTinyPrequantised) {
    const TempFolder folder;
    const Model model = with_adapter(make_tiny_prequantised(settings, folder));
    Plan in_place = resident_plan(model, shape);
    for (ParameterId id = 0; id < std::ssize(model.own()); ++id) {
      if (!model.parameters[id].can_stay_in_file(DType::kBF16)) continue;
      in_place.layout.entries[in_place.layout.parameters[id].weights].home = Home::kFile;
    }
    in_place.slots = SlotSizer(in_place.layout, true).size(in_place.layout, {});
    EXPECT_EQ(Session(model, in_place).step(batch),
              Session(model, resident_plan(model, shape)).step(batch))
        << settings;
  }
}

}  // namespace
}  // namespace headrace
