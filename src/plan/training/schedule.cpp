#include "plan/training/schedule.h"

#include <algorithm>
#include <deque>
#include <set>

namespace headrace {
namespace {

using Kind = Action::Kind;

class Builder {
 public:
  Builder(const Layout& layout, const Pass& pass) : layout_(layout), pass_(pass) {}

  Schedule take() {
    find_last_uses();
    return std::move(schedule_);
  }

  void add(const Action& action) {
    schedule_.actions.push_back(action);
    if (action.is_of_call()) {
      schedule_.uses.push_back(action.is_call() ? call_uses(action) : exchange_uses(action));
    } else {
      schedule_.uses.push_back(parameter_uses(action));
    }
  }

  void add_gather(int32_t call) {
    if (layout_.calls[call].gathered_bytes > 0) add({Kind::kGather, call});
  }

  // After a call's backward pass. Among ranks, its gradients arrive during the next.
  void add_gradients(int32_t call) {
    if (layout_.shape.ranks.count == 1) {
      for (const ParameterId id : layout_.calls[call].firsts) add({Kind::kFinishGradient, id});
      return;
    }
    add({Kind::kReduce, call});
    add_reduced();
    reducing_ = &layout_.calls[call];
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
    for (int32_t slice = 0; slice < layout_.slices_of(id); ++slice) {
      if (pass_.pending.update) updates.push_back({Kind::kUpdate, id, slice});
      if (pass_.pending.save) saves.push_back({Kind::kSave, id, slice});
    }
  }

 private:
  std::vector<Use> exchange_uses(const Action& action) const {
    std::vector<Use> uses;
    for (const ParameterId id : layout_.calls[action.subject].parameters) {
      const ParameterEntries& own = layout_.parameters[id];
      if (action.kind == Kind::kGather && own.travels && own.values > 0) {
        uses.push_back({own.weights});
      }
    }
    return uses;
  }

