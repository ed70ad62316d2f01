#include "plan/expert_uses.h"

namespace headrace {

// The experts' own calls touch neither the stage's input nor its output, which may be on disk.
void add_expert_uses(const Layout& layout, int32_t visit, int32_t part, bool forward,
                     bool in_training, std::vector<Use>& uses) {
  using enum Access;
  using Kind = ExpertCall::Kind;
  const auto kind_at = [&](int32_t index) {
    return layout.visits[index].call.value_or(ExpertCall()).kind;
  };
  const auto use = [&](std::optional<EntryId> id, Access access) {
    if (id) uses.push_back({*id, part, access});
  };
  const int32_t stage = layout.visits[visit].stage;
  const Layout::StageEntries& own = layout.stages[stage];
  const Layout::RoutedEntries& routed = own.routed;
  if (kind_at(visit) == Kind::kRoute) {
    const Access made = forward ? kWrite : kConsume;
    use(own.input, forward && in_training && !layout.follows_rebuilt(stage) ? kRead : kConsume);
    for (const auto id : {routed.normed, routed.routes, routed.sum}) use(id, made);
    if (forward) return;
    use(routed.d_gates, kConsume);
    use(layout.d_hidden, kUpdate);
  } else if (kind_at(visit) == Kind::kMerge && forward) {
    use(routed.sum, kConsume);
    use(layout.stages[stage + 1].input, kWrite);
  } else if (kind_at(visit) == Kind::kMerge) {
    use(own.input, kRead);
    for (const auto id : {routed.normed, routed.sum, routed.d_gates}) use(id, kWrite);
  } else {
    const bool ends = forward && kind_at(visit + 1) == Kind::kMerge;
    use(routed.normed, ends ? kConsume : kRead);
    use(routed.routes, ends && !in_training ? kConsume : kRead);
    use(routed.sum, kUpdate);
    if (in_training && !layout.is_recomputed(stage)) {
      const bool first = kind_at(visit - 1) == Kind::kRoute;
      const Access writing = first ? kWrite : kUpdate;
      const Access reading = first ? kConsume : kRead;
      use(own.saved[0], forward ? writing : reading);
    }
    if (forward) return;
    use(routed.d_gates, kUpdate);
    use(layout.d_hidden, kRead);
  }
}

}  // namespace headrace
