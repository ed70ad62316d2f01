#include "plan/training/schedule.h"

#include <algorithm>
#include <deque>
#include <set>

#include "plan/training/expert_uses.h"

namespace headrace {
namespace {

using Kind = Action::Kind;

class Builder {
 public:
  Builder(const Layout& layout, const Pass& pass) : layout_(layout), pass_(pass) {}

  Schedule take() { return std::move(schedule_); }

  int32_t slices_of(ParameterId id) const {
    const Layout::ParameterEntries& own = layout_.parameters[id];
    return own.copies > 0 ? layout_.entries[own.source].max_parts : 0;
  }

  void add(const Action& action) {
    schedule_.actions.push_back(action);
    if (action.is_of_visit()) {
      schedule_.uses.push_back(action.is_visit() ? visit_uses(action) : exchange_uses(action));
    } else {
      schedule_.uses.push_back(parameter_uses(action));
    }
  }

  void add_gather(int32_t visit) {
    if (layout_.visits[visit].gathered_bytes > 0) add({Kind::kGather, visit});
  }

  // After a visit's backward pass. Among ranks, its gradients arrive during the next.
  void add_gradients(int32_t visit) {
    if (layout_.shape.ranks.count == 1) {
      for (const ParameterId id : layout_.visits[visit].firsts) add({Kind::kFinishGradient, id});
      return;
    }
    add({Kind::kReduce, visit});
    add_reduced();
    reducing_ = &layout_.visits[visit];
  }

  void add_reduced() {
    if (reducing_ == nullptr) return;
    for (const ParameterId id : reducing_->reduced) {
      const bool is_final = std::ranges::count(reducing_->firsts, id) > 0;
      add({is_final ? Kind::kFinishGradient : Kind::kHoldGradient, id});
    }
  }

  // Each slice's update, and its save while it is at hand.
  void list_pending(ParameterId id, std::deque<Action>& updates, std::deque<Action>& saves) const {
    for (int32_t slice = 0; slice < slices_of(id); ++slice) {
      if (pass_.pending.update) updates.push_back({Kind::kUpdate, id, slice});
      if (pass_.pending.save) saves.push_back({Kind::kSave, id, slice});
    }
  }

 private:
  std::vector<Use> exchange_uses(const Action& action) const {
    std::vector<Use> uses;
    for (const ParameterId id : layout_.visits[action.subject].parameters) {
      const Layout::ParameterEntries& own = layout_.parameters[id];
      if (action.kind == Kind::kGather && own.travels && own.values > 0) {
        uses.push_back({own.weights});
      }
    }
    return uses;
  }

  std::vector<Use> parameter_uses(const Action& action) {
    const Layout::ParameterEntries& own = layout_.parameters[action.subject];
    if (own.values == 0) return {};
    if (action.kind == Kind::kHoldGradient) {
      return {{own.sink.value_or(-1), 0, continuing(summing_.insert(action.subject).second)}};
    }
    const int32_t slice = action.part;
    const Use filled{own.weights, 0, slice == 0 ? Access::kWrite : Access::kUpdate};
    std::vector<Use> uses;
    if (action.kind == Kind::kFinishGradient) {
      uses = {{own.gradient, 0, Access::kWrite}};
      if (own.sink) uses.push_back({*own.sink, 0, Access::kConsume});
      return uses;
    }
    if (action.kind == Kind::kLoad) {
      if (layout_.entries[own.source].home == Home::kFile) {
        uses.push_back({own.source, slice, Access::kConsume});
      }
      uses.push_back(filled);
      if (!own.starts_blank) uses.push_back({own.state, slice, Access::kWrite});
    } else if (action.kind == Kind::kRestore) {
      uses = {{own.record, slice, Access::kConsume}, filled, {own.state, slice, Access::kWrite}};
    } else if (action.kind == Kind::kUpdate) {
      const bool blank = own.starts_blank && pass_.pending.first_update;
      uses = {{own.gradient, 0,
               slice + 1 == slices_of(action.subject) ? Access::kConsume : Access::kRead},
              {own.weights, 0, Access::kUpdate},
              {own.state, slice, blank ? Access::kWrite : Access::kUpdate}};
    } else if (action.kind == Kind::kSave) {
      uses = {{own.weights}, {own.record, slice, Access::kWrite}};
      if (!own.starts_blank || !pass_.pending.saves_start) uses.push_back({own.state, slice});
    } else {
      uses = {{own.weights}};
    }
    for (Use& use : uses) use.side = action.kind == Kind::kUpdate ? own.update_side : Side::kHost;
    return uses;
  }