  std::vector<Use> parameter_uses(const Action& action) {
    const ParameterEntries& own = layout_.parameters[action.subject];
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
    if (action.kind == Kind::kRestore) {
      uses = {{own.record, slice, Access::kConsume}, filled, {own.state, slice, Access::kWrite}};
    } else if (action.kind == Kind::kUpdate) {
      const bool blank = own.starts_blank && pass_.pending.first_update;
      uses = {{own.gradient, 0,
               slice + 1 == layout_.slices_of(action.subject) ? Access::kConsume : Access::kRead},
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

  std::vector<Use> call_uses(const Action& action) {
    const StageCall& call = layout_.calls[action.subject];
    const bool forward = action.kind != Kind::kBackward;
    const bool backward = layout_.is_head(call.stage)
                              ? head_pass(layout_, action, pass_.backward).backward
                              : !forward;
    std::vector<Use> uses = call.uses;
    for (const ParameterId id : call.parameters) {
      const ParameterEntries& own = layout_.parameters[id];
      if (own.sink && backward && !own.travels) {
        uses.push_back({*own.sink, 0, continuing(summing_.insert(id).second)});
      }
    }
    const auto use = [&](EntryId id, Access access, bool is_optional = false) {
      if (layout_.entries[id].home == Home::kNone) return;
      activation_uses_.push_back({schedule_.uses.size(), uses.size(), is_optional});
      uses.push_back({id, action.part, access});
    };
    for (const auto [edge, access, is_optional] : forward ? call.forward : call.backward) {
      use(layout_.entry_of(call.stage, edge).value(), access, is_optional);
    }
    const Layout::StageEntries& stage = layout_.stages[call.stage];
    if (!forward && stage.d_input && stage.d_input != stage.d_output) {
      use(*stage.d_input, Access::kWrite);
    }
    for (const auto [id, writes] : stage.bypasses) {
      const Layout::BypassEntries& own = layout_.bypasses[id];
      if (!writes) use(own.value, Access::kRead);
      if (writes && action.kind == Kind::kForward) use(own.value, continuing(call.is_first));
      if (forward || !own.gradient) continue;
      use(*own.gradient, writes ? Access::kRead : continuing(call.stage == own.last_reader));
    }
    return uses;
  }

  // From the end backwards. What no later action reads is consumed, so that it is never written
  // home, or is left out if the call can do without it.
  void find_last_uses() {
    std::vector<bool> is_read(layout_.entries.size() * pass_.micro_batches);
    for (const auto [action, index, is_optional] : activation_uses_ | std::views::reverse) {
      std::vector<Use>& uses = schedule_.uses[action];
      Use& use = uses[index];
      auto&& is_needed = is_read[static_cast<size_t>(use.entry) * pass_.micro_batches + use.part];
      if (!is_needed && is_optional) {
        uses.erase(uses.begin() + static_cast<std::ptrdiff_t>(index));
        continue;
      }
      if (!is_needed && use.access != Access::kWrite) use.access = Access::kConsume;
      is_needed = use.access != Access::kWrite;
    }
  }

  static Access continuing(bool starts) { return starts ? Access::kWrite : Access::kUpdate; }

  struct ActivationUse {
    size_t action = 0;
    size_t index = 0;
    bool is_optional = false;
  };

  const Layout& layout_;
  Pass pass_;
  std::vector<ActivationUse> activation_uses_;
  std::set<ParameterId> summing_;
  const StageCall* reducing_ = nullptr;
  Schedule schedule_;
};

// Spreads the pending updates of a pass between its calls, so that their transfers hide behind
// compute.
//
// The update runs one call ahead of what needs it. State that is on disk is saved while the update
// has it at hand. What is in memory stays unchanged for the whole pass, so its save is spread over
// most of that.
class PendingQueue {
 public:
  PendingQueue(const Layout& layout, const Pass& pass, Builder& builder)
      : layout_(layout), builder_(builder) {
    constexpr double kShareOfPass = 0.75;
    int64_t slices = 0;
    for (const ParameterId id : layout.trained_ids) {
      slices += is_resident(id) ? layout.slices_of(id) : 0;
    }
    const auto expert_calls = std::ranges::count_if(layout.calls, [](const StageCall& call) {
      return call.kind == Call::Kind::kExperts || call.kind == Call::Kind::kMerge;
    });
    const auto actions =
        (std::ranges::count_if(layout.calls, &StageCall::is_first) + expert_calls) *
        pass.micro_batches * (pass.backward ? 2 : 1);
    saves_per_action_ = static_cast<double>(slices) / (kShareOfPass * static_cast<double>(actions));
  }

  void enter(size_t call) {
    if (call >= layout_.calls.size()) return;
    for (const ParameterId id : layout_.calls[call].firsts) {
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

  void add_saves_behind(const StageCall& call) {
    if (!call.tiles.empty()) return;
    for (credit_ += saves_per_action_; credit_ >= 1 && !saves_.empty(); --credit_) {
      add_front(saves_);
    }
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

// All micro-batches pass through a call.
struct Round {
  Kind kind = Kind::kForward;
  int32_t call = 0;
  bool ends_gradients = false;
};

std::vector<Round> list_rounds(const Layout& layout, bool backward) {
  const auto calls = static_cast<int32_t>(layout.calls.size());
  std::vector<Round> rounds(calls);
  for (int32_t index = 0; index < calls; ++index) rounds[index].call = index;
  if (!backward) return rounds;
  rounds.back().ends_gradients = layout.shape.whole_head;
  for (int32_t index = calls - (layout.shape.whole_head ? 2 : 1); index >= 0; --index) {
    const int32_t stage = layout.calls[index].stage;
    if (!layout.stages[stage].d_output) continue;
    if (layout.follows_rebuilt(stage) && layout.calls[index + 1].stage != stage) {
      int32_t rebuilt = index;
      while (layout.calls[rebuilt].stage == stage) --rebuilt;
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
    const int64_t bytes = layout.calls[round.call].gathered_bytes;
    most = std::max(most, bytes + std::exchange(last, bytes));
  }
  return most;
}

HeadPass head_pass(const Layout& layout, const Action& action, bool backward) {
  const bool forward = action.kind == Kind::kForward;
  return {.score = forward,
          .backward = !forward || (backward && layout.shape.whole_head),
          .is_frozen = !layout.is_trained(layout.calls[action.subject].tiles.at(0).id),
          .chunk_rows = layout.shape.head_chunk_rows()};
}

Schedule pass_schedule(const Layout& layout, const Pass& pass) {
  Builder builder(layout, pass);
  PendingQueue pending(layout, pass, builder);
  // A gather is itself one call ahead.
  const size_t lead = layout.shape.ranks.count > 1 ? 2 : 1;
  for (size_t call = 0; call < lead; ++call) {
    pending.enter(call);
    pending.add_urgent(1);
    if (call == 0) builder.add_gather(0);
  }
  const std::vector<Round> rounds = list_rounds(layout, pass.backward);
  for (size_t index = 0; index < rounds.size(); ++index) {
    const auto [kind, call, ends_gradients] = rounds[index];
    if (index + 1 < rounds.size()) builder.add_gather(rounds[index + 1].call);
    pending.enter(index + lead);
    for (int32_t part = 0; part < pass.micro_batches; ++part) {
      if (kind == Kind::kForward) pending.add_urgent(pass.micro_batches - part);
      builder.add({kind, call, part});
      if (kind != Kind::kRebuild) pending.add_saves_behind(layout.calls[call]);
    }
    if (ends_gradients) builder.add_gradients(call);
  }
  builder.add_reduced();
  pending.add_rest();
  return builder.take();
}

Schedule settle_schedule(const Layout& layout, const PendingUpdates& pending) {
  Builder builder(layout, {.pending = pending});
  std::deque<Action> actions;
  for (const ParameterId id : layout.trained_ids) {
    builder.list_pending(id, actions, actions);
  }
  for (const Action& action : actions) builder.add(action);
  return builder.take();
}

Schedule parameter_schedule(const Layout& layout, Kind kind) {
  Builder builder(layout, {});
  for (const ParameterId id : layout.trained_ids) {
    const int32_t parts = kind == Kind::kExport ? 1 : layout.slices_of(id);
    for (int32_t part = 0; part < parts; ++part) builder.add({kind, id, part});
  }
  return builder.take();
}

}  // namespace headrace
