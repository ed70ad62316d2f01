#include <ATen/ops/empty.h>

#include "base/sizes.h"
#include "ops/kernel_choice.h"
#include "ops/optim/optimizer.h"
#include "ops/selfcheck/self_check.h"
#include "ops/workspace.h"
#include "support/basics.h"

namespace headrace {
namespace {

class EveryBuild : public testing::TestWithParam<const Kernels*> {};

INSTANTIATE_TEST_SUITE_P(Cpu, EveryBuild, testing::ValuesIn(cpu::supported_kernels()),
                         [](const auto& build) { return build.param->name; });

TEST_P(EveryBuild, AgreesWithTheReferences) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    const int64_t max_size = std::array{5, 40, 72, 150, 400}[seed % 5];
    EXPECT_EQ(find_kernel_mismatch(*GetParam(), {seed, max_size}), "") << "seed " << seed;
  }
}

// Updates far below a bf16 weight's last place must add up, as they do in fp32.
TEST_P(EveryBuild, Bf16WeightsCarryTheExactFp32Master) {
  constexpr int64_t kCount = 1001;
  const KernelScope scope(GetParam());
  const Tensor start = at::empty({kCount}).normal_();
  const Tensor gradient = at::empty({kCount}, at::kBFloat16).normal_();
  const auto train = [&](DType dtype) {
    std::vector<std::byte> bytes(StateFormat{dtype}.bytes(kCount));
    const AdamWState state = view_adamw_state(bytes, kCount, {dtype});
    const Tensor weights = at::empty({kCount}, scalar_type(dtype));
    load_weights(start, weights, state);
    for (int64_t step = 1; step <= 50; ++step) {
      adamw({.step = step, .learning_rate = 1e-5}, gradient.to(weights.dtype()), weights, state);
    }
    return master_weights(weights, state);
  };
  const Tensor master = train(DType::kBF16);
  EXPECT_TRUE(master.equal(train(DType::kF32)));
  EXPECT_NEAR(master.sub(start).abs().mean().item<double>(), 50e-5, 1e-5);
}

TEST_P(EveryBuild, Bf16WeightsFollowUpdatesFarBelowTheirLastPlaceOnAverage) {
  constexpr int64_t kCount = 1 << 18;
  const KernelScope scope(GetParam());
  for (const Moments moments : {Moments::kF32, Moments::kBF16, Moments::kByte}) {
    const StateFormat format{DType::kBF16, moments};
    std::vector<std::byte> bytes(format.bytes(kCount));
    const AdamWState state = view_adamw_state(bytes, kCount, format);
    const Tensor weights = at::empty({kCount}, at::kBFloat16);
    load_weights(weights.new_full({kCount}, 0.75), weights, state);
    adamw({.learning_rate = 1e-4}, weights.new_ones({kCount}), weights, state);
    EXPECT_NEAR(weights.mean(at::kDouble).item<double>(), 0.75 - 1e-4, 5e-6) << name_of(moments);
  }
}

// Each step takes a thousandth off the second moment. Rounding to nearest would undo that.
TEST_P(EveryBuild, LeanMomentsDecayAsExactOnesDoOnAverage) {
  constexpr int64_t kCount = 1 << 13;
  const KernelScope scope(GetParam());
  const Tensor gradient = at::empty({kCount}, at::kBFloat16).normal_();
  const auto second_moment = [&](Moments moments) {
    const StateFormat format{DType::kBF16, moments};
    std::vector<std::byte> bytes(format.bytes(kCount));
    const AdamWState state = view_adamw_state(bytes, kCount, format);
    const Tensor weights = gradient.new_zeros({kCount});
    for (int64_t step = 1; step <= 300; ++step) {
      adamw({.step = step, .noise = random_bits(0, step)}, gradient.mul(step == 1 ? 1 : 0), weights,
            state);
    }
    return read_moments(state).second.mean(at::kDouble).item<double>();
  };
  const double exact = second_moment(Moments::kF32);
  EXPECT_NEAR(second_moment(Moments::kBF16) / exact, 1, 0.01);
  EXPECT_NEAR(second_moment(Moments::kByte) / exact, 1, 0.03);
}

TEST(KernelChoice, TheFastestBuildPassesItsCheck) {
  EXPECT_EQ(choose_kernels(cpu::supported_kernels()).kernels, cpu::supported_kernels().front());
}

TEST(KernelChoice, ABuildThatComputesWronglyIsPassedOver) {
  const Kernels* portable = cpu::supported_kernels().back();
  Kernels broken = *portable;
  broken.rope = [](const Matrix&, const Matrix&, int64_t, bool) {};
  const KernelChoice choice = choose_kernels({&broken, portable});
  EXPECT_EQ(choice.kernels, portable);
  EXPECT_THAT(choice.warnings, testing::ElementsAre(testing::HasSubstr("of rope")));
}

TEST(Workspace, ReusesItsMemoryAndChargesTheBudget) {
  Budget budget("RAM", 3 * kMiB);
  Workspace workspace(budget);
  {
    const Workspace::Scope scope(workspace);
    for (int i = 0; i < 10; ++i) at::empty({2 * kMiB}, at::kByte);
    EXPECT_THAT([] { at::empty({4 * kMiB}, at::kByte); }, throws<Error>("RAM budget"));
  }
  at::empty({4 * kMiB}, at::kByte);
  EXPECT_EQ(budget.free_bytes(), kMiB);
}

}  // namespace
}  // namespace headrace
