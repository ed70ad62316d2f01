#include "fake_cuda/card.h"
#include "gpu/on_card.h"
#include "ops/selfcheck/gpu_kernels.h"

namespace headrace {
namespace {

TEST(WithoutNvcc, ACardRunsItsLibrariesAndTheReferencesWithNoWaitAndSaysSo) {
  std::unique_ptr<Device> card = open_device("cuda");
  EXPECT_THAT(card->warnings, testing::ElementsAre(testing::HasSubstr("no CUDA kernels")));
  EXPECT_EQ(gpu_kernels(card->torch_device()).tuned.count(), 2);
  const TempFolder folder;
  const Model model = make_tiny_model(kAlignedConfig, folder);
  const StepShape shape{{}, kExamples * kLongest, kLongest, 150};
  Dice dice(0);
  Session actual(model, scatter(model, shape, true, dice), std::move(card));
  Session expected(model, resident_plan(model, shape));
  for (uint64_t stage = 0; stage < 2; ++stage) {
    std::set<int64_t> waits_so_far;
    actual.on_action = [&](double) { waits_so_far.insert(fake_cuda::record().host_waits); };
    EXPECT_NEAR(actual.advance(stage)[1] / expected.advance(stage)[1], 1, 2e-2);
    EXPECT_EQ(waits_so_far.size(), 1);
  }
}

}  // namespace
}  // namespace headrace
