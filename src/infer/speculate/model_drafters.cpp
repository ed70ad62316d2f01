// The kinds of ModelDrafter.

#include "infer/speculate/model_drafter.h"
#include "plan/serving/speculation_plan.h"

namespace headrace {
namespace {

// A smaller model, or an MTP head with a layer of keys. It has a cache of its own, which it brings
// up to date only when it drafts.
class CachingDrafter final : public ModelDrafter {
 public:
  CachingDrafter(std::unique_ptr<DraftModel> loaded, const Model& target, DraftListener listener)
      : ModelDrafter(std::move(loaded), target, std::move(listener)) {}

 protected:
  struct Track final : DraftTrack {
    explicit Track(PrefixCache& of) : cache(of) {}
    ~Track() override { release(); }
    Track(const Track&) = delete;
    Track& operator=(const Track&) = delete;

    void release() {
      branches.reset();
      if (std::exchange(is_admitted, false)) cache.release(table);
      computed = 0;
    }

    PrefixCache& cache;
    BlockTable table;
    bool is_admitted = false;
    int64_t computed = 0;
    std::optional<Branches> branches;
  };

  std::unique_ptr<DraftTrack> new_track() override { return std::make_unique<Track>(cache_); }
  Track& own_track(Sequence& sequence) { return static_cast<Track&>(track_of(sequence)); }
  std::span<const BlockPool> pools() const override { return loaded().pools; }

  // A head's first row takes the second token.
  int64_t skipped() const { return model().mtp ? 1 : 0; }
  std::span<const TokenId> tokens_of(const Sequence& sequence) const {
    return std::span(sequence.tokens).subspan(skipped());
  }

  std::optional<int64_t> backlog(const Draft& draft) override {
    if (model().mtp && draft.sequence.computed != draft.root_position) return std::nullopt;
    Track& track = own_track(draft.sequence);
    const int64_t known =
        track.is_admitted ? track.computed : draft.sequence.cached_tokens.value_or(0);
    return std::max<int64_t>(draft.root_position - skipped() - known, 0);
  }

  void add_known(Sequence& sequence, int64_t end, bool has_root, StepRows& rows) {
    Track& track = own_track(sequence);
    const int64_t tokens = end - track.computed;
    const int64_t point =
        (sequence.prompt_tokens - kTokensThatMayChange - skipped()) / kBlockTokens;
    if (point * kBlockTokens > track.computed && point * kBlockTokens <= end) {
      cache_.add_resume_point(track.table, tokens_of(sequence), point, ResumePoint::kLikely);
    }
    for (size_t group = 0; group < track.table.groups.size(); ++group) {
      rows.runs[group].push_back({track.table.groups[group].slots, track.computed, tokens,
                                  track.table.full * kBlockTokens});
    }
    if (cache_.layout().has_states()) {
      rows.routes.push_back(track.table.route(track.computed, tokens));
    }
    for (; track.computed < end - (has_root ? 1 : 0); ++track.computed) {
      add_token(sequence, track.computed + skipped(), false, rows);
    }
  }

  // Computes all but the last `left` of the first `end` tokens. Returns false if there is no room.
  bool catch_up(Sequence& sequence, int64_t end, int64_t left) {
    Track& track = own_track(sequence);
    const std::span<const TokenId> tokens = tokens_of(sequence).first(end);
    if (!track.is_admitted) {
      track.table = {.root = sequence.table.root};
      if (cache_.admit(track.table, {tokens, end - 1}) != PrefixCache::Admission::kAdmitted) {
        return false;
      }
      track.is_admitted = true;
      track.computed = std::min(track.table.full * kBlockTokens, end - 1);
    }
    for (;;) {
      const int64_t wanted = end - track.computed <= left
                                 ? end
                                 : std::min(end - 1, track.computed + plan().step_tokens);
      const int64_t reached = cache_.grow(track.table, end) ? cache_.reach(track.table, wanted) : 0;
      if (reached == end) return true;
      if (reached <= track.computed) break;
      StepRows rows(plan().cache);
      add_known(sequence, reached, false, rows);
      run(rows);
      cache_.end_step(track.table, tokens.first(reached));
    }
    track.release();
    return false;
  }

  // The last few known tokens share the root's pass.
  bool place(const Draft& draft, int32_t node) override {
    Track& track = own_track(draft.sequence);
    if (node > 0) return track.branches && track.branches->add(node, draft.nodes[node].parent);
    const int64_t root = draft.root_position - skipped();
    if (!catch_up(draft.sequence, root + 1, kMostDraftRows)) return false;
    track.branches.emplace(cache_, track.table, root);
    return true;
  }

