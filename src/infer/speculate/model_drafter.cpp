#include "infer/speculate/model_drafter.h"

#include <numeric>

#include "base/parallel.h"
#include "base/system.h"
#include "plan/serving/speculation_plan.h"

namespace headrace {
namespace {

// Of the times that the best guess is wrong, the share in which the next is right.
constexpr double kSecondChance = 0.4;
constexpr double kHopefulChance = 0.8;
constexpr double kChanceLearning = 0.06;
constexpr double kProbingShare = 0.005;
// Catching up with a sequence is for the sake of about this many of its steps.
constexpr int64_t kStepsAhead = 32;
constexpr int64_t kKeptStates = 64;
// What a token that the model has left out of its guesses is believed.
constexpr float kUnguessed = 2e-3F;

// The expected tokens that a node's children would add, over the threshold that they must pass.
double gain_of(const Draft& draft, int32_t node, double top_chance, double threshold) {
  double known = 0;
  for (const DraftNode& other : draft.nodes) {
    if (other.parent == node) known = std::max<double>(known, other.chance);
  }
  const double reach = draft.nodes[node].reach;
  const double second = reach * (1 - std::max(known, top_chance)) * kSecondChance;
  const double first = std::max(reach * top_chance - std::max(reach * known, threshold), 0.0);
  return first + std::max(second - threshold, 0.0);
}

// Leaves the logits of the best clusters' tokens alone.
void keep_best_clusters(const MtpHead& head, std::span<const float> scores,
                        std::span<float> logits) {
  std::vector<int64_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::nth_element(
      order, order.begin() + head.top_clusters - 1, std::greater(),
      [&](int64_t cluster) { return std::isnan(scores[cluster]) ? 0 : scores[cluster]; });
  const int64_t size = std::ssize(logits) / head.clusters;
  std::vector<std::pair<int64_t, float>> kept;
  for (const int64_t cluster : std::span(order).first(head.top_clusters)) {
    for (const int64_t id : std::span(head.clustered_tokens).subspan(cluster * size, size)) {
      kept.emplace_back(id, logits[id]);
    }
  }
  std::ranges::fill(logits, -INFINITY);
  for (const auto& [id, logit] : kept) logits[id] = logit;
}

std::vector<TokenId> tokens_up_to(DraftPick pick) {
  std::vector<TokenId> tokens = pick.draft->sequence.tokens;
  tokens.pop_back();
  for (const int32_t node : pick.draft->path_to(pick.node)) {
    tokens.push_back(pick.draft->nodes[node].token);
  }
  return tokens;
}

}  // namespace

ModelDrafter::ModelDrafter(std::unique_ptr<DraftModel> loaded, const Model& target,
                           DraftListener listener)
    : loaded_(std::move(loaded)), target_(target), listener_(std::move(listener)) {}

DraftTrack& ModelDrafter::track_of(Sequence& sequence) {
  if (!sequence.draft_state) sequence.draft_state = new_track();
  return static_cast<DraftTrack&>(*sequence.draft_state);
}

// Choosing what to expand.

// Until it has been tried, it is taken to be free.
double ModelDrafter::seconds_of(int64_t rows) const {
  return costs_.is_measured() && rows > 0 ? costs_.seconds(rows) : 0;
}

void ModelDrafter::earn(double seconds) {
  spare_seconds_ = std::min(spare_seconds_ + kProbingShare * seconds, 8 * seconds_of(512));
}

ModelDrafter::Round ModelDrafter::choose_round(Drafts& drafts, const Prices& prices,
                                               double top_chance, bool is_probe) {
  const double threshold = std::max(prices.choose(drafts).threshold, prices.usual_threshold);
  const auto price = [&](int64_t rows) { return prices.tokens_per_second * seconds_of(rows); };
  Round round;
  int64_t roots = 0;
  for (const DraftPick pick : by_reach(drafts, threshold)) {
    const int64_t rows = std::ssize(round.picks);
    if (rows == plan().logit_rows()) break;
    const auto is_parent = [&](DraftPick other) {
      return other.draft == pick.draft && other.node == pick->parent;
    };
    if (pick->is_expanded || pick->depth >= pick.draft->most_depth ||
        (pick.node > 0 && !pick.draft->nodes[pick->parent].is_expanded &&
         std::ranges::none_of(round.picks, is_parent))) {
      continue;
    }
    double gain = gain_of(*pick.draft, pick.node, top_chance, threshold);
    const std::optional<int64_t> owed = pick.node > 0 ? 0 : backlog(*pick.draft);
    if (!owed || (pick.node == 0 && roots == plan().sequences)) continue;
    const auto steps = static_cast<double>(std::min(
        ceil_div(pick.draft->sequence.max_length - pick.draft->root_position, 2), kStepsAhead));
    if (*owed > 0 && !is_probe) gain -= (price(*owed + 1) - price(1)) / steps;
    // The rows of a chain of n-grams lead on to its end, so they are let in for less.
    const double row_price = rows > 0 ? price(rows + 1) - price(rows) : 0;
    if (gain <= row_price && (gain < 0 || pick->reach * (1 - top_chance) <= row_price)) continue;
    round.picks.push_back(pick);
    round.gain += gain;
    round.backlog += *owed;
    roots += pick.node == 0 ? 1 : 0;
  }
  if (round.gain <= price(std::ssize(round.picks))) round.picks.clear();
  return round;
}

void ModelDrafter::propose(Drafts& drafts, const Prices& prices) {
  Round round = choose_round(drafts, prices, top_chance_, false);
  if (round.picks.empty()) {
    round = choose_round(drafts, prices, kHopefulChance, true);
    const double seconds = seconds_of(std::ssize(round.picks) + round.backlog);
    if (seconds > spare_seconds_) return;
    spare_seconds_ -= seconds;
  }
  for (; !round.picks.empty(); round = choose_round(drafts, prices, top_chance_, false)) {
    expand(std::move(round.picks), prices);
  }
  end_drafting();
}

void ModelDrafter::settle(const Draft& draft) {
  if (!draft.nodes[0].is_expanded) return;
  for (const int32_t node : draft.path_to(draft.last_accepted)) {
    const DraftNode* best = nullptr;
    for (const DraftNode& other : draft.nodes) {
      if (other.parent != node || other.evidence.belief == 0) continue;
      if (best == nullptr || other.chance > best->chance) best = &other;
    }
    const int64_t next = draft.position_of(node) + 1;
    if (best == nullptr || next >= draft.sequence.length()) continue;
    top_chance_ +=
        kChanceLearning * ((best->token == draft.sequence.tokens[next] ? 1 : 0) - top_chance_);
  }
  top_chance_ = std::max(top_chance_, 1e-3);
  track_of(draft.sequence).node_states.clear();
  end_step(draft);
}

// A pass.

void ModelDrafter::add_token(Sequence& sequence, int64_t position, bool has_logits,
                             StepRows& rows) {
  const TokenId token = sequence.tokens[position];
  rows.add_token(token < model().vocabulary ? token : 0, position, has_logits,
                 model().adapters.empty() ? std::nullopt : sequence.request.adapter);
  if (!model().mtp) return;
  // It has none for tokens that the target found in its cache.
  const DraftTrack& track = track_of(sequence);
  const int64_t first = (position - 1 - track.first_state) * target_.hidden;
  rows.states_in.resize(rows.states_in.size() + target_.hidden);
  if (first < 0 || first >= std::ssize(track.states)) return;
  std::copy_n(track.states.begin() + first, target_.hidden, rows.states_in.end() - target_.hidden);
}

void ModelDrafter::add_node(Draft& draft, int32_t node, StepRows& rows) {
  const DraftNode& own = draft.nodes[node];
  if (node == 0) {
    add_token(draft.sequence, draft.root_position, true, rows);
    return;
  }
  // An assistant stays at the root's position.
  const bool stays = model().mtp && model().mtp->reads_models_cache;
  rows.add_token(own.token < model().vocabulary ? own.token : 0,
                 draft.position_of(stays ? 0 : node), true,
                 model().adapters.empty() ? std::nullopt : draft.sequence.request.adapter);
  if (!model().mtp) return;
  std::ranges::copy(track_of(draft.sequence).node_states.at(own.parent),
                    std::back_inserter(rows.states_in));
}

std::span<float> ModelDrafter::run(StepRows& rows) {
  if (model().mtp) rows.states = StepRows::States::kOfLogitRows;
  const double start_seconds = now_seconds();
  const std::span<float> logits = loaded_->runner.run(rows, pools(), [](const CachePlace&) {});
  costs_.add(std::ssize(rows.ids), now_seconds() - start_seconds,
             !rows.logit_rows.empty() && rows.ids.size() <= 4 * rows.logit_rows.size());
  return logits;
}

std::vector<Guess> ModelDrafter::guess(DraftPick pick, std::span<float> logits,
                                       std::span<const float> state) const {
  if (const std::optional<MtpHead>& head = model().mtp; head && head->clusters > 0) {
    keep_best_clusters(*head, state.subspan(target_.hidden), logits);
  }
  const Sequence& sequence = pick.draft->sequence;
  const std::vector<TokenId> tokens = tokens_up_to(pick);
  if (listener_) listener_(tokens, {logits.begin(), logits.end()});
  LogitRow row(logits.first(std::min(model().vocabulary, target_.vocabulary)));
  return row.guess(sequence.request.sampling, tokens, sequence.prompt_tokens,
                   pick.node == 0 ? sequence.allowed : "");
}

void ModelDrafter::expand(std::vector<DraftPick> picks, const Prices& prices) {
  // An MTP head needs the state of a node's parent first.
  std::erase_if(picks, [&](DraftPick pick) {
    return model().mtp && pick.node > 0 && !pick.draft->nodes[pick->parent].is_expanded;
  });
  std::erase_if(picks, [&](DraftPick pick) {
    pick->is_expanded = true;
    return pick.draft->position_of(pick.node) >= plan().context_tokens ||
           !place(*pick.draft, pick.node);
  });
  if (picks.empty()) return;
  std::ranges::stable_sort(picks, {}, [](DraftPick pick) {
    return std::pair(pick.draft->sequence.request.adapter, pick.draft->sequence.id);
  });
  StepRows rows(plan().cache);
  for (auto first = picks.begin(); first != picks.end();) {
    Draft& draft = *first->draft;
    std::vector<int32_t> nodes;
    for (; first != picks.end() && first->draft == &draft; ++first) nodes.push_back(first->node);
    add_runs(draft, nodes, rows);
    for (const int32_t node : nodes) add_node(draft, node, rows);
  }
  const std::span<float> logits = run(rows);
  const int64_t width = plan().state_width;
  const auto state_of = [&](int64_t row) {
    return loaded_->runner.states().subspan(row * width, width);
  };
  std::vector<std::vector<Guess>> guesses(picks.size());
  parallel_for(std::ssize(picks), [&](int64_t row) {
    guesses[row] = guess(picks[row], logits.subspan(row * model().vocabulary, model().vocabulary),
                         state_of(row));
  });
  for (int64_t row = 0; row < std::ssize(picks); ++row) {
    const auto [draft, node] = picks[row];
    for (DraftNode& other : draft->nodes) {
      if (other.parent == node) other.evidence.belief = kUnguessed;
    }
    for (const auto& [token, belief] : guesses[row]) {
      draft->evidence_for(node, token).belief = belief;
    }
    if (width > 0) {
      track_of(draft->sequence)
          .node_states[node]
          .assign(state_of(row).begin(), state_of(row).begin() + target_.hidden);
    }
    if (row + 1 == std::ssize(picks) || picks[row + 1].draft != draft) {
      prices.acceptance.rate(*draft);
    }
  }
}

// The target's states.

StepRows::States ModelDrafter::needed_states(int64_t running) const {
  const std::optional<MtpHead>& head = model().mtp;
  if (!head || running > plan().sequences) return StepRows::States::kNone;
  return head->reads_models_cache ? StepRows::States::kOfLogitRows : StepRows::States::kOfAll;
}

void ModelDrafter::take_states(Sequence& sequence, int64_t first, std::span<const float> states) {
  DraftTrack& track = track_of(sequence);
  const int64_t width = target_.hidden;
  if (track.first_state + std::ssize(track.states) / width != first) {
    track.states.clear();
    track.first_state = first;
  }
  track.states.insert(track.states.end(), states.begin(), states.end());
  const int64_t excess = std::ssize(track.states) / width - kKeptStates;
  if (excess <= 0) return;
  if (track.first_state < sequence.prompt_tokens) use_states(sequence);
  track.states = std::vector(track.states.begin() + excess * width, track.states.end());
  track.first_state += excess;
}

}  // namespace headrace