  std::vector<Use> parameter_uses(const Layout::Visit& visit, bool backward) {
    std::vector<Use> uses;
    for (const ParameterId id : visit.parameters) {
      if (layout_.parameters[id].travels) continue;
      uses.push_back({layout_.parameters[id].weights});
      if (const std::optional<EntryId> sink = layout_.parameters[id].sink; sink && backward) {
        uses.push_back({*sink, 0, continuing(summing_.insert(id).second)});
      }
    }
    return uses;
  }

  std::vector<Use> visit_uses(const Action& action) {
    const Layout::Visit& visit = layout_.visits[action.subject];
    const Layout::StageEntries& own = layout_.stages[visit.stage];
    const auto is_of_stage = [&](int32_t index) {
      return index >= 0 && index < std::ssize(layout_.visits) &&
             layout_.visits[index].stage == visit.stage;
    };
    const bool first = !is_of_stage(action.subject - 1);
    const bool last = !is_of_stage(action.subject + 1);
    const bool head = layout_.is_head(visit.stage);
    const bool forward = action.kind != Kind::kBackward;
    const bool backward = head ? head_pass(layout_, action, pass_.backward).backward : !forward;
    // Whether no later action of the pass reads what the stage's forward pass had or made.
    const bool spent = pass_.backward ? backward && first : last;
    const Access reading = spent ? Access::kConsume : Access::kRead;

    std::vector<Use> uses = parameter_uses(visit, backward);
    if (visit.call) {
      add_expert_uses(layout_, action.subject, action.part, forward, pass_.backward, uses);
      return uses;
    }
    const auto use = [&](std::optional<EntryId> id, Access access) {
      if (id) uses.push_back({*id, action.part, access});
    };
    use(own.input, layout_.follows_rebuilt(visit.stage) ? Access::kConsume : reading);
    const bool saves_later = own.is_rebuilt && action.kind == Kind::kForward;
    if (pass_.backward && !layout_.is_recomputed(visit.stage) && !saves_later) {
      for (const EntryId saved : own.saved) use(saved, forward ? Access::kWrite : reading);
    }
    if (head) {
      use(layout_.head_totals, forward ? continuing(first) : reading);
      if (!forward) use(layout_.head_gradient, continuing(last));
      if (backward && first) use(layout_.d_hidden, Access::kWrite);
    } else if (forward) {
      use(layout_.stages[visit.stage + 1].input, continuing(first));
    } else {
      use(layout_.d_hidden,
          visit.stage == layout_.first_backward_stage ? reading : Access::kUpdate);
    }
    for (const BypassUse bypass : own.bypasses) add_bypass_uses(action, bypass, first, uses);
    return uses;
  }

  // `first` is whether the visit is its stage's first. A stage that reads a bypass has only one.
  void add_bypass_uses(const Action& action, BypassUse bypass, bool first,
                       std::vector<Use>& uses) const {
    const Layout::BypassEntries& own = layout_.bypasses[bypass.id];
    const int32_t stage = layout_.visits[action.subject].stage;
    const bool backward = action.kind == Kind::kBackward;
    if (!bypass.writes) {
      const bool spent =
          pass_.backward ? backward && stage == own.first_reader : stage == own.last_reader;
      uses.push_back({own.value, action.part, spent ? Access::kConsume : Access::kRead});
    } else if (action.kind == Kind::kForward) {
      uses.push_back({own.value, action.part, continuing(first)});
    }
    if (!backward || !own.gradient) return;
    const Access reading = first ? Access::kConsume : Access::kRead;
    uses.push_back({*own.gradient, action.part,
                    bypass.writes ? reading : continuing(stage == own.last_reader)});
  }