  void add_runs(const Draft& draft, std::span<const int32_t> nodes, StepRows& rows) override {
    const bool has_root = nodes[0] == 0;
    if (has_root) add_known(draft.sequence, draft.root_position + 1 - skipped(), true, rows);
    own_track(draft.sequence)
        .branches.value()
        .append(nodes.subspan(has_root ? 1 : 0), has_root, rows);
  }

  // A head computes accepted tokens again, from the target's states in place of its own.
  void end_step(const Draft& draft) override {
    Track& track = own_track(draft.sequence);
    if (!track.branches) return;
    int32_t last = model().mtp ? 0 : draft.last_accepted;
    while (!track.branches->has(last)) last = draft.nodes[last].parent;
    track.computed = draft.position_of(last) + 1 - skipped();
    track.branches->keep(last, tokens_of(draft.sequence).first(track.computed));
    track.branches.reset();
  }

  void use_states(Sequence& sequence) override {
    const int64_t end = std::min(sequence.computed, sequence.length() - 1);
    if (end > own_track(sequence).computed && end < plan().context_tokens) {
      catch_up(sequence, end, 1);
    }
  }

 private:
  PrefixCache cache_{plan().cache, plan().pool, std::vector<Tiers>(plan().cache.groups.size()),
                     plan().step_tokens, false};
};

// The target itself in fewer bits. It goes on from the target's own keys, values and state, and
// writes only to slots that are given back before the target runs.
class CopyDrafter final : public ModelDrafter {
 public:
  CopyDrafter(std::unique_ptr<DraftModel> loaded, const Model& target, PrefixCache& cache,
              std::span<const BlockPool> pools, DraftListener listener)
      : ModelDrafter(std::move(loaded), target, std::move(listener)),
        cache_(cache),
        pools_(pools) {}

 protected:
  std::span<const BlockPool> pools() const override { return pools_; }

  std::optional<int64_t> backlog(const Draft& draft) override {
    return draft.sequence.computed == draft.root_position ? std::optional(0) : std::nullopt;
  }

  bool place(const Draft& draft, int32_t node) override {
    return scratch_.try_emplace(&draft, cache_, draft.sequence.table, draft.root_position, true)
        .first->second.add(node, draft.nodes[node].parent);
  }

  void add_runs(const Draft& draft, std::span<const int32_t> nodes, StepRows& rows) override {
    scratch_.at(&draft).append(nodes, false, rows);
  }

  void end_drafting() override { scratch_.clear(); }

 private:
  PrefixCache& cache_;
  std::span<const BlockPool> pools_;
  std::map<const Draft*, Branches> scratch_;
};

// Gemma 4's head. Every row attends to what the target has computed, and to nothing else.
class AssistantDrafter final : public ModelDrafter {
 public:
  AssistantDrafter(std::unique_ptr<DraftModel> loaded, const Model& target,
                   std::span<const BlockPool> pools, DraftListener listener)
      : ModelDrafter(std::move(loaded), target, std::move(listener)), pools_(pools) {}

 protected:
  std::span<const BlockPool> pools() const override { return pools_; }

  std::optional<int64_t> backlog(const Draft& draft) override {
    return draft.sequence.computed == draft.root_position ? std::optional(0) : std::nullopt;
  }

  bool place(const Draft& draft, int32_t node) override {
    return node == 0 || track_of(draft.sequence).node_states.contains(draft.nodes[node].parent);
  }

  void add_runs(const Draft& draft, std::span<const int32_t> nodes, StepRows& rows) override {
    const std::vector<BlockTable::Held>& groups = draft.sequence.table.groups;
    for (size_t group = 0; group < groups.size(); ++group) {
      rows.runs[group].insert(
          rows.runs[group].end(), nodes.size(),
          {groups[group].slots, draft.root_position - 1, 1, draft.root_position});
    }
  }

 private:
  std::span<const BlockPool> pools_;
};

}  // namespace

std::unique_ptr<ModelDrafter> make_model_drafter(std::unique_ptr<DraftModel> loaded,
                                                 const Model& target, PrefixCache& cache,
                                                 std::span<const BlockPool> pools,
                                                 DraftListener listener) {
  if (loaded->draft.has_own_cache) {
    return std::make_unique<CachingDrafter>(std::move(loaded), target, std::move(listener));
  }
  if (loaded->model.mtp) {
    return std::make_unique<AssistantDrafter>(std::move(loaded), target, pools,
                                              std::move(listener));
  }
  return std::make_unique<CopyDrafter>(std::move(loaded), target, cache, pools,
                                       std::move(listener));
}

}  // namespace headrace
