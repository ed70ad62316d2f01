#include "train/pace.h"

#include <fmt/format.h>

#include <bit>

#include "base/median.h"

namespace headrace {

std::vector<Alarm> Pace::check(std::span<const Share> shares) {
  constexpr double kSlowFactor = 1.4;
  constexpr uint64_t kLeastSlowSteps = 4;
  // Under this, a difference may be the scheduler's, and costs little.
  constexpr double kLeastLossSeconds = 0.05;
  const auto token_seconds = [](const Share& share) {
    return share.busy_seconds / static_cast<double>(share.tokens);
  };
  slow_steps_.resize(shares.size());
  std::vector<Alarm> alarms;
  for (size_t rank = 0; rank < shares.size() && shares.size() > 1; ++rank) {
    std::vector<Share> others(shares.begin(), shares.end());
    others.erase(others.begin() + static_cast<std::ptrdiff_t>(rank));
    const double factor = token_seconds(shares[rank]) / median_of(others, token_seconds);
    const double lost_seconds = shares[rank].busy_seconds - median_of(others, &Share::busy_seconds);
    uint64_t& steps = slow_steps_[rank];
    steps = factor > kSlowFactor && lost_seconds > kLeastLossSeconds ? steps + 1 : 0;
    if (steps < kLeastSlowSteps || !std::has_single_bit(steps)) continue;
    alarms.push_back(
        {"slow_rank", fmt::format("{} takes {:.1f} times as long for a token as the others, who "
                                  "have waited for it in {} steps in a row",
                                  shares[rank].name, factor, steps)});
  }
  return alarms;
}

}  // namespace headrace
