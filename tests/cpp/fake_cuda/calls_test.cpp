// What only the fake CUDA can see: the calls that reach the runtime.

#include <c10/util/ScopeExit.h>

#include <cstring>

#include "device/cuda_driver.h"
#include "fake_cuda/card.h"
#include "gpu/on_card.h"
#include "plan/hardware/profile.h"

namespace headrace {
namespace {

using CudaCalls = OnCard;

auto with_setting(const char* name, const char* value) {
  setenv(name, value, 1);
  return c10::make_scope_exit([name] { unsetenv(name); });
}

// Compute need not wait for a copy that has ended, so a slow host needs a slower link to show that.
TEST_F(CudaCalls, APassUsesThreeStreamsAndLockedMemoryAndNeverWaitsForCompute) {
  Dice dice(0);
  for (const char* config : {kAlignedConfig, kTinyConfigs[2]}) {
    const TempFolder folder;
    const Model model = make_tiny_model(config, folder);
    fake_cuda::Record& record = fake_cuda::record();
    std::set<int64_t> waits_so_far;
    for (const char* microseconds : {"1000", "6000", "36000"}) {
      const auto slow_link = with_setting("FAKE_CUDA_COPY_MICROSECONDS", microseconds);
      record = {};
      waits_so_far.clear();
      Session session = scattered(model, {}, dice);
      EXPECT_EQ(record.locked_bytes,
                footprint_of(session.plan.layout.entries, session.plan.slots).ram_bytes);
      session.advance(0);
      session.on_action = [&](double) { waits_so_far.insert(record.host_waits); };
      session.advance(1);
      if (record.waiting.contains(*record.computing.begin())) break;
    }
    EXPECT_EQ(waits_so_far.size(), 1);
    EXPECT_EQ(record.pageable_copies, 0);
    ASSERT_EQ(record.computing.size() * record.uploading.size() * record.downloading.size(), 1);
    const std::set streams{*record.computing.begin(), *record.uploading.begin(),
                           *record.downloading.begin()};
    EXPECT_EQ(streams.size(), 3);
    EXPECT_EQ(record.waiting, streams);
  }
}

TEST_F(CudaCalls, MemoryThatIsTooMuchForOneCallIsLockedInPiecesAndCopiedAcrossThem) {
  const auto limit = with_setting("FAKE_CUDA_LOCK_MIB", "1025");
  const std::unique_ptr<Device> device = open_device("cuda");
  const Region host = device->allocate_host(kLockedPieceBytes + 8 * kMiB);
  const Region on_card = device->allocate(kDiskPageBytes);
  const std::string bytes = Dice(0).bytes(kDiskPageBytes);
  std::byte* across = host.get() + bytes_to_end_of_piece(host.get()) - 100;
  std::memcpy(across, bytes.data(), kDiskPageBytes);
  fake_cuda::record() = {};
  const Completion done = [](const std::exception_ptr& error) { EXPECT_FALSE(error); };
  device->upload({on_card.get(), across, kDiskPageBytes, nullptr, done});
  device->download({across - 7, on_card.get(), kDiskPageBytes, nullptr, done});
  device->drain();
  EXPECT_EQ(std::memcmp(across - 7, bytes.data(), kDiskPageBytes), 0);
  EXPECT_EQ(fake_cuda::record().pageable_copies, 0);
}

// torch's allocator is the real one, and the cap is the plan's own figure.
TEST_F(CudaCalls, RealWidthsStayInsideThePlan) {
  const Model model = make_tiny_model(
      R"({"model_type": "qwen3", "vocab_size": 9000, "hidden_size": 1024, "intermediate_size": 3072,
          "num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 8,
          "max_position_embeddings": 65536, "tie_word_embeddings": true})",
      folder_);
  const auto dry = with_setting("FAKE_CUDA_DRY", "1");
  for (const auto& [precision, examples, length] : {std::tuple{DType::kBF16, 1, 65536},
                                                    {DType::kBF16, 16, 2048},
                                                    {DType::kBF16, 3000, 6},
                                                    {DType::kF32, 4, 2048}}) {
    std::unique_ptr<Device> device = open_device("cuda");
    const Job job{{precision}, int64_t{examples} * length, DataShape::uniform(examples, length)};
    const std::optional<Plan> plan =
        find_plan(model, job, describe_machine(*device, "."), {8 * kGiB, 6 * kGiB, 0});
    ASSERT_TRUE(plan.has_value());
    Session session(model, plan.value_or(Plan()), std::move(device));
    const std::vector<int32_t> ids(length, 1);
    EXPECT_NO_THROW(session.trainer.step(Batch(examples, {ids, ids}), 0)) << length;
    EXPECT_GT(session.device->peak_bytes(), session.plan.vram_bytes / 10 * 8);
  }
}

}  // namespace
}  // namespace headrace
