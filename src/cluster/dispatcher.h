#pragma once

#include <cmath>
#include <map>
#include <set>

#include "cluster/worker_model.h"

namespace headrace {

struct RoutingPolicy {
  enum class Routing : uint8_t {
    kSoonest,      // The least predicted time to the first token.
    kLeastLoaded,  // The shortest queue, whatever is cached. For comparison.
  };
  // By which load of a decode worker a request is judged.
  enum class Rejection : uint8_t {
    kPredicted,  // With all that is still in prefill, at the time when this request's turn comes.
    kCurrent,    // For comparison. It lags behind the prefill queues, and so oscillates.
    kNever,
  };

  double first_token_seconds = INFINITY;  // The targets.
  double token_seconds = INFINITY;
  int64_t pool_bytes = 0;
  int64_t block_tokens = kBlockTokens;
  Routing routing = Routing::kSoonest;
  Rejection rejection = Rejection::kPredicted;
};

struct Arrival {
  std::vector<BlockKey> blocks;  // Of the prompt. Each stands for all tokens up to its end.
  int64_t prompt_tokens = 0;
  int64_t answers = 1;
  int64_t context_tokens = 0;  // That a worker must have for it.

  // Only prompts of one `scope` share blocks.
  static Arrival of(std::span<const TokenId> prompt, std::string_view scope);
};

struct Assignment {
  enum class Verdict : uint8_t { kAccepted, kNoWorker, kLateFirstToken, kSlowTokens };

  Verdict verdict = Verdict::kNoWorker;
  int64_t ticket = 0;
  std::optional<int32_t> prefill;  // If another worker computes the prompt, and hands it over.
  int32_t worker = 0;
  // As predicted.
  double first_token_seconds = INFINITY;
  double token_seconds = INFINITY;
};

// Decides where each request goes, or that it would miss its targets (as in Mooncake: Qin et al.,
// 2024). It believes that a worker has cached what it was sent, and hears of each request's
// progress. It has no clock and no socket, so a router and the simulator run the same code.
//
// Not thread-safe.
class Dispatcher {
 public:
  Dispatcher(const RoutingPolicy& policy, int32_t workers) : policy_(policy), workers_(workers) {}

  // A worker takes requests while it has a model. With `is_new`, its cache is empty.
  void set_worker(int32_t index, const std::optional<WorkerModel>& model, bool is_new = false);

  // An idle worker is never spared a request, whatever the targets.
  Assignment assign(double now, Arrival arrival, const std::set<int32_t>& excluded = {});

  // Of an accepted request, in this order. Only the last is a must.
  void note_handed_over(double now, int64_t ticket);
  void note_first_token(double now, int64_t ticket);
  // With no `output_tokens`, it failed or was cancelled.
  void note_end(double now, int64_t ticket, int64_t output_tokens);

 private:
  struct Ticket {
    Arrival arrival;
    Assignment route;
    double work_seconds = 0;      // In the queue that it is in.
    double handover_seconds = 0;  // In the next one.
    double ready_at = 0;          // When it leaves that queue, or when it did.
    double step_seconds = 0;      // As predicted for its decoding.
    bool is_decoding = false;

    int32_t place() const { return route.prefill.value_or(route.worker); }
    double first_token_at() const { return ready_at + handover_seconds; }
  };

  // A running mean, with the mean of its errors.
  struct Trend {
    double mean = 0;
    double deviation = 0;

    void add(double value);
  };

  struct Worker {
    std::optional<WorkerModel> model;
    bool is_measured = false;
    RecentPrefixes cached;
    std::vector<int64_t> queue;  // Of the tickets whose prompts it has yet to finish, in order.
    std::set<int64_t> answers;   // All that it decodes, or will.
    Trend slowdown{1};  // Of its answers against the prediction, as prefill interrupts them.
  };

  struct Estimate {
    double queue_seconds = 0;
    double work_seconds = 0;
    double step_seconds = 0;
    int64_t computed_tokens = 0;

    double seconds() const { return queue_seconds + work_seconds; }
  };

  StepLoad decode_load(const Worker& worker, double now, double then) const;
  Estimate estimate(int32_t index, const Arrival& arrival, int64_t pooled, double now,
                    double delay) const;
  std::optional<std::pair<int32_t, Estimate>> choose_prefill(
      const Arrival& arrival, int64_t pooled, double now, const std::set<int32_t>& excluded) const;
  Assignment::Verdict judge(const Assignment& route) const;
  void enqueue(int64_t id, double now);
  void dequeue(int64_t id, double now, bool has_run);

  RoutingPolicy policy_;
  std::vector<Worker> workers_;
  // For a worker that has not run yet: another's, or else some that order workers and miss no
  // target.
  StepCosts usual_costs_{1e-9, 1e-10};
  std::optional<RecentPrefixes> pooled_;
  std::map<int64_t, Ticket> tickets_;
  int64_t next_ticket_ = 0;
  // One duration stands for every answer's, as their lengths cannot be known.
  Trend decode_seconds_;
  Trend output_tokens_{256};
};

}  // namespace headrace
