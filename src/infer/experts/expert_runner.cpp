#include "infer/experts/expert_runner.h"

#include <numeric>

#include "plan/serving/expert_cache.h"

namespace headrace {
namespace {

// Each expert that is read ahead displaces one, so a long prompt must not book a whole layer.
constexpr size_t kLeastJobsAhead = 4;
// With more, a step takes most of a layer's experts, and the disk is never idle.
constexpr int64_t kMostForeseenTokens = 4;
// A wrong guess costs the disk as much time as a right one can save.
constexpr double kLeastForesight = 0.6;
constexpr double kForesightLearning = 0.02;

}  // namespace

ExpertRunner::ExpertRunner(const Model& model, const ServingPlan& plan, Runtime& runtime,
                           const CallWeights& weights, const HostBuffers& host,
                           std::optional<std::filesystem::path> heat_file)
    : model_(model),
      plan_(plan),
      runtime_(runtime),
      weights_(weights),
      host_(host),
      heat_(plan, runtime.pager(), std::move(heat_file)),
      reads_experts_(reads_experts(plan)) {}

void ExpertRunner::run(const StageCall& router, int64_t tokens, const Step& step) {
  const StageCall* next_router = router_to_foresee(router, tokens);
  route(router, next_router, tokens, step);
  order_jobs(router, tokens);
  const size_t ahead = std::max(sorted_.order.size() / tokens, kLeastJobsAhead);
  for (size_t next = 0, booked = 0, first = 0; next < jobs_.size(); ++next) {
    while (booked < std::min(next + ahead, jobs_.size())) {
      book(jobs_[booked++], router);
      if (booked < jobs_.size()) continue;
      step.schedule_more();
      judge_foreseen(router);
      if (next_router != nullptr) read_ahead(*next_router, tokens);
    }
    take(jobs_[next], tokens, step);
    if (next + 1 < jobs_.size() && jobs_[next + 1].round.begin == jobs_[next].round.begin) continue;
    add_round(std::span(jobs_).subspan(first, next + 1 - first));
    first = next + 1;
  }
  for (const Segment& items : sorted_.segments) {
    heat_.use(plan_.experts_of(router)[items.type],
              static_cast<double>(items.size()) / static_cast<double>(tokens));
  }
}

void ExpertRunner::merge(const StageCall& call, const Step& step) {
  runtime_.start("merge experts", weights_.uses_of(call),
                 [this, &call, &step](const Buffers& buffers) {
                   Activations activations{step.hidden, std::exchange(on_device_, {}).edges};
                   activations.edges[kExpertInput] = activations.edges[kRoutes] = Tensor();
                   step.forward(call, buffers, activations, step.hidden);
                 });
}

void ExpertRunner::end_step() {
  for (const Foreseen& own : std::exchange(foreseen_, {})) heat_.hold(*own.expert, false);
  heat_.end_step();
}

// Routing.

// Returns the stage's edges.
std::vector<Tensor> ExpertRunner::apply_router(const StageCall& router, const Buffers& buffers,
                                               const Step& step) const {
  const std::vector<Edge> declared = model_.stage(router.stage).edges();
  std::vector<Tensor> edges(declared.size());
  for (size_t edge = 0; edge < kMixtureEdges; ++edge) {
    edges[edge] =
        new_rows(step.hidden, declared[edge].width, declared[edge].dtype(plan_.precision));
  }
  step.forward(router, buffers, {step.hidden, edges}, {});
  return edges;
}

// The routes that the next router foresees follow this one's.
void ExpertRunner::route(const StageCall& router, const StageCall* next, int64_t tokens,
                         const Step& step) {
  const Stage& stage = model_.stage(router.stage);
  const RouterShape shape = stage.router().value();
  const Tensor routes = host_.routes(tokens, shape.chosen);
  runtime_.finish_after([&] {
    runtime_.start(stage.name(), weights_.uses_of(router), [&](const Buffers& buffers) {
      if (next != nullptr) {
        host_.routes(2 * tokens, shape.chosen)
            .slice(0, tokens)
            .copy_(apply_router(*next, buffers, step)[kRoutes]);
      }
      const std::vector<Tensor>& edges = on_device_.edges = apply_router(router, buffers, step);
      routes.copy_(edges[kRoutes]);
      if (plan_.host_rows > 0 && tokens <= plan_.sequences) {
        host_.rows(tokens).copy_(edges[kExpertInput]);
      }
    });
  });
  sorted_ = sort_routes(shape, routes);
  runtime_.launch("sort routes", [this, shape] {
    const Tensor& sum = on_device_.edges[kExpertSum];
    on_device_.map =
        map_routes(shape, on_device_.edges[kRoutes], to_tensor(sorted_.order, sum.device()));
    on_device_.products = sum.new_empty(
        {std::min<int64_t>(std::ssize(sorted_.order), plan_.step_tokens), model_.hidden});
  });
}

bool ExpertRunner::is_in(const StageCall& expert, Side side) const {
  return std::ranges::all_of(
      expert.uses, [&](const Use& use) { return runtime_.pager().is_in(use.entry, side); });
}

bool ExpertRunner::is_in_memory(const StageCall& expert) const {
  return std::ranges::all_of(expert.uses, [&](const Use& use) {
    return runtime_.pager().is_in(use.entry, Side::kHost) ||
           runtime_.pager().is_in(use.entry, Side::kDevice);
  });
}

// Reading ahead.

const StageCall* ExpertRunner::router_to_foresee(const StageCall& router, int64_t tokens) const {
  if (!reads_experts_ || tokens > std::min(kMostForeseenTokens, plan_.step_tokens / 2)) {
    return nullptr;
  }
  const auto next = std::ranges::find(plan_.calls.begin() + (&router - plan_.calls.data()) + 1,
                                      plan_.calls.end(), Call::Kind::kRoute, &Call::kind);
  const auto chosen = [&](const StageCall& call) {
    return model_.stage(call.stage).router().value().chosen;
  };
  return next != plan_.calls.end() && weights_.is_resident(*next) && chosen(*next) == chosen(router)
             ? &*next
             : nullptr;
}

void ExpertRunner::read_ahead(const StageCall& router, int64_t tokens) {
  const int32_t chosen = model_.stage(router.stage).router().value().chosen;
  foresight_.resize(chosen, kLeastForesight);
  const Tensor routes = host_.routes(2 * tokens, chosen);
  for (int64_t token = tokens; token < 2 * tokens; ++token) {
    const float* experts = routes.data_ptr<float>() + token * 2 * chosen;
    std::vector<int32_t> by_gate(chosen);
    std::iota(by_gate.begin(), by_gate.end(), 0);
    std::ranges::stable_sort(by_gate, std::greater(), [&](int32_t i) {
      return std::bit_cast<int32_t>(experts[chosen + i]);
    });
    for (size_t rank = 0; rank < by_gate.size(); ++rank) {
      const StageCall& expert =
          plan_.experts_of(router)[static_cast<size_t>(experts[by_gate[rank]])];
      if (is_in_memory(expert) || std::ranges::count(foreseen_, &expert, &Foreseen::expert) > 0) {
        continue;
      }
      Foreseen& own = foreseen_.emplace_back(Foreseen{&expert, rank});
      if (foresight_[rank] < kLeastForesight) continue;
      heat_.hold(expert, true);
      for (const Use& use : expert.uses) own.is_read |= runtime_.pager().read_ahead(use.entry);
      counters_.read_ahead += own.is_read ? 1 : 0;
    }
  }
}

void ExpertRunner::judge_foreseen(const StageCall& router) {
  for (const auto& [expert, rank, is_read] : std::exchange(foreseen_, {})) {
    const bool is_used =
        expert->stage == router.stage &&
        std::ranges::count(sorted_.segments, expert->first_expert, &Segment::type) > 0;
    foresight_[rank] += kForesightLearning * ((is_used ? 1 : 0) - foresight_[rank]);
    counters_.foreseen += is_read && is_used ? 1 : 0;
    heat_.hold(*expert, false);
  }
}

// Computing.

// Within a round, what is in memory goes first and hides the reading of the rest. The device's
// experts are queued before the host starts on its own.
void ExpertRunner::order_jobs(const StageCall& router, int64_t tokens) {
  const std::span<const StageCall> experts = plan_.experts_of(router);
  jobs_.clear();
  for (const std::span<const Segment> round : runs_of(sorted_.segments, plan_.step_tokens)) {
    std::array<std::vector<Job>, 4> by_rank;
    for (const Segment& items : round) {
      const StageCall& expert = experts[items.type];
      const bool is_at_hand = is_in(expert, Side::kDevice);
      const bool on_host = !is_at_hand && tokens <= plan_.sequences &&
                           items.size() <= plan_.host_rows && !heat_.earns_the_device(expert) &&
                           suits_the_host(plan_, model_, expert);
      std::vector<Job>& jobs =
          by_rank[(is_at_hand || is_in_memory(expert) ? 0 : 2) + (on_host ? 1 : 0)];
      if (!is_at_hand || jobs.empty() || !jobs.back().is_at_hand ||
          jobs.back().items.end != items.begin) {
        jobs.push_back({{{.kind = expert.kind}, expert.stage},
                        {},
                        items,
                        {0, round.front().begin, round.back().end},
                        on_host,
                        is_at_hand});
      }
      Job& job = jobs.back();
      job.segments.push_back(
          {items.type, items.begin - job.items.begin, items.end - job.items.begin});
      job.items.end = items.end;
      std::ranges::copy(expert.parameters, std::back_inserter(job.call.parameters));
      std::ranges::copy(on_host ? on_the_host(expert.uses) : expert.uses,
                        std::back_inserter(job.call.uses));
    }
    for (std::vector<Job>& own : by_rank) std::ranges::move(own, std::back_inserter(jobs_));
  }
}

void ExpertRunner::book(const Job& job, const StageCall& router) {
  for (const Segment& items : job.segments) {
    const StageCall& expert = plan_.experts_of(router)[items.type];
    const auto was_read = [&](const Foreseen& own) { return own.expert == &expert && own.is_read; };
    ++(is_in_memory(expert) && std::ranges::none_of(foreseen_, was_read) ? counters_.hits
                                                                         : counters_.reads);
    if (job.on_host) {
      ++counters_.on_host;
    } else if (!runtime_.device().shares_host_memory() && !is_in(expert, Side::kDevice)) {
      ++counters_.uploads;
    }
  }
  runtime_.pager().schedule({&job.call.uses, 1});
}

void ExpertRunner::take(const Job& job, int64_t tokens, const Step& step) {
  const Stage& stage = model_.stage(job.call.stage);
  if (!job.on_host) {
    runtime_.start(stage.name(), job.call.uses, [this, &step, &job](const Buffers& buffers) {
      step.forward(
          job.call, buffers,
          {.edges = {on_device_.edges[kExpertInput]},
           .routed_rows = job.items.of(on_device_.map.gather),
           .routed_segments = job.segments},
          on_device_.products.narrow(0, job.items.begin - job.round.begin, job.items.size()));
    });
    return;
  }
  runtime_.start(stage.name(), job.call.uses, [&](const Buffers& buffers) {
    const Tensor order =
        to_tensor(std::span(sorted_.order).subspan(job.items.begin, job.items.size()), c10::kCPU);
    step.forward(job.call, buffers,
                 {.edges = {host_.rows(tokens)},
                  .routed_rows = order.floor_divide(stage.router().value().chosen),
                  .routed_segments = job.segments},
                 job.items.of(host_.results(job.items.end)));
  });
}

void ExpertRunner::add_round(std::span<const Job> jobs) {
  runtime_.launch("add experts", [this, jobs] {
    const Segment round = jobs[0].round;
    const auto products_of = [&](const Segment& items) {
      return on_device_.products.narrow(0, items.begin - round.begin, items.size());
    };
    for (const Job& job : jobs) {
      if (job.on_host) products_of(job.items).copy_(job.items.of(host_.results(job.items.end)));
    }
    // A GPU adds the rows of one call in any order, so it takes one expert at a time.
    const bool is_in_order = on_device_.products.is_cpu();
    for (const Segment& items :
         is_in_order ? std::span(&round, 1) : std::span<const Segment>(sorted_.segments)) {
      if (items.begin < round.begin || items.end > round.end) continue;
      move_rows(products_of(items),
                {{}, items.of(on_device_.map.scatter), items.of(on_device_.map.scales)},
                on_device_.edges[kExpertSum]);
    }
  });
}

}  // namespace headrace
