#include "plan/training/plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "plan/training/placement.h"
#include "plan/training/sample.h"

namespace headrace {
namespace {

// From here on, reading the weights is under 2% of a product, and more rows only cost memory.
constexpr int64_t kCpuChunkTokens = 2048;
constexpr int64_t kDeviceChunkTokens = 16384;
constexpr int64_t kMinChunkTokens = 128;
// A replay is not exact, so a choice must gain this much to displace an earlier one.
constexpr double kLeastGain = 0.005;
constexpr double kLeastGainForOtherBits = 0.05;

// The options of each choice, with the usual one first.
constexpr std::array kTaskDepths = {3, 2, 6, 1};
constexpr std::array kSliceDepths = {16, 4, 48};
constexpr std::array kSpilledShares = {1.0, 0.0, 0.5, 0.2, 0.8};
constexpr std::array kPriorities = {Priority::kEmbeddingState, Priority::kActivations,
                                    Priority::kState};
constexpr std::array kResidents = {Residents::kParameters, Residents::kInner, Residents::kInputs,
                                   Residents::kWeights};

// For each choice, the index of its option.
enum Choice : uint8_t {
  kHead,
  kInputs,
  kResident,
  kUpdateSide,
  kShare,
  kSlices,
  kTasks,
  kPriority,
  kRemote,
  kChoices
};
using Point = std::array<size_t, kChoices>;

std::vector<int64_t> chunk_sizes(const Job& job, const Hardware& hardware) {
  const int64_t usual = hardware.shares_memory() ? kCpuChunkTokens : kDeviceChunkTokens;
  std::vector<int64_t> sizes{std::min(job.micro_batch_tokens.value_or(usual), job.rank_tokens())};
  for (int64_t size = usual; size >= kMinChunkTokens && !job.micro_batch_tokens; size /= 2) {
    if (size < sizes.back()) sizes.push_back(size);
  }
  return sizes;
}

// The share of a step that more memory could save.
double lost_share(const Prediction& step) {
  return (step.wait_seconds + step.recompute_seconds) / step.step_seconds;
}

// The candidates of one micro-batch size.
class Search {
 public:
  Search(const Model& model, const Job& job, const Hardware& hardware, const Budgets& budgets,
         int64_t chunk_tokens)
      : model_(model), job_(job), hardware_(hardware), budgets_(budgets), chunk_(chunk_tokens) {}

  // From the first candidate that fits, it changes one choice at a time while that gains.
  std::optional<Plan> fastest() {
    for (const Point& start : starts()) {
      if (consider(start)) break;
    }
    for (bool gained = best_.has_value(); gained;) {
      gained = false;
      for (size_t choice = 0; choice < kChoices; ++choice) {
        for (size_t option = 0; option < options_of(choice) && can_gain(); ++option) {
          Point point = best_point_;
          point[choice] = option;
          gained = consider(point) || gained;
        }
      }
    }
    return std::move(best_);
  }

  // Over the starts, which include the extremes of each choice.
  Plan smallest() {
    std::optional<Plan> least;
    for (const Point& point : starts()) {
      if (kTaskDepths[point[kTasks]] > 1 || point[kInputs] > 0) continue;
      Plan plan = placer_at(point).smallest(policy_at(point));
      if (!least || plan.ram_bytes + plan.vram_bytes < least->ram_bytes + least->vram_bytes) {
        least = std::move(plan);
      }
    }
    return std::move(least).value_or(Plan());
  }

  int64_t least_scratch_bytes() {
    int64_t least = INT64_MAX;
    for (const Point& point : starts()) {
      if (const std::optional<Plan> plan = placer_at(point).fit(policy_at(point))) {
        least = std::min(least, plan->store.disk_bytes);
      }
    }
    return least;
  }

 private:
  size_t options_of(size_t choice) const {
    const bool free = job_.overflow == Overflow::kAuto;
    const bool may_halve = free || job_.overflow == Overflow::kRecompute;
    return std::array<size_t, kChoices>{job_.scores_first || job_.lockstep ? 1U : 2U,
                                        may_halve && !job_.lockstep ? 2U : 1U,
                                        hardware_.shares_memory() ? 1 : kResidents.size(),
                                        hardware_.shares_memory() ? 1U : 2U,
                                        free ? kSpilledShares.size() : 1,
                                        kSliceDepths.size(),
                                        kTaskDepths.size(),
                                        free ? kPriorities.size() : 1,
                                        hardware_.remote.memory_bytes > 0 ? 2U : 1U}[choice];
  }

  // In the order of less and less memory, and then less disk. A GPU recomputes faster than its link
  // carries, so there that comes first.
  std::vector<Point> starts() const {
    std::vector<Point> points;
    const size_t shares = std::min<size_t>(options_of(kShare), 2);
    for (size_t turn = 0; turn < shares; ++turn) {
      const size_t share = hardware_.shares_memory() ? turn : shares - 1 - turn;
      for (const auto [slices, actions] : {std::array<size_t, 2>{0, 0}, {1, 1}, {1, 3}}) {
        // Recomputed activations take no scratch space, so state has more use for the memory.
        for (size_t head = 0; head < options_of(kHead); ++head) {
          points.push_back({head, 0, 0, 0, share, slices, actions, 2 * share});
        }
      }
    }
    // The least disk of all.
    for (size_t i = 0, count = points.size(); i < count && options_of(kInputs) > 1; ++i) {
      if (policy_at(points[i]).spilled_share > 0) continue;
      points.push_back(points[i]);
      points.back()[kInputs] = 1;
    }
    return points;
  }

