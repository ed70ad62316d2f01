#include "infer/experts/expert_heat.h"

#include <cmath>
#include <numbers>

#include "base/error.h"
#include "io/atomic_folder.h"
#include "plan/serving/expert_cache.h"

namespace headrace {
namespace {

// After this many steps, a use counts half.
constexpr double kHalfLifeSteps = 64;
constexpr int64_t kHeatVersion = 1;

}  // namespace

ExpertHeat::ExpertHeat(const ServingPlan& plan, Pager& pager,
                       std::optional<std::filesystem::path> file)
    : plan_(plan),
      pager_(pager),
      file_(reads_experts(plan) ? std::move(file) : std::nullopt),
      heats_(plan.calls.size()) {
  try {
    if (file_) restore(*file_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

void ExpertHeat::hold(const StageCall& expert, bool holds) {
  for (const Use& use : expert.uses) pager_.set_heat(use.entry, holds ? INFINITY : of(expert));
}

void ExpertHeat::set(const StageCall& expert, double heat) {
  heats_[&expert - plan_.calls.data()] = heat;
  hold(expert, false);
}

void ExpertHeat::end_step() {
  if (used_.empty()) return;
  for (const auto& [expert, share] : used_) {
    const double heat = of(*expert);
    const double added = clock_ + std::log(share);
    set(*expert, std::max(heat, added) + std::log1p(std::exp(-std::abs(heat - added))));
  }
  used_.clear();
  clock_ += std::numbers::ln2 / kHalfLifeSteps;
  if (plan_.host_rows == 0) return;
  // The hottest earn a slot on the device. Some slots are left over, so that they stay there.
  std::vector<double> heats;
  std::ranges::copy_if(heats_, std::back_inserter(heats), [](double heat) { return heat > 0; });
  const int64_t room = plan_.cached_experts[static_cast<size_t>(Side::kDevice)] * 3 / 4;
  if (std::ssize(heats) <= room) return;
  std::ranges::nth_element(heats, heats.begin() + room, std::greater());
  least_on_device_ = heats[room];
}

// The file has a number for each expert, in the model's order: its heat less the clock.

void ExpertHeat::restore(const std::filesystem::path& file) {
  const Json stored = read_json_object(file);
  const auto heats = stored.at("heats").get<std::vector<double>>();
  if (stored.at("version") != kHeatVersion || std::ssize(heats) != count_experts(plan_)) return;
  for (size_t next = 0; const StageCall& call : plan_.calls) {
    if (call.kind != Call::Kind::kExperts) continue;
    set(call, std::clamp(clock_ + heats[next++], 0.0, 2 * clock_));
    if (of(call) > 0) unread_.push_back(&call);
  }
  std::ranges::stable_sort(unread_, {}, [this](const StageCall* expert) { return of(*expert); });
  const int64_t room = plan_.cached_experts[static_cast<size_t>(Side::kHost)];
  unread_.erase(unread_.begin(), unread_.end() - std::min(room, std::ssize(unread_)));
}

void ExpertHeat::save() {
  if (!file_ || std::exchange(saved_clock_, clock_) == clock_) return;
  std::vector<double> heats;
  for (const StageCall& call : plan_.calls) {
    if (call.kind == Call::Kind::kExperts) {
      heats.push_back(std::floor((of(call) - clock_) * 64) / 64);
    }
  }
  try {
    create_directories(file_->parent_path());
    replace_file(*file_, to_text({{"version", kHeatVersion}, {"heats", heats}}));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

// One at a time, so that a request that comes meanwhile finds the disk free.
bool ExpertHeat::warm_up() {
  const auto has_arrived = [&](const Use& use) { return pager_.is_in(use.entry, Side::kHost); };
  for (; !unread_.empty(); unread_.pop_back()) {
    const std::vector<Use>& uses = unread_.back()->uses;
    bool is_coming = false;
    for (const Use& use : uses) {
      is_coming |=
          !has_arrived(use) && (pager_.read_ahead(use.entry) || pager_.is_moving(use.entry));
    }
    if (is_coming) return true;
  }
  return false;
}

}  // namespace headrace
