#include "infer/expert_runner.h"

#include <cmath>
#include <numbers>

namespace headrace {
namespace {

// After this many steps, a use counts half.
constexpr double kHalfLifeSteps = 64;
// Each expert that is read ahead displaces one, so a long prompt must not book a whole layer.
constexpr size_t kLeastExpertsAhead = 4;

}  // namespace

ExpertRunner::ExpertRunner(const Model& model, const ServingPlan& plan, Runtime& runtime,
                           const HostBuffers& host)
    : model_(model), plan_(plan), runtime_(runtime), host_(host), heats_(model.parameters.size()) {}

void ExpertRunner::run(const StageCall& router, int64_t tokens, const Step& step) {
  route(router, tokens, step);
  const std::vector<Turn> turns = order_turns(router, tokens);
  const size_t ahead = std::max(sorted_.order.size() / tokens, kLeastExpertsAhead);
  for (size_t next = 0, booked = 0, first = 0; next < turns.size(); ++next) {
    while (booked < std::min(next + ahead, turns.size())) {
      book(turns[booked++]);
      if (booked == turns.size()) step.schedule_more();
    }
    const Turn& turn = turns[next];
    take(turn, tokens, step);
    used_.emplace_back(turn.expert,
                       static_cast<double>(turn.items.size()) / static_cast<double>(tokens));
    if (next + 1 < turns.size() && turns[next + 1].round.begin == turn.round.begin) continue;
    add_round(std::span(turns).subspan(first, next + 1 - first));
    first = next + 1;
  }
}

void ExpertRunner::merge(const StageCall& call, const Step& step) {
  runtime_.start("merge experts", call.uses, [this, &call, &step](const Buffers& buffers) {
    Activations activations{step.hidden, std::exchange(on_device_, {}).edges};
    activations.edges[kExpertInput] = activations.edges[kRoutes] = Tensor();
    step.forward(call, buffers, activations, step.hidden);
  });
}

void ExpertRunner::route(const StageCall& router, int64_t tokens, const Step& step) {
  const Stage& stage = model_.stage(router.stage);
  const RouterShape shape = stage.router().value();
  const Tensor routes = host_.routes(tokens, shape.chosen);
  runtime_.finish_after([&] {
    runtime_.start(stage.name(), router.uses, [&](const Buffers& buffers) {
      const std::vector<Edge> declared = stage.edges();
      std::vector<Tensor>& edges = on_device_.edges = std::vector<Tensor>(declared.size());
      for (size_t edge = 0; edge < kMixtureEdges; ++edge) {
        edges[edge] =
            new_rows(step.hidden, declared[edge].width, declared[edge].dtype(plan_.precision));
      }
      step.forward(router, buffers, {step.hidden, edges}, {});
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

// Within a round, what is in memory goes first and hides the reading of the rest. The device's
// experts are queued before the host starts on its own.
std::vector<ExpertRunner::Turn> ExpertRunner::order_turns(const StageCall& router,
                                                          int64_t tokens) const {
  const std::span<const StageCall> experts = plan_.experts_of(router);
  std::vector<Turn> turns;
  for (const std::span<const Segment> round : runs_of(sorted_.segments, plan_.step_tokens)) {
    std::array<std::vector<Turn>, 4> by_rank;
    for (const Segment& items : round) {
      const StageCall& expert = experts[items.type];
      const bool on_host = tokens <= plan_.sequences && items.size() <= plan_.host_rows &&
                           heats_[expert.parameters[0]] <= heat_worth_uploading_ &&
                           suits_the_host(plan_, model_, expert) && !is_in(expert, Side::kDevice);
      by_rank[(is_in_memory(expert) ? 0 : 2) + (on_host ? 1 : 0)].push_back(
          {&expert,
           items,
           {0, round.front().begin, round.back().end},
           on_host,
           on_host ? on_the_host(expert.uses) : expert.uses});
    }
    for (std::vector<Turn>& own : by_rank) std::ranges::move(own, std::back_inserter(turns));
  }
  return turns;
}

void ExpertRunner::book(const Turn& turn) {
  ++(is_in_memory(*turn.expert) ? counters_.hits : counters_.reads);
  if (turn.on_host) {
    ++counters_.on_host;
  } else if (!runtime_.device().shares_host_memory() && !is_in(*turn.expert, Side::kDevice)) {
    ++counters_.uploads;
  }
  runtime_.pager().schedule({&turn.uses, 1});
}

void ExpertRunner::take(const Turn& turn, int64_t tokens, const Step& step) {
  const StageCall& expert = *turn.expert;
  const Stage& stage = model_.stage(expert.stage);
  const Segment items = turn.items;
  if (!turn.on_host) {
    runtime_.start(stage.name(), turn.uses,
                   [this, &step, &expert, items, first = turn.round.begin](const Buffers& buffers) {
                     step.forward(expert, buffers,
                                  {.edges = {on_device_.edges[kExpertInput]},
                                   .routed_rows = items.of(on_device_.map.gather)},
                                  on_device_.products.narrow(0, items.begin - first, items.size()));
                   });
    return;
  }
  runtime_.start(stage.name(), turn.uses, [&](const Buffers& buffers) {
    const Tensor order =
        to_tensor(std::span(sorted_.order).subspan(items.begin, items.size()), c10::kCPU);
    step.forward(expert, buffers,
                 {.edges = {host_.rows(tokens)},
                  .routed_rows = order.floor_divide(stage.router().value().chosen)},
                 items.of(host_.results(items.end)));
  });
}

void ExpertRunner::add_round(std::span<const Turn> turns) {
  std::vector<std::pair<Segment, bool>> parts;
  for (const Turn& turn : turns) parts.emplace_back(turn.items, turn.on_host);
  std::ranges::sort(parts, {}, [](const auto& part) { return part.first.begin; });
  runtime_.launch("add experts", [this, parts = std::move(parts), first = turns[0].round.begin] {
    // One expert at a time, since a GPU adds the rows of one call in any order.
    for (const auto& [items, on_host] : parts) {
      const Tensor products = on_device_.products.narrow(0, items.begin - first, items.size());
      if (on_host) products.copy_(items.of(host_.results(items.end)));
      move_rows(products, {{}, items.of(on_device_.map.scatter), items.of(on_device_.map.scales)},
                on_device_.edges[kExpertSum]);
    }
  });
}

void ExpertRunner::end_step() {
  if (used_.empty()) return;
  for (const auto& [expert, share] : used_) {
    double& heat = heats_[expert->parameters[0]];
    const double added = clock_ + std::log(share);
    heat = std::max(heat, added) + std::log1p(std::exp(-std::abs(heat - added)));
    for (const Use& use : expert->uses) runtime_.pager().set_heat(use.entry, heat);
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
  heat_worth_uploading_ = heats[room];
}

}  // namespace headrace