  Policy policy_at(const Point& point) const {
    Policy policy{kPriorities[point[kPriority]],
                  kSpilledShares[point[kShare]],
                  {kTaskDepths[point[kTasks]], kSliceDepths[point[kSlices]]},
                  point[kRemote] == 0,
                  kResidents[point[kResident]],
                  point[kUpdateSide] == 1};
    if (job_.overflow == Overflow::kAuto) return policy;
    policy.priority = job_.overflow == Overflow::kKeep ? Priority::kActivations : Priority::kState;
    policy.spilled_share = job_.overflow == Overflow::kRecompute ? 0 : 1;
    return policy;
  }

  Placer& placer_at(const Point& point) {
    const Ranks& ranks = job_.ranks;
    const double densest = std::max(job_.data.densest, job_.held_out.densest);
    StepShape shape{
        job_.format,
        job_.rank_tokens(),
        ceil_div(job_.longest_example(), ranks.sequence),
        chunk_,
        job_.lockstep ? job_.lockstep->whole_head : point[kHead] == 0 && !job_.scores_first,
        std::min(densest * ranks.sequence, 1.0),
        hardware_.device.is_gpu,
        hardware_.device.runs_references,
        job_.lockstep ? job_.lockstep->halves_inputs : point[kInputs] == 1,
        ranks,
        row_shares(job_)};
    // Each micro-batch may be split unevenly, or be no more than a token without a label.
    if (ranks.count > 1) shape.step_tokens += shape.max_micro_batches();
    return placers_
        .try_emplace({point[kHead], point[kInputs]}, model_, job_, hardware_, budgets_, shape)
        .first->second;
  }

  bool can_gain() const { return best_ && lost_share(best_->prediction) > kLeastGain; }

  // Returns whether the candidate is the best so far.
  bool consider(const Point& point) {
    if (!seen_points_.insert(point).second) return false;
    std::optional<Plan> plan = placer_at(point).fit(policy_at(point));
    if (!plan || plan->store.disk_bytes > budgets_.disk_bytes) return false;
    // Many choices make no difference to a given job.
    std::vector<int64_t> homes(plan->layout.remote.begin(), plan->layout.remote.end());
    for (const Entry& entry : plan->layout.entries) {
      homes.push_back(static_cast<int64_t>(entry.home));
    }
    for (const ParameterEntries& own : plan->layout.parameters) {
      if (own.copies > 0) homes.push_back(static_cast<int64_t>(own.update_side));
    }
    for (const auto& classes : plan->slots) {
      for (const SlotClass& group : classes) homes.push_back(group.count);
    }
    if (!seen_plans_.insert(std::move(homes)).second) return false;
    plan->prediction = replay_step(model_, plan->layout, plan->slots, job_, hardware_);
    if (best_ &&
        plan->prediction.step_seconds > best_->prediction.step_seconds * (1 - kLeastGain)) {
      return false;
    }
    best_ = std::move(plan);
    best_point_ = point;
    return true;
  }

  const Model& model_;
  const Job& job_;
  const Hardware& hardware_;
  const Budgets& budgets_;
  int64_t chunk_;
  std::map<std::pair<size_t, size_t>, Placer> placers_;
  std::set<Point> seen_points_;
  std::set<std::vector<int64_t>> seen_plans_;
  std::optional<Plan> best_;
  Point best_point_{};
};

}  // namespace

std::optional<Plan> find_plan(const Model& model, const Job& job, const Hardware& hardware,
                              const Budgets& budgets) {
  std::optional<Plan> best;
  for (const int64_t chunk_tokens : chunk_sizes(job, hardware)) {
    std::optional<Plan> plan = Search(model, job, hardware, budgets, chunk_tokens).fastest();
    if (!plan) continue;
    if (best && plan->prediction.step_seconds >
                    best->prediction.step_seconds * (1 - kLeastGainForOtherBits)) {
      break;
    }
    best = std::move(plan);
    if (lost_share(best->prediction) < kLeastGainForOtherBits) break;
  }
  if (best) fill_out(*best, model, job.saves);
  return best;
}

Plan smallest_plan(const Model& model, const Job& job, const Hardware& hardware,
                   const Budgets& budgets) {
  // Very many micro-batches can take more in tables than they save.
  std::optional<Plan> least;
  for (const int64_t chunk_tokens : chunk_sizes(job, hardware)) {
    Plan plan = Search(model, job, hardware, budgets, chunk_tokens).smallest();
    if (least && plan.ram_bytes + plan.vram_bytes > least->ram_bytes + least->vram_bytes) break;
    least = std::move(plan);
  }
  if (least) fill_out(*least, model, job.saves);
  return std::move(least).value_or(Plan());
}

int64_t least_scratch_bytes(const Model& model, const Job& job, const Hardware& hardware,
                            const Budgets& budgets) {
  int64_t least = INT64_MAX;
  for (const int64_t chunk_tokens : chunk_sizes(job, hardware)) {
    least =
        std::min(least, Search(model, job, hardware, budgets, chunk_tokens).least_scratch_bytes());
  }
  HEADRACE_CHECK(least != INT64_MAX, "no plan fits in memory");
  return least;
}

}  // namespace headrace