  static Access continuing(bool starts) { return starts ? Access::kWrite : Access::kUpdate; }

  const Layout& layout_;
  Pass pass_;
  std::set<ParameterId> summing_;
  const Layout::Visit* reducing_ = nullptr;
  Schedule schedule_;
};

// Spreads the pending updates of a pass between its visits, so that their transfers hide behind
// compute.
//
// The update runs one visit ahead of what needs it. State that is on disk is saved while the update
// has it at hand. What is in memory stays unchanged for the whole pass, so its save is spread over
// most of that.
class PendingQueue {
 public:
  PendingQueue(const Layout& layout, const Pass& pass, Builder& builder)
      : layout_(layout), builder_(builder) {
    constexpr double kShareOfPass = 0.75;
    int64_t slices = 0;
    for (ParameterId id = layout.frozen_count; id < std::ssize(layout.parameters); ++id) {
      slices += is_resident(id) ? builder.slices_of(id) : 0;
    }
    const auto expert_calls = std::ranges::count_if(layout.visits, [](const Layout::Visit& visit) {
      return visit.call && visit.call->kind != ExpertCall::Kind::kRoute;
    });
    const auto actions =
        (std::ssize(layout.stages) + expert_calls) * pass.micro_batches * (pass.backward ? 2 : 1);
    saves_per_action_ = static_cast<double>(slices) / (kShareOfPass * static_cast<double>(actions));
  }

  void enter(size_t visit) {
    if (visit >= layout_.visits.size()) return;
    for (const ParameterId id : layout_.visits[visit].firsts) {
      builder_.list_pending(id, urgent_, is_resident(id) ? listed_saves_ : urgent_);
    }
  }

  // Adds one of `shares` equal shares of what has entered.
  void add_urgent(int64_t shares) {
    for (int64_t count = (std::ssize(urgent_) + shares - 1) / shares; count > 0; --count) {
      add_front(urgent_);
    }
    if (!urgent_.empty()) return;
    saves_.insert(saves_.end(), listed_saves_.begin(), listed_saves_.end());
    listed_saves_.clear();
  }

  void add_saves_behind(const Layout::Visit& visit) {
    if (!visit.tiles.empty()) return;
    for (credit_ += saves_per_action_; credit_ >= 1 && !saves_.empty(); --credit_)
      add_front(saves_);
  }

  void add_rest() {
    while (!saves_.empty()) add_front(saves_);
  }

 private:
  bool is_resident(ParameterId id) const {
    return is_memory(layout_.entries[layout_.parameters[id].state].home) &&
           is_memory(layout_.entries[layout_.parameters[id].weights].home);
  }

  void add_front(std::deque<Action>& actions) {
    builder_.add(actions.front());
    actions.pop_front();
  }

