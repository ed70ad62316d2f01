#include "cluster/simulator.h"

#include <algorithm>
#include <deque>
#include <queue>

#include "base/sizes.h"

namespace headrace {
namespace {

// A request on one worker.
struct Stay {
  size_t request = 0;
  Assignment route;
  Arrival arrival;
  int64_t output_tokens = 0;
  bool was_handed_over = false;
  int64_t computed = 0;
  int64_t step_tokens = 0;

  int64_t kv_tokens() const { return arrival.prompt_tokens + output_tokens; }
  int64_t owed() const { return std::max<int64_t>(arrival.prompt_tokens - computed, 1); }
  int64_t produced() const { return computed - arrival.prompt_tokens + 1; }
};

struct SimulatedWorker {
  WorkerModel model;
  RecentPrefixes cached;
  std::deque<Stay> waiting;
  std::vector<Stay> running;
  bool is_stepping = false;
};

class Simulation {
 public:
  Simulation(std::span<const TracedRequest> trace, const Cluster& cluster, double rate)
      : trace_(trace),
        rate_(rate),
        block_tokens_(cluster.policy.block_tokens),
        dispatcher_(cluster.policy, cluster.workers),
        pooled_(cluster.policy.pool_bytes / cluster.worker.kv_token_bytes / block_tokens_),
        fates_(trace.size()) {
    for (int32_t index = 0; index < cluster.workers; ++index) {
      WorkerModel model = cluster.worker;
      model.role = index < cluster.prefill_workers ? Role::kPrefill : Role::kDecode;
      if (cluster.prefill_workers == 0) model.role = Role::kBoth;
      if (cluster.policy.pool_bytes == 0) model.pool_token_seconds.reset();
      dispatcher_.set_worker(index, model, true);
      workers_.push_back({model, RecentPrefixes(model.cache_tokens / block_tokens_)});
    }
  }

  std::vector<Fate> run() {
    for (size_t next = 0; next < trace_.size() || !step_ends_.empty();) {
      if (next < trace_.size() &&
          (step_ends_.empty() || arrival_of(next) < step_ends_.top().first)) {
        now_ = arrival_of(next);
        arrive(next++);
        continue;
      }
      int32_t index = 0;
      std::tie(now_, index) = step_ends_.top();
      step_ends_.pop();
      end_step(index);
    }
    return std::move(fates_);
  }

 private:
  double arrival_of(size_t request) const { return trace_[request].seconds / rate_; }

  void arrive(size_t request) {
    const TracedRequest& traced = trace_[request];
    Arrival arrival{.prompt_tokens = traced.prompt_tokens};
    for (const uint64_t id : traced.block_ids) arrival.blocks.push_back({0, id});
    const Assignment route = dispatcher_.assign(now_, arrival);
    if (route.verdict != Assignment::Verdict::kAccepted) return;
    fates_[request].is_served = true;
    send({request, route, std::move(arrival), route.prefill ? 1 : traced.output_tokens});
  }

  void send(Stay stay) {
    const int32_t index = stay.route.prefill.value_or(stay.route.worker);
    workers_[index].waiting.push_back(std::move(stay));
    if (!workers_[index].is_stepping) start_step(index);
  }

  // Returns what loading from the pool takes.
  double admit(SimulatedWorker& worker) {
    int64_t owed = 0;
    int64_t kv_tokens = 0;
    for (const Stay& stay : worker.running) {
      owed += stay.owed();
      kv_tokens += stay.kv_tokens();
    }
    double load_seconds = 0;
    for (; !worker.waiting.empty(); worker.waiting.pop_front()) {
      Stay& stay = worker.waiting.front();
      kv_tokens += stay.kv_tokens();
      if (!worker.running.empty() &&
          (owed >= worker.model.step_tokens || kv_tokens > worker.model.kv_tokens ||
           std::ssize(worker.running) >= worker.model.sequences)) {
        break;
      }
      const auto held_by = [&](const RecentPrefixes& cache) {
        return std::min(cache.leading_hits(stay.arrival.blocks) * block_tokens_,
                        round_down(stay.arrival.prompt_tokens, kBlockTokens));
      };
      const auto start = worker.model.start_of(stay.arrival.prompt_tokens, held_by(worker.cached),
                                               held_by(pooled_));
      if (!stay.was_handed_over) fates_[stay.request].cached_tokens = start.cached_tokens;
      stay.computed = start.cached_tokens;
      load_seconds += start.load_seconds;
      owed += stay.owed();
      worker.cached.use(stay.arrival.blocks);
      worker.running.push_back(std::move(stay));
    }
    return load_seconds;
  }

  // Single tokens come first, and then chunks of prompts. Layers load behind the compute.
  void start_step(int32_t index) {
    SimulatedWorker& worker = workers_[index];
    const double load_seconds = admit(worker);
    worker.is_stepping = !worker.running.empty();
    if (!worker.is_stepping) return;
    StepLoad load;
    int64_t room = worker.model.step_tokens;
    for (const bool single : {true, false}) {
      for (Stay& stay : worker.running) {
        if ((stay.owed() == 1) != single) continue;
        stay.step_tokens = std::min(stay.owed(), room);
        room -= stay.step_tokens;
        load.add_run(static_cast<double>(stay.computed), static_cast<double>(stay.step_tokens));
        load.logit_rows += stay.step_tokens == stay.owed() ? 1 : 0;
      }
    }
    step_ends_.emplace(now_ + std::max(worker.model.costs.seconds(load), load_seconds), index);
  }

  void end_step(int32_t index) {
    SimulatedWorker& worker = workers_[index];
    for (Stay& stay : worker.running) {
      stay.computed += stay.step_tokens;
      if (stay.step_tokens > 0 && stay.produced() > 0) note_token(stay);
    }
    std::erase_if(worker.running,
                  [](const Stay& stay) { return stay.produced() == stay.output_tokens; });
    start_step(index);
  }

  void note_token(const Stay& stay) {
    const int64_t ticket = stay.route.ticket;
    Fate& fate = fates_[stay.request];
    const double seconds = now_ - arrival_of(stay.request);
    if (stay.produced() == 1) pooled_.use(stay.arrival.blocks);
    if (stay.route.prefill) {
      dispatcher_.note_handed_over(now_, ticket);
      Stay next{stay.request, stay.route, stay.arrival, trace_[stay.request].output_tokens, true};
      next.route.prefill.reset();
      send(std::move(next));
      return;
    }
    if (stay.produced() == 1) {
      dispatcher_.note_first_token(now_, ticket);
      fate.first_token_seconds = seconds;
    }
    if (stay.produced() < stay.output_tokens) return;
    dispatcher_.note_end(now_, ticket, stay.output_tokens);
    fate.token_seconds = (seconds - fate.first_token_seconds) /
                         static_cast<double>(std::max<int64_t>(stay.output_tokens - 1, 1));
  }

  using StepEnd = std::pair<double, int32_t>;

  std::span<const TracedRequest> trace_;
  double rate_;
  int64_t block_tokens_;
  Dispatcher dispatcher_;
  RecentPrefixes pooled_;
  std::vector<Fate> fates_;
  std::vector<SimulatedWorker> workers_;
  std::priority_queue<StepEnd, std::vector<StepEnd>, std::greater<>> step_ends_;
  double now_ = 0;
};

}  // namespace

std::vector<Fate> simulate(std::span<const TracedRequest> trace, const Cluster& cluster,
                           double rate) {
  return Simulation(trace, cluster, rate).run();
}

}  // namespace headrace
