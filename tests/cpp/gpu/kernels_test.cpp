#include <ATen/ops/empty.h>

#include "gpu/on_card.h"
#include "kernels/cuda/kernels.h"
#include "ops/attention/attention.h"
#include "ops/linear/linear.h"
#include "ops/nn/activation.h"
#include "ops/nn/norm.h"
#include "ops/optim/optimizer.h"
#include "ops/selfcheck/gpu_kernels.h"

namespace headrace {
namespace {

using CudaKernels = OnCard;

TEST_F(CudaKernels, NoneFallsBack) {
  EXPECT_THAT(open_device("cuda")->warnings, testing::IsEmpty());
}

TEST_F(CudaKernels, AgreeWithTheReferences) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    const SelfCheck check{seed, std::array{5, 40, 72, 150, 400}[seed % 5], seed % 2 == 0 ? 1 : 8};
    for (const KernelStatus& status :
         choose_gpu_kernels(card_, cuda::built_kernels(), {&check, 1}).statuses) {
      EXPECT_EQ(status.status, "ok") << "seed " << seed << ": " << status.mismatch;
    }
  }
}

TEST_F(CudaKernels, OnlyTheOperationThatIsWrongFallsBack) {
  Kernels broken = *cuda::built_kernels();
  broken.rope = [](const Matrix&, const Matrix&, int64_t, bool) {};
  broken.activate = [](const ActivationArgs&) { throw DeviceError("no kernel image"); };
  const SelfCheck check{.max_size = 9};
  const GpuKernels kernels = choose_gpu_kernels(card_, &broken, {&check, 1});
  EXPECT_EQ(kernels.tuned.count(), kOperationCount - 3);
  const auto mismatch = [&](Operation operation) {
    return kernels.statuses[static_cast<size_t>(operation)].mismatch;
  };
  EXPECT_THAT(mismatch(Operation::kRope), testing::HasSubstr("of rope"));
  EXPECT_THAT(mismatch(Operation::kGelu), testing::HasSubstr("no kernel image"));
}

TEST_F(CudaKernels, ATensorOnTheWrongDeviceIsCaught) {
  const Tensor x = at::empty({4, 8}, card_).zero_();
  const Affine on_host{{at::empty({8}).zero_()}};
  EXPECT_THAT([&] { norm(x, on_host, {1e-6F}); }, throws<Error>("got one on cpu"));
  EXPECT_THAT([&] { linear(x, {{at::empty({8, 8})}}, x); }, throws<Error>("got one on cpu"));
}

// So a checkpoint means the same, whichever side updates it.
TEST_F(CudaKernels, AdamWStoresTheBitsThatTheCpuDoes) {
  constexpr int64_t kCount = 3001;
  const Tensor source = at::empty({kCount}).normal_();
  for (const StateFormat& format : kFormats) {
    const auto stored = [&](c10::Device device) {
      const Tensor bytes =
          at::empty({format.bytes(kCount)}, at::dtype(at::kByte).device(device)).zero_();
      const AdamWState state = view_adamw_state(
          {static_cast<std::byte*>(bytes.data_ptr()), bytes.nbytes()}, kCount, format, device);
      const Tensor gradient = source.flip(0).to(device, scalar_type(format.precision));
      const Tensor weights = gradient.clone();
      load_weights(source.to(device), weights, state);
      for (int64_t step = 1; step <= 3; ++step) {
        adamw({step, 1e-3, 0.1, 0.5, random_bits(0, step)}, gradient, weights, state);
      }
      return std::pair(weights.cpu(), bytes.cpu());
    };
    const auto [weights, bytes] = stored(card_);
    EXPECT_TRUE(weights.equal(stored(c10::kCPU).first)) << name_of(format.moments);
    EXPECT_TRUE(bytes.equal(stored(c10::kCPU).second)) << name_of(format.moments);
  }
}

TEST_F(CudaKernels, FlashAttentionTakesMoreSequencesThanOneCallDoes) {
  std::vector<int64_t> starts{0};
  Dice dice(0);
  // The last group has sequences of one token alone.
  for (int64_t i = 0; i < 2 * Sequences::kMaxGroup + 3; ++i) {
    starts.push_back(starts.back() + (i < 2 * Sequences::kMaxGroup ? dice.between(1, 5) : 1));
  }
  const Tensor values = at::empty({starts.back(), 32}, at::kBFloat16).normal_();
  const auto results = [&](c10::Device device) {
    const Qkv qkv = split_qkv(values.to(device), 16);
    const Attended attended{new_rows(qkv.q, 16), new_rows(qkv.q, 2, DType::kF32)};
    const Tensor gradients = new_rows(qkv.q, 32);
    const Sequences sequences(starts, device);
    attention({8}, sequences, qkv, attended);
    attention_backward({8}, sequences, qkv, attended, qkv.q, split_qkv(gradients, 16));
    return std::pair(attended.out.cpu(), gradients.cpu());
  };
  const auto [out, gradients] = results(card_);
  EXPECT_TRUE(out.allclose(results(c10::kCPU).first, 0.02, 0.02));
  EXPECT_TRUE(gradients.allclose(results(c10::kCPU).second, 0.05, 0.1));
}

// Few rows, far apart, so that their places pass 2^31 though little memory is touched.
TEST_F(CudaKernels, ReachValuesPastTwoToThe31) {
  constexpr int64_t kStride = (int64_t{1} << 30) + 8;
  const Tensor values = at::empty({3, 64}, at::kBFloat16).normal_();
  const Tensor x = at::empty({2 * kStride + 64}, values.options().device(card_))
                       .as_strided({3, 64}, {kStride, 1});
  x.copy_(values);
  const auto agree = [](const Tensor& actual, const Tensor& expected) {
    return actual.cpu().allclose(expected, 0.02, 0.02);
  };
  EXPECT_TRUE(agree(activate(Activation::kSwiGlu, x), activate(Activation::kSwiGlu, values)));
  EXPECT_TRUE(
      agree(norm(x, {{values[0].to(card_)}}, {1e-6F}), norm(values, {{values[0]}}, {1e-6F})));
}

}  // namespace
}  // namespace headrace
