#include "run/pace.h"

#include <fmt/format.h>

#include <bit>

#include "base/median.h"

namespace headrace {

std::vector<Alarm> Pace::check(std::span<const Share> shares) {
  constexpr double kSlowFactor = 1.4;
  constexpr int kLeastSlowSteps = 4;
  // Under this, a difference may be the scheduler's, and costs little.
  constexpr double kLeastLossSeconds = 0.05;
  const auto token_seconds = [](const Share& share) {
    return share.busy_seconds / static_cast<double>(share.tokens);
  };
  histories_.resize(shares.size());
  std::vector<Alarm> alarms;
  for (size_t rank = 0; rank < shares.size() && shares.size() > 1; ++rank) {
    std::vector<Share> others(shares.begin(), shares.end());
    others.erase(others.begin() + static_cast<std::ptrdiff_t>(rank));
    const double factor = token_seconds(shares[rank]) / median_of(others, token_seconds);
    const double lost_seconds = shares[rank].busy_seconds - median_of(others, &Share::busy_seconds);
    const bool is_slow = factor > kSlowFactor && lost_seconds > kLeastLossSeconds;
    auto& [recent, due] = histories_[rank];
    recent = static_cast<uint8_t>(2 * recent + (is_slow ? 1 : 0));
    if (!is_slow || std::popcount(recent) < kLeastSlowSteps) continue;
    ++due;
    // The first, the eighth, the sixty-fourth, and so on.
    if (!std::has_single_bit(due) || std::countr_zero(due) % 3 != 0) continue;
    alarms.push_back(
        {"slow_rank",
         fmt::format("{} takes {:.1f} times as long for a token as the others, who wait for it",
                     shares[rank].name, factor)});
  }
  return alarms;
}

}  // namespace headrace
