#include "plan/training/expert_uses.h"

namespace headrace {
namespace {

class CallUses {
 public:
  using enum Access;
  using CallKind = ExpertCall::Kind;

  CallUses(const Layout& layout, int32_t visit, int32_t part, std::vector<Use>& uses)
      : layout_(layout), visit_(visit), part_(part), uses_(uses) {}

  CallKind kind(int32_t ahead = 0) const {
    return layout_.visits[visit_ + ahead].call.value_or(ExpertCall()).kind;
  }

  void add_router(bool forward, bool in_training) {
    use(own_.input, forward && (routed_.has_shared_mlp || is_kept(in_training)) ? kRead : kConsume);
    for (const auto id : {routed_.normed, routed_.routes, routed_.sum}) {
      use(id, forward ? kWrite : kConsume);
    }
    if (forward) return;
    use(routed_.d_gates, kConsume);
    use(layout_.d_hidden, kUpdate);
  }

  // It touches neither the stage's input nor its output, which may be on disk.
  void add_group(bool forward, bool in_training) {
    const bool ends = forward && kind(1) == CallKind::kMerge;
    use(routed_.normed, ends ? kConsume : kRead);
    use(routed_.routes, ends && !in_training ? kConsume : kRead);
    use(routed_.sum, kUpdate);
    if (in_training && !layout_.is_recomputed(stage_)) {
      const bool first = kind(-1) == CallKind::kRoute;
      const Access writing = first ? kWrite : kUpdate;
      const Access reading = first ? kConsume : kRead;
      use(own_.saved[0], forward ? writing : reading);
    }
    if (forward) return;
    use(routed_.d_gates, kUpdate);
    use(routed_.d_output.value_or(layout_.d_hidden),
        routed_.d_output && kind(-1) == CallKind::kRoute ? kConsume : kRead);
  }

  void add_merge(bool forward, bool in_training) {
    if (forward) {
      if (routed_.has_shared_mlp) use(own_.input, is_kept(in_training) ? kRead : kConsume);
      if (in_training) use(routed_.outcome, kWrite);
      use(routed_.sum, kConsume);
      use(layout_.stages[stage_ + 1].input, kWrite);
      return;
    }
    use(own_.input, kRead);
    for (const auto id : {routed_.normed, routed_.sum, routed_.d_gates, routed_.d_output}) {
      use(id, kWrite);
    }
    use(routed_.outcome, kConsume);
    if (routed_.d_output) use(layout_.d_hidden, routed_.has_shared_mlp ? kUpdate : kRead);
  }

 private:
  // The input, for the backward pass.
  bool is_kept(bool in_training) const { return in_training && !layout_.follows_rebuilt(stage_); }

  void use(std::optional<EntryId> id, Access access) {
    if (id) uses_.push_back({*id, part_, access});
  }

  const Layout& layout_;
  int32_t visit_;
  int32_t part_;
  std::vector<Use>& uses_;
  int32_t stage_ = layout_.visits[visit_].stage;
  const Layout::StageEntries& own_ = layout_.stages[stage_];
  const Layout::RoutedEntries& routed_ = own_.routed;
};

}  // namespace

void add_expert_uses(const Layout& layout, int32_t visit, int32_t part, bool forward,
                     bool in_training, std::vector<Use>& uses) {
  CallUses call(layout, visit, part, uses);
  if (call.kind() == ExpertCall::Kind::kRoute) {
    call.add_router(forward, in_training);
  } else if (call.kind() == ExpertCall::Kind::kExperts) {
    call.add_group(forward, in_training);
  } else {
    call.add_merge(forward, in_training);
  }
}

}  // namespace headrace