  const Layout& layout_;
  Builder& builder_;
  std::deque<Action> urgent_;
  std::deque<Action> listed_saves_;  // Their updates are still among the urgent.
  std::deque<Action> saves_;
  double saves_per_action_ = 0;
  double credit_ = 0;
};

// All micro-batches pass through a visit.
struct Round {
  Kind kind = Kind::kForward;
  int32_t visit = 0;
  bool ends_gradients = false;
};

std::vector<Round> list_rounds(const Layout& layout, bool backward) {
  const auto visits = static_cast<int32_t>(layout.visits.size());
  std::vector<Round> rounds(visits);
  for (int32_t index = 0; index < visits; ++index) rounds[index].visit = index;
  if (!backward) return rounds;
  rounds.back().ends_gradients = layout.shape.whole_head;
  for (int32_t index = visits - (layout.shape.whole_head ? 2 : 1);
       index >= 0 && layout.visits[index].stage >= layout.first_backward_stage; --index) {
    const int32_t stage = layout.visits[index].stage;
    if (layout.follows_rebuilt(stage) && layout.visits[index + 1].stage != stage) {
      int32_t rebuilt = index;
      while (layout.visits[rebuilt].stage == stage) --rebuilt;
      rounds.push_back({Kind::kRebuild, rebuilt});
    }
    rounds.push_back({Kind::kBackward, index, true});
  }
  return rounds;
}

}  // namespace

int64_t gather_buffer_bytes(const Layout& layout) {
  int64_t most = 0;
  int64_t last = 0;
  for (const Round& round : list_rounds(layout, true)) {
    const int64_t bytes = layout.visits[round.visit].gathered_bytes;
    most = std::max(most, bytes + std::exchange(last, bytes));
  }
  return most;
}

HeadPass head_pass(const Layout& layout, const Action& action, bool backward) {
  const bool forward = action.kind == Kind::kForward;
  return {.score = forward,
          .backward = !forward || (backward && layout.shape.whole_head),
          .is_frozen = layout.frozen_count > 0,
          .chunk_rows = layout.shape.head_chunk_rows()};
}

Schedule pass_schedule(const Layout& layout, const Pass& pass) {
  Builder builder(layout, pass);
  PendingQueue pending(layout, pass, builder);
  // A gather is itself one visit ahead.
  const size_t lead = layout.shape.ranks.count > 1 ? 2 : 1;
  for (size_t visit = 0; visit < lead; ++visit) {
    pending.enter(visit);
    pending.add_urgent(1);
    if (visit == 0) builder.add_gather(0);
  }
  const std::vector<Round> rounds = list_rounds(layout, pass.backward);
  for (size_t index = 0; index < rounds.size(); ++index) {
    const auto [kind, visit, ends_gradients] = rounds[index];
    if (index + 1 < rounds.size()) builder.add_gather(rounds[index + 1].visit);
    pending.enter(index + lead);
    for (int32_t part = 0; part < pass.micro_batches; ++part) {
      if (kind == Kind::kForward) pending.add_urgent(pass.micro_batches - part);
      builder.add({kind, visit, part});
      if (kind != Kind::kRebuild) pending.add_saves_behind(layout.visits[visit]);
    }
    if (ends_gradients) builder.add_gradients(visit);
  }
  builder.add_reduced();
  pending.add_rest();
  return builder.take();
}

Schedule settle_schedule(const Layout& layout, const PendingUpdates& pending) {
  Builder builder(layout, {.pending = pending});
  std::deque<Action> actions;
  for (ParameterId id = layout.frozen_count; id < std::ssize(layout.parameters); ++id) {
    builder.list_pending(id, actions, actions);
  }
  for (const Action& action : actions) builder.add(action);
  return builder.take();
}

Schedule parameter_schedule(const Layout& layout, Kind kind) {
  Builder builder(layout, {});
  for (ParameterId id = layout.frozen_count; id < std::ssize(layout.parameters); ++id) {
    const int32_t parts = kind == Kind::kExport ? 1 : builder.slices_of(id);
    for (int32_t part = 0; part < parts; ++part) builder.add({kind, id, part});
  }
  return builder.take();
}

Schedule frozen_schedule(const Layout& layout) {
  Builder builder(layout, {});
  for (ParameterId id = 0; id < layout.frozen_count; ++id) {
    const int32_t parts = layout.is_in_place(id) ? 0 : builder.slices_of(id);
    for (int32_t part = 0; part < parts; ++part) builder.add({Kind::kLoad, id, part});
  }
  return builder.take();
}

}  // namespace headrace
