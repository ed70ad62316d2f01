#include "infer/speculate/speculator.h"

#include "base/system.h"

namespace headrace {
namespace {

constexpr int64_t kMostDepth = 48;
constexpr double kLeastReach = 0.01;
constexpr double kRecentShare = 0.06;  // Of one step among the latest.
// Loading the drafter takes about as long as this many passes.
constexpr int64_t kLoadingPasses = 32;

// A parent's rows are followed by those of the child that went on in its blocks.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than kMostDepth
void list_depth_first(Draft& draft, std::span<const int32_t> placed, int32_t parent) {
  for (const int32_t node : placed) {
    if (draft.nodes[node].parent != parent) continue;
    draft.verified.push_back(node);
    draft.nodes[node].row = static_cast<int32_t>(draft.verified.size());
    list_depth_first(draft, placed, node);
  }
}

}  // namespace

Speculator::Speculator(const Model& model, const ServingPlan& plan, PrefixCache& cache,
                       std::span<const BlockPool> pools, std::unique_ptr<DraftModel> loaded,
                       DraftHooks hooks)
    : model_(model), plan_(plan), cache_(cache), pools_(pools), hooks_(std::move(hooks)) {
  if (plan.speculation != Speculation::kOff) costs_.emplace(plan.pass_seconds);
  if (!loaded) return;
  resources_.emplace(loaded->resources);
  if (plan.blocks_beside_draft) withhold_blocks();
  drafter_ = make_model_drafter(std::move(loaded), model, cache, pools, hooks_.listener);
}

// The drafter's memory.

bool Speculator::withhold_blocks() {
  const int64_t kept = plan_.blocks_beside_draft.value();
  if (!cache_.use_blocks(kept)) return false;
  const BlockPool& pool = pools_[0];
  for (int64_t layer = 0; layer < pool.layers; ++layer) {
    release_host_pages(pool.at(layer, static_cast<Slot>(kept)),
                       (pool.slots - kept) * pool.group.layer_bytes);
  }
  return true;
}

void Speculator::share_memory(const Scheduler& scheduler) {
  if (!plan_.blocks_beside_draft) return;
  const int64_t wanted = scheduler.wanted_blocks();
  if (drafter_ && wanted > *plan_.blocks_beside_draft) {
    drafter_.reset();
    cache_.use_blocks(plan_.pool.blocks);
  }
  if (4 * wanted > 3 * *plan_.blocks_beside_draft) calm_passes_ = 0;
  if (drafter_ || ++calm_passes_ < kLoadingPasses || !withhold_blocks()) return;
  drafter_ = make_model_drafter(std::make_unique<DraftModel>(*plan_.draft, resources_.value()),
                                model_, cache_, pools_, hooks_.listener);
}

// Drafting.

// The first step of an answer is left alone, as its token is waited for.
bool Speculator::can_draft(const Piece& piece) {
  const Sequence& sequence = *piece.sequence;
  return sequence.computed + piece.tokens == sequence.length() && piece.tokens <= kBlockTokens &&
         sequence.length() > sequence.prompt_tokens && sequence.cached_tokens &&
         sequence.length() + 1 < sequence.max_length && piece.lenders.empty() &&
         !sequence.table.is_restoring();
}

Prices Speculator::prices_for(int64_t tokens, int64_t most_rows) const {
  Prices prices{acceptance_, 0, std::vector<double>(most_rows + 1)};
  if (hooks_.is_eager) return prices;
  const PassCosts& costs = costs_.value();
  const double plain_seconds = costs.seconds(tokens);
  prices.tokens_per_second =
      std::max(recent_tokens_ / recent_passes_, 1.0) * static_cast<double>(tokens) / plain_seconds;
  prices.least_reach = 1;
  for (int64_t rows = 1; rows <= most_rows; ++rows) {
    prices.of_rows[rows] =
        prices.tokens_per_second * (costs.seconds(tokens + rows) - plain_seconds);
    prices.least_reach =
        std::min(prices.least_reach, prices.of_rows[rows] / static_cast<double>(rows));
  }
  prices.least_reach = std::max(prices.least_reach, kLeastReach);
  prices.usual_threshold = 0.7 * usual_threshold_;
  return prices;
}

void Speculator::place(std::span<const DraftPick> picks) {
  std::map<Draft*, std::vector<int32_t>> placed;
  for (const DraftPick pick : picks) {
    Draft& draft = *pick.draft;
    Branches& branches =
        draft.branches ? *draft.branches
                       : draft.branches.emplace(cache_, draft.sequence.table, draft.root_position);
    if (branches.add(pick.node, pick->parent)) placed[&draft].push_back(pick.node);
  }
  for (const auto& [draft, nodes] : placed) list_depth_first(*draft, nodes, 0);
}

void Speculator::draft(std::span<Piece> pieces, Drafts& drafts) {
  drafting_seconds_ = 0;
  if (!costs_) return;
  const double start_seconds = now_seconds();
  int64_t tokens = 0;
  int64_t logit_rows = 0;
  for (const Piece& piece : pieces) {
    tokens += piece.tokens;
    logit_rows += piece.logit_rows;
  }
  const int64_t most_rows = std::min(plan_.step_tokens - tokens, plan_.logit_rows() - logit_rows);
  const int64_t depth =
      std::min(most_rows, plan_.cache.has_states() ? plan_.pool.draft_states : kMostDepth);
  for (Piece& piece : pieces) {
    if (depth > 0 && can_draft(piece)) piece.draft = &drafts.emplace_back(*piece.sequence, depth);
  }
  if (drafts.empty()) return;
  const Prices prices = prices_for(tokens, most_rows);
  ngrams_.propose(drafts, prices);
  if (drafter_) drafter_->propose(drafts, prices);
  const Prices::Choice choice = prices.choose(drafts);
  usual_threshold_ += 4 * kRecentShare * (std::min(choice.threshold, 1.0) - usual_threshold_);
  place(choice.picks);
  for (Piece& piece : pieces) {
    if (piece.draft != nullptr) piece.draft_rows = std::ssize(piece.draft->verified);
  }
  drafting_seconds_ = now_seconds() - start_seconds;
}

// Learning from a step.

StepRows::States Speculator::needed_states(int64_t running) const {
  return drafter_ ? drafter_->needed_states(running) : StepRows::States::kNone;
}

void Speculator::hand_over_states(std::span<const Piece> pieces, const StepRows& rows,
                                  std::span<const float> states) {
  const auto take = [&](int64_t count) {
    return std::exchange(states, states.subspan(count * model_.hidden))
        .first(count * model_.hidden);
  };
  for (const Piece& piece : pieces) {
    const int64_t known = rows.states == StepRows::States::kOfAll ? piece.tokens : piece.logit_rows;
    const std::span<const float> of_known = take(known);
    const std::span<const float> of_drafted = take(piece.draft_rows);
    std::vector<float> own(of_known.begin(), of_known.end());
    for (const int32_t node : piece.draft != nullptr
                                  ? piece.draft->path_to(piece.draft->last_accepted)
                                  : std::vector<int32_t>()) {
      if (node == 0) continue;
      const auto row =
          of_drafted.subspan((piece.draft->nodes[node].row - 1) * model_.hidden, model_.hidden);
      own.insert(own.end(), row.begin(), row.end());
    }
    if (own.empty() || !piece.is_answered) continue;
    drafter_->take_states(*piece.sequence,
                          piece.sequence->computed - std::ssize(own) / model_.hidden, own);
  }
}

void Speculator::end_step(std::span<const Piece> pieces, const StepRows& rows,
                          std::span<const float> states, double pass_seconds) {
  if (!costs_ || pieces.empty()) return;
  int64_t drafted = 0;
  int64_t accepted = 0;
  bool has_drafts = false;
  for (const Piece& piece : pieces) {
    if (piece.draft == nullptr) continue;
    has_drafts = true;
    drafted += piece.draft_rows;
    accepted += piece.draft->nodes[piece.draft->last_accepted].depth;
    acceptance_.learn(*piece.draft);
    if (drafter_) drafter_->settle(*piece.draft);
  }
  if (rows.states != StepRows::States::kNone) hand_over_states(pieces, rows, states);
  PassCosts& costs = costs_.value();
  costs.add(std::ssize(rows.ids), pass_seconds, rows.ids.size() == rows.logit_rows.size());
  draft_tokens_ += drafted;
  accepted_tokens_ += accepted;
  total_drafting_seconds_ += drafting_seconds_;
  if (!has_drafts) return;
  if (drafter_) drafter_->earn(pass_seconds);
  const int64_t plain = std::ssize(rows.ids) - drafted;
  const double passes = (pass_seconds + drafting_seconds_) / costs.seconds(plain);
  recent_tokens_ +=
      kRecentShare *
      (static_cast<double>(plain + accepted) / static_cast<double>(plain) - recent_tokens_);
  recent_passes_ += kRecentShare * (passes - recent_passes_);
}

void Speculator::remember(const Sequence& sequence) {
  if (costs_) ngrams_.remember(sequence);
}

Json Speculator::statistics() const {
  return {{"draft_tokens", draft_tokens_},
          {"accepted_tokens", accepted_tokens_},
          {"draft_seconds", total_drafting_seconds_},
          {"has_draft_model", drafter_ != nullptr}};
}

}  // namespace headrace
