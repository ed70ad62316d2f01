#include "cluster/dispatcher.h"

#include <algorithm>

#include "base/sizes.h"

namespace headrace {
namespace {

using Verdict = Assignment::Verdict;

// Fewer are not worth a trip through another worker and the pool.
constexpr int64_t kLeastHandedTokens = 2 * kBlockTokens;
// The times of a shorter answer say little.
constexpr int64_t kLeastTimedTokens = 8;
constexpr int64_t kMostKnownBlocks = int64_t{1} << 20;

}  // namespace

Arrival Arrival::of(std::span<const TokenId> prompt, std::string_view scope) {
  Arrival arrival{.prompt_tokens = std::ssize(prompt)};
  BlockKey key = root_key("", scope);
  for (; prompt.size() >= kBlockTokens; prompt = prompt.subspan(kBlockTokens)) {
    arrival.blocks.push_back(key = next_key(key, prompt.first(kBlockTokens)));
  }
  return arrival;
}

void Dispatcher::Trend::add(double value) {
  constexpr double kWeight = 1.0 / 32;
  if (mean == 0) mean = value;
  deviation += kWeight * (std::abs(value - mean) - deviation);
  mean += kWeight * (value - mean);
}

void Dispatcher::set_worker(int32_t index, const std::optional<WorkerModel>& model, bool is_new) {
  Worker& worker = workers_.at(index);
  worker.model = model;
  if (!model) return;
  worker.is_measured = model->costs.seconds({1, 1, 1, 1}) > 0;
  if (worker.is_measured) usual_costs_ = model->costs;
  for (Worker& each : workers_) {
    if (each.model && !each.is_measured) each.model->costs = usual_costs_;
  }
  const auto with_room_for = [&](int64_t tokens) {
    return RecentPrefixes(std::min(tokens / policy_.block_tokens, kMostKnownBlocks));
  };
  if (is_new) worker.cached = with_room_for(model->cache_tokens);
  if (!pooled_) pooled_ = with_room_for(policy_.pool_bytes / model->kv_token_bytes);
}

// Predicting.

// An answer is taken to end at any moment with the same chance.
StepLoad Dispatcher::decode_load(const Worker& worker, double now, double then) const {
  StepLoad load;
  for (const int64_t id : worker.answers) {
    const Ticket& ticket = tickets_.at(id);
    const double run_seconds = then - std::max(ticket.first_token_at(), now);
    double chance = run_seconds > 0 && decode_seconds_.mean > 0
                        ? std::exp(-run_seconds / decode_seconds_.mean)
                        : 1;
    if (policy_.rejection == RoutingPolicy::Rejection::kCurrent && ticket.route.prefill) chance = 0;
    const double answers = chance * static_cast<double>(ticket.arrival.answers);
    load.tokens += answers;
    load.decode_keys +=
        answers * (static_cast<double>(ticket.arrival.prompt_tokens) + output_tokens_.mean / 2);
  }
  load.logit_rows = load.tokens;
  return load;
}

// For a request that reaches the worker after `delay`, when the pool has `pooled` of its tokens.
Dispatcher::Estimate Dispatcher::estimate(int32_t index, const Arrival& arrival, int64_t pooled,
                                          double now, double delay) const {
  const Worker& worker = workers_[index];
  const WorkerModel& model = worker.model.value();
  const auto [cached, load_seconds] =
      model.start_of(arrival.prompt_tokens,
                     worker.cached.leading_hits(arrival.blocks) * policy_.block_tokens, pooled);
  Estimate result{.computed_tokens = arrival.prompt_tokens - cached};
  if (!worker.queue.empty()) {
    result.queue_seconds = std::max(tickets_.at(worker.queue.back()).ready_at - now - delay, 0.0);
  }
  const bool looks_ahead = policy_.rejection != RoutingPolicy::Rejection::kCurrent;
  StepLoad load = decode_load(worker, now, looks_ahead ? now + delay : now);
  const auto steps = static_cast<double>(ceil_div(result.computed_tokens, model.step_tokens));
  result.work_seconds = load_seconds + model.prefill_seconds(cached, arrival.prompt_tokens) +
                        steps * model.costs.seconds(load, 0);

  const auto answers = static_cast<double>(arrival.answers);
  const bool is_shared = load.tokens > 0;
  load.logit_rows = load.tokens += answers;
  load.decode_keys +=
      answers * (static_cast<double>(arrival.prompt_tokens) + output_tokens_.mean / 2);
  // With no room, it waits until enough answers have ended.
  const double fullness = std::max(load.tokens / static_cast<double>(model.sequences),
                                   load.decode_keys / static_cast<double>(model.kv_tokens));
  result.step_seconds = model.costs.seconds(load);
  if (is_shared && fullness > 1) {
    result.queue_seconds += (fullness - 1) * result.step_seconds * output_tokens_.mean;
  }
  return result;
}

std::optional<std::pair<int32_t, Dispatcher::Estimate>> Dispatcher::choose_prefill(
    const Arrival& arrival, int64_t pooled, double now, const std::set<int32_t>& excluded) const {
  const auto rank_of = [&](int32_t index, const Estimate& own) {
    const bool is_soonest = policy_.routing == RoutingPolicy::Routing::kSoonest;
    return std::pair(is_soonest ? own.seconds() : own.queue_seconds, workers_[index].queue.size());
  };
  std::optional<std::pair<int32_t, Estimate>> best;
  for (int32_t index = 0; index < std::ssize(workers_); ++index) {
    const std::optional<WorkerModel>& model = workers_[index].model;
    if (!model || model->role != Role::kPrefill || !model->pool_token_seconds ||
        arrival.prompt_tokens >= model->context_tokens || excluded.contains(index)) {
      continue;
    }
    const Estimate own = estimate(index, arrival, pooled, now, 0);
    if (!best || rank_of(index, own) < rank_of(best->first, best->second)) best = {index, own};
  }
  return best;
}

Verdict Dispatcher::judge(const Assignment& route) const {
  if (policy_.rejection == RoutingPolicy::Rejection::kNever) return Verdict::kAccepted;
  const bool has_company = !workers_[route.worker].answers.empty();
  const bool has_queue = route.prefill && !workers_[*route.prefill].queue.empty();
  if (route.first_token_seconds > policy_.first_token_seconds && (has_company || has_queue)) {
    return Verdict::kLateFirstToken;
  }
  return route.token_seconds > policy_.token_seconds && has_company ? Verdict::kSlowTokens
                                                                    : Verdict::kAccepted;
}

Assignment Dispatcher::assign(double now, Arrival arrival, const std::set<int32_t>& excluded) {
  const int64_t pooled = pooled_ ? pooled_->leading_hits(arrival.blocks) * policy_.block_tokens : 0;
  const auto prefill = choose_prefill(arrival, pooled, now, excluded);
  const bool has_roles = std::ranges::any_of(workers_, [](const Worker& worker) {
    return worker.model && worker.model->role == Role::kDecode;
  });
  Ticket best;
  std::optional<std::tuple<bool, bool, double, size_t>> best_rank;
  for (int32_t index = 0; index < std::ssize(workers_); ++index) {
    const Worker& worker = workers_[index];
    if (!worker.model || worker.model->role == Role::kPrefill || excluded.contains(index)) continue;
    Estimate own = estimate(index, arrival, pooled, now, 0);
    Ticket ticket{.route = {.worker = index, .first_token_seconds = own.seconds()},
                  .work_seconds = own.work_seconds};
    double cost =
        policy_.routing == RoutingPolicy::Routing::kSoonest ? own.seconds() : own.queue_seconds;
    if (worker.model->role == Role::kDecode) {
      if (prefill && worker.model->pool_token_seconds &&
          own.computed_tokens >= kLeastHandedTokens) {
        // Its own prefill is left out. Looking further ahead for a longer prompt would find more
        // room, so those that take the most would be the ones to get in.
        const double delay = prefill->second.queue_seconds;
        own = estimate(index, arrival, round_down(arrival.prompt_tokens, kBlockTokens), now, delay);
        ticket.route.prefill = prefill->first;
        ticket.route.first_token_seconds = prefill->second.seconds() + own.seconds();
        ticket.work_seconds = prefill->second.work_seconds;
        ticket.handover_seconds = own.work_seconds;
      }
    }
    // Decode workers differ less in the first token than in all that follow it.
    if (has_roles) cost = ticket.route.first_token_seconds + own.step_seconds * output_tokens_.mean;
    ticket.step_seconds = own.step_seconds;
    ticket.route.token_seconds =
        own.step_seconds * (worker.slowdown.mean + worker.slowdown.deviation);
    ticket.route.verdict = judge(ticket.route);
    const std::tuple rank{arrival.context_tokens > worker.model->context_tokens,
                          ticket.route.verdict != Verdict::kAccepted, cost, worker.answers.size()};
    if (best_rank && *best_rank <= rank) continue;
    best_rank = rank;
    best = std::move(ticket);
  }
  if (best.route.verdict != Verdict::kAccepted) return best.route;
  const int64_t id = best.route.ticket = next_ticket_++;
  best.arrival = std::move(arrival);
  const Ticket& ticket = tickets_[id] = std::move(best);
  workers_[ticket.route.worker].answers.insert(id);
  enqueue(id, now);
  return ticket.route;
}

// Following the requests.

void Dispatcher::enqueue(int64_t id, double now) {
  Ticket& ticket = tickets_.at(id);
  Worker& worker = workers_[ticket.place()];
  const double start = worker.queue.empty() ? now : tickets_.at(worker.queue.back()).ready_at;
  ticket.ready_at = std::max(start, now) + ticket.work_seconds;
  worker.queue.push_back(id);
  worker.cached.use(ticket.arrival.blocks);
}

// A worker takes prompts in order. So if this one `has_run` until now, the next starts now.
void Dispatcher::dequeue(int64_t id, double now, bool has_run) {
  const Ticket& ticket = tickets_.at(id);
  std::vector<int64_t>& queue = workers_[ticket.place()].queue;
  const auto found = std::ranges::find(queue, id);
  if (found == queue.end()) return;
  double end =
      has_run ? now
              : std::min(ticket.ready_at, std::max(now, ticket.ready_at - ticket.work_seconds));
  for (const int64_t later : std::ranges::subrange(queue.erase(found), queue.end())) {
    Ticket& next = tickets_.at(later);
    if (has_run || next.ready_at > now) end = next.ready_at = end + next.work_seconds;
  }
}

void Dispatcher::note_handed_over(double now, int64_t ticket) {
  Ticket& own = tickets_.at(ticket);
  if (!own.route.prefill) return;
  dequeue(ticket, now, true);
  if (pooled_) pooled_->use(own.arrival.blocks);
  own.route.prefill.reset();
  own.work_seconds = std::exchange(own.handover_seconds, 0);
  enqueue(ticket, now);
}

void Dispatcher::note_first_token(double now, int64_t ticket) {
  Ticket& own = tickets_.at(ticket);
  if (std::exchange(own.is_decoding, true)) return;
  dequeue(ticket, now, true);
  own.ready_at = now;
  const std::optional<WorkerModel>& model = workers_[own.route.worker].model;
  if (pooled_ && model && model->pool_token_seconds) pooled_->use(own.arrival.blocks);
}

void Dispatcher::note_end(double now, int64_t ticket, int64_t output_tokens) {
  const Ticket& own = tickets_.at(ticket);
  Worker& worker = workers_[own.route.worker];
  dequeue(ticket, now, false);
  if (!own.is_decoding && output_tokens > 0 && pooled_ && worker.model &&
      worker.model->pool_token_seconds) {
    pooled_->use(own.arrival.blocks);
  }
  const int64_t tokens = output_tokens / own.arrival.answers;
  if (const double seconds = now - own.ready_at; tokens > 0 && seconds > 0) {
    decode_seconds_.add(seconds);
    output_tokens_.add(static_cast<double>(tokens));
    // A stall, or a stream that holds a tool call back, must not close a worker.
    constexpr double kMostSlowdown = 4;
    if (own.is_decoding && tokens >= kLeastTimedTokens && own.step_seconds > 0) {
      worker.slowdown.add(
          std::min(seconds / static_cast<double>(tokens - 1) / own.step_seconds, kMostSlowdown));
    }
  }
  worker.answers.erase(ticket);
  tickets_.erase(ticket);
}

}  // namespace headrace
