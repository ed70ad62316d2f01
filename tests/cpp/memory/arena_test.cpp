#include "memory/arena.h"

#include "memory/budget.h"
#include "support/basics.h"

namespace headrace {
namespace {

TEST(Arena, RangesNeverOverlapAndFreeingAllMakesItWhole) {
  constexpr int64_t kBytes = 1 << 20;
  Arena arena(map_host_memory(kBytes), kBytes, 64);
  std::map<std::byte*, int64_t> taken;
  Dice dice(0);
  for (int step = 0; step < 3000; ++step) {
    if (dice.between(0, 60) < std::ssize(taken)) {
      const auto chosen = std::next(taken.begin(), dice.between(0, std::ssize(taken) - 1));
      arena.free(taken.extract(chosen).key());
      continue;
    }
    const int64_t bytes = dice.between(1, 5000);
    ASSERT_TRUE(taken.emplace(arena.allocate(bytes), bytes).second);
    const std::byte* end = nullptr;
    for (const auto& [data, size] : taken) {
      ASSERT_TRUE(reinterpret_cast<uintptr_t>(data) % 64 == 0 && (end == nullptr || end <= data));
      end = data + size;
    }
  }
  EXPECT_LT(arena.high_water_bytes(), 61 * 5000);
  for (const auto& [data, size] : taken) arena.free(data);
  arena.allocate(kBytes);
  EXPECT_THAT([&] { arena.allocate(1); }, throws<Error>("out of memory"));
}

TEST(Budget, ARefusedChargeCostsNothing) {
  Budget budget("RAM", 100, 40);
  EXPECT_THAT([&] { budget.charge(61, "tensors"); }, throws<Error>("61 B of tensors"));
  budget.charge(60, "tensors");
  EXPECT_EQ(budget.free_bytes(), 0);
}

}  // namespace
}  // namespace headrace
