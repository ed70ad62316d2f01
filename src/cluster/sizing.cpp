#include "cluster/sizing.h"

#include <algorithm>
#include <numeric>

#include "base/bisect.h"
#include "base/error.h"
#include "base/sizes.h"

namespace headrace {
namespace {

// A cluster serves a trace if this share of it meets the targets, with nothing rejected.
constexpr double kServedShare = 0.9;
constexpr int32_t kMostWorkers = 1024;

Json describe_times(std::vector<double> seconds) {
  if (seconds.empty()) return nullptr;
  std::ranges::sort(seconds);
  const auto at = [&](size_t percent) { return seconds[(seconds.size() - 1) * percent / 100]; };
  return {
      {"mean", std::reduce(seconds.begin(), seconds.end()) / static_cast<double>(seconds.size())},
      {"p50", at(50)},
      {"p90", at(90)},
      {"p99", at(99)}};
}

class Sizer {
 public:
  Sizer(std::span<const TracedRequest> trace, const std::function<void()>& on_replay)
      : trace_(trace), on_replay_(on_replay) {}

  Json replay(Cluster cluster, double rate, RoutingPolicy::Routing routing,
              RoutingPolicy::Rejection rejection) const {
    on_replay_();
    cluster.policy.routing = routing;
    cluster.policy.rejection = rejection;
    std::vector<double> first_tokens;
    std::vector<double> tokens;
    int64_t within = 0;
    double prompt_tokens = 0;
    double cached_tokens = 0;
    for (size_t index = 0; const Fate& fate : simulate(trace_, cluster, rate)) {
      const TracedRequest& request = trace_[index++];
      if (!fate.is_served) continue;
      first_tokens.push_back(fate.first_token_seconds);
      if (request.output_tokens > 1) tokens.push_back(fate.token_seconds);
      within += fate.first_token_seconds <= cluster.policy.first_token_seconds &&
                        fate.token_seconds <= cluster.policy.token_seconds
                    ? 1
                    : 0;
      prompt_tokens += static_cast<double>(request.prompt_tokens);
      cached_tokens += static_cast<double>(fate.cached_tokens);
    }
    return {{"rejected", trace_.size() - first_tokens.size()},
            {"within_targets", within},
            {"cached_share", cached_tokens / prompt_tokens},
            {"first_token_seconds", describe_times(std::move(first_tokens))},
            {"token_seconds", describe_times(std::move(tokens))}};
  }

  // Null if no pace is slow enough, or none too fast.
  Json most_rate(const Cluster& cluster, double rate) const {
    constexpr int kDoublings = 10;
    constexpr int kHalvings = 5;
    const bool starts_served = serves(cluster, rate);
    const int direction = starts_served ? 1 : -1;
    int turn = 1;
    while (serves(cluster, std::ldexp(rate, direction * turn)) == starts_served) {
      if (++turn > kDoublings) return nullptr;
    }
    double low = std::ldexp(rate, starts_served ? turn - 1 : -turn);
    for (int halving = 1; halving <= kHalvings; ++halving) {
      const double middle = low * std::exp2(std::ldexp(1, -halving));
      if (serves(cluster, middle)) low = middle;
    }
    return low;
  }

  // The roles keep their proportion.
  Json least_workers(const Cluster& cluster, double rate) const {
    const auto with = [&](int32_t workers) {
      Cluster other = cluster;
      other.workers = workers;
      other.prefill_workers =
          std::min(static_cast<int32_t>(
                       ceil_div(int64_t{workers} * cluster.prefill_workers, cluster.workers)),
                   workers - 1);
      return other;
    };
    int32_t low = cluster.prefill_workers > 0 ? 1 : 0;
    int32_t high = cluster.workers;
    for (; !serves(with(high), rate); high = std::min(2 * high, kMostWorkers)) {
      if (high >= kMostWorkers) return nullptr;
      low = high;
    }
    const auto is_too_few = [&](int64_t count) {
      return !serves(with(static_cast<int32_t>(count)), rate);
    };
    high = static_cast<int32_t>(bisect(low, high, is_too_few)) + 1;
    return {{"workers", high}, {"prefill_workers", with(high).prefill_workers}};
  }

 private:
  bool serves(const Cluster& cluster, double rate) const {
    const Json result =
        replay(cluster, rate, RoutingPolicy::Routing::kSoonest, RoutingPolicy::Rejection::kNever);
    return result["within_targets"].get<double>() >=
           kServedShare * static_cast<double>(trace_.size());
  }

  std::span<const TracedRequest> trace_;
  const std::function<void()>& on_replay_;
};

}  // namespace

Json size_cluster(std::vector<TracedRequest> trace, const Cluster& cluster, double rate,
                  const std::function<void()>& on_replay) {
  using enum RoutingPolicy::Routing;
  using enum RoutingPolicy::Rejection;
  if (cluster.prefill_workers >= cluster.workers) {
    refuse("--prefill-workers leaves none of the {} --workers to decode", cluster.workers);
  }
  if (cluster.prefill_workers > 0 && cluster.policy.pool_bytes == 0) {
    refuse("--prefill-workers needs a --pool-size, as the pool carries what they hand over");
  }
  const int64_t context = cluster.worker.context_tokens;
  const size_t too_long = std::erase_if(
      trace, [&](const TracedRequest& request) { return request.prompt_tokens >= context; });
  if (trace.empty()) {
    refuse("no request of the trace fits a worker's context of {} tokens", context);
  }
  std::ranges::stable_sort(trace, {}, &TracedRequest::seconds);
  const double start_seconds = trace.front().seconds;
  double prefill_seconds = 0;
  for (TracedRequest& request : trace) {
    request.seconds -= start_seconds;
    request.output_tokens =
        std::clamp<int64_t>(request.output_tokens, 1, context - request.prompt_tokens);
    prefill_seconds += cluster.worker.prefill_seconds(0, request.prompt_tokens);
  }
  const double seconds = trace.back().seconds / rate;
  const int32_t prefilling =
      cluster.prefill_workers > 0 ? cluster.prefill_workers : cluster.workers;
  const Sizer sizer(trace, on_replay);
  Json json = {{"version", 1},
               {"task", "cluster"},
               {"simulated", true},
               {"requests", trace.size()},
               {"too_long", too_long},
               {"rate", rate},
               {"seconds", seconds},
               {"workers", cluster.workers},
               {"prefill_workers", cluster.prefill_workers},
               {"uncached_prefill_load", prefill_seconds / prefilling / seconds},
               {"policies",
                {{"soonest", sizer.replay(cluster, rate, kSoonest, kNever)},
                 {"least_loaded", sizer.replay(cluster, rate, kLeastLoaded, kNever)}}}};
  if (std::isinf(cluster.policy.first_token_seconds) && std::isinf(cluster.policy.token_seconds)) {
    return json;
  }
  json["policies"].update(
      {{"rejecting_by_prediction", sizer.replay(cluster, rate, kSoonest, kPredicted)},
       {"rejecting_by_current_load", sizer.replay(cluster, rate, kSoonest, kCurrent)}});
  json.update({{"served_share", kServedShare},
               {"most_rate", sizer.most_rate(cluster, rate)},
               {"least", sizer.least_workers(cluster, rate)}});
  return json;
}

}  // namespace headrace
