#include "infer/engine.h"

#include <algorithm>

#include <fmt/ranges.h>

#include "base/system.h"

namespace headrace {
namespace {

// A shorter step says more about the weights' trip from memory than about its tokens.
constexpr int64_t kTimedPrefillTokens = 2 * kBlockTokens;
// A pool in the host's memory is touched as it fills. This much is made ready for the first prompt.
constexpr int64_t kReadyBlocks = 256;

CacheOptions with_identity(CacheOptions options, const ServingPlan& plan) {
  options.identity.covers_encoders = plan.media_rows > 0;
  options.identity.has_int8_cache = plan.cache.is_int8();
  options.identity.covers_weights |= options.outlasts_process();
  return options;
}

std::unique_ptr<DraftModel> load_draft(const ServingPlan& plan, const Resources& resources) {
  if (!plan.draft) return nullptr;
  resources.ram.charge(plan.draft->ram_bytes - plan.lent_bytes(), "the draft");
  return std::make_unique<DraftModel>(*plan.draft, resources);
}

// Nothing for a step that may wait for blocks.
std::optional<StepLoad> load_of(std::span<const Piece> pieces) {
  StepLoad load;
  for (const Piece& piece : pieces) {
    if (piece.sequence->table.is_restoring()) return std::nullopt;
    load.add_run(static_cast<double>(piece.sequence->computed),
                 static_cast<double>(piece.tokens + piece.draft_rows));
    load.logit_rows += static_cast<double>(piece.logit_rows + piece.draft_rows);
  }
  return pieces.empty() ? std::nullopt : std::optional(load);
}

}  // namespace

Engine::Engine(const Model& model, const ServingPlan& plan, const Resources& resources,
               const CacheOptions& options, Guide guide, DraftHooks hooks)
    : model_(model),
      plan_(plan),
      on_action_(resources.on_action),
      options_(with_identity(options, plan)),
      allocate_(std::bind_front(&Resources::allocate, resources)),
      draft_(load_draft(plan, resources)),
      runtime_(load(resources)),
      speculator_(model, plan, cache_, pools_, std::move(draft_), std::move(hooks)),
      verifier_(model.vocabulary, cache_, scheduler_, std::move(guide)) {
  const int64_t ready = std::min(kReadyBlocks, plan.blocks_beside_draft.value_or(INT64_MAX));
  for (const BlockPool& pool : std::span(pools_).first(plan.cache.paged().size())) {
    for (int64_t layer = 0; resources.device.shares_host_memory() && layer < pool.layers; ++layer) {
      std::fill_n(pool.at(layer, 0), std::min(ready, pool.slots) * pool.group.layer_bytes,
                  std::byte{0});
    }
  }
  if (!plan.pool_layers || keeps_no_cache()) return;
  for (BlockPool& home : make_pools(plan, Side::kHost, allocate_)) {
    spills_.emplace_back(resources.device, pools_[spills_.size()], std::move(home));
  }
}

Engine::Engine(ModelRuntime& weights, const ServingPlan& plan)
    : model_(weights.model()),
      plan_(plan),
      allocate_([&weights](Side side, int64_t bytes, std::string_view) {
        return weights.borrow(side, bytes);
      }),
      runtime_(weights) {}

ModelRuntime& Engine::load(const Resources& resources) {
  ModelRuntime& runtime =
      own_weights_.emplace(model_, plan_, plan_.slots, plan_.workspace_bytes, resources);
  runtime.load([](ParameterId) { return true; }, false,
               {std::bind_front(&ModelIdentity::needs, &identity_),
                std::bind_front(&ModelIdentity::add, &identity_)});
  return runtime;
}

void Engine::check(const Request& request) const {
  const int64_t length = std::ssize(request.prompt);
  if (length == 0) refuse("the prompt is empty");
  if (length + std::min<int64_t>(request.max_tokens, 1) > plan_.context_tokens) {
    refuse("the prompt has {} tokens, which leaves no room in the context of {}", length,
           plan_.context_tokens);
  }
  const auto check_id = [&](TokenId id) {
    if (id >= 0 && id < model_.vocabulary) return;
    refuse("token {} is outside the model's vocabulary of {}", id, model_.vocabulary);
  };
  std::ranges::for_each(request.prompt, check_id);
  std::ranges::for_each(request.watched, check_id);
  std::ranges::for_each(request.sampling.first_suppressed, check_id);
  if (const std::optional<Timestamps>& rules = request.sampling.timestamps) {
    for (const TokenId id : {rules->first_id - 1, rules->first_id, rules->end_id}) check_id(id);
  }
  std::vector<Medium> media = request.media;
  media_.place(media, request);
  std::ranges::for_each(request.sampling.logit_bias | std::views::keys, check_id);
  if (request.max_tokens < 0 || request.logprobs.value_or(0) < 0) refuse("a count is negative");
  if (request.first_scored.value_or(1) < 1) refuse("the first token of a prompt has no score");
  if (request.adapter && (request.adapter < 0 || request.adapter >= std::ssize(model_.adapters))) {
    refuse("there is no adapter {}", *request.adapter);
  }
  if (request.is_guided && !verifier_.has_guide()) {
    refuse("a request is guided, but the engine has no guide");
  }
  if (request.kept_tokens.value_or(0) < 0) refuse("a count is negative");
  const int64_t rows = length - std::min(request.first_scored.value_or(length), length) + 1;
  if (keeps_no_cache() && (request.max_tokens > 1 || request.is_guided ||
                           length > plan_.step_tokens || rows > plan_.sequences)) {
    refuse("the request takes more than one step, and this plan keeps no cache between them");
  }
}

void Engine::add(RequestId id, Request request) {
  check(request);
  media_.place(request.media, request);
  Sequence sequence{.id = id, .tokens = std::exchange(request.prompt, {})};
  sequence.prompt_tokens = sequence.length();
  sequence.max_length =
      sequence.length() + std::min(request.max_tokens, plan_.context_tokens - sequence.length());
  sequence.emitted = sequence.length();
  if (request.logprobs) {
    sequence.emitted = std::min(sequence.emitted, request.first_scored.value_or(INT64_MAX));
  }
  sequence.table.root = root_key(identities_[request.adapter.value_or(-1) + 1], request.cache_salt);
  for (const Medium& own : request.media) {
    const std::string content =
        fmt::format("{} {} {} {} {} {}", identity_.of_encoders(), name_of(own.modality), own.height,
                    own.width, fmt::join(std::array{own.mean, own.deviation}, ""),
                    std::string_view(own.digest.data(), own.digest.size()));
    sequence.media_keys.push_back(with_medium(sequence.table.root, content));
    sequence.table.media.emplace_back(own.first_token / kBlockTokens,
                                      fmt::format("{} {}", own.first_token, content));
  }
  if (request.kept_tokens) sequence.table.kept = *request.kept_tokens / kBlockTokens;
  if (keeps_no_cache()) sequence.table.kept = 0;
  sequence.request = std::move(request);
  scheduler_.add(std::move(sequence));
}

std::vector<Output> Engine::step() {
  std::vector<Output> outputs;
  speculator_.share_memory(scheduler_);
  std::vector<Piece> pieces = scheduler_.next_step([&] { verifier_.consult_guide(outputs); });
  peak_blocks_ = std::max(peak_blocks_, cache_.held_blocks());
  std::ranges::stable_sort(pieces, {},
                           [](const Piece& piece) { return piece.sequence->request.adapter; });
  Drafts drafts;
  speculator_.draft(pieces, drafts);
  StepRows rows = rows_of(pieces);
  media_.prepare(pieces, scheduler_.running(), rows);
  const double start_seconds = now_seconds();
  const std::optional<StepLoad> load = load_of(pieces);
  const std::span<float> logits = compute(rows);
  const double pass_seconds = now_seconds() - start_seconds;
  const std::vector<RequestId> spoiled = finish_restores();
  verifier_.answer(pieces, logits, spoiled, outputs);
  if (load) costs_.add(*load, now_seconds() - start_seconds);
  speculator_.end_step(pieces, rows, runner_.states(), pass_seconds);
  drafts.clear();

  for (const RequestId id : spoiled) scheduler_.set_back(id);
  std::erase_if(outputs, [](const Output& output) {
    return output.tokens.empty() && output.finish == Finish::kNotYet;
  });
  for (const Output& output : outputs) {
    if (output.finish != Finish::kNotYet) cancel(output.id);
  }
  cache_.sink(pieces.empty());
  return outputs;
}

void Engine::cancel(RequestId id) {
  const auto found = std::ranges::find(scheduler_.running(), id, &Sequence::id);
  if (found != scheduler_.running().end()) speculator_.remember(*found);
  scheduler_.remove(id);
}

// Tokens that see each other are a run of their own.
void Engine::add_runs(const Piece& piece, StepRows& rows) const {
  const Sequence& sequence = *piece.sequence;
  const int64_t end = sequence.computed + piece.tokens;
  int64_t next = sequence.computed;
  const auto add_up_to = [&](int64_t token, bool is_bidirectional) {
    if (token <= next) return;
    for (size_t group = 0; group < plan_.cache.paged().size(); ++group) {
      rows.runs[group].push_back({sequence.table.groups[group].slots, next, token - next,
                                  piece.stored, piece.lenders.empty() ? -1 : piece.lenders[group],
                                  is_bidirectional ? token : 0});
    }
    next = token;
  };
  for (const Medium& medium : sequence.request.media) {
    if (!medium.is_bidirectional || medium.first_token >= end) continue;
    add_up_to(medium.first_token, false);
    add_up_to(medium.end_token(), true);
  }
  add_up_to(end, false);
}

StepRows Engine::rows_of(std::span<const Piece> pieces) {
  StepRows rows(plan_.cache);
  rows.states = speculator_.needed_states(scheduler_.running_count());
  for (const Piece& piece : pieces) {
    const Sequence& sequence = *piece.sequence;
    const int64_t end = sequence.computed + piece.tokens;
    for (int64_t position = sequence.computed; position < end; ++position) {
      rows.add_token(sequence.tokens[position], position, position >= end - piece.logit_rows,
                     sequence.request.adapter);
    }
    add_runs(piece, rows);
    if (plan_.cache.has_states()) {
      rows.routes.push_back(sequence.table.route(sequence.computed, piece.tokens));
    }
    computed_prompt_tokens_ +=
        std::clamp<int64_t>(sequence.prompt_tokens - sequence.computed, 0, piece.tokens);
    if (piece.draft_rows == 0) continue;
    const Draft& draft = *piece.draft;
    for (const int32_t node : draft.verified) {
      rows.add_token(draft.nodes[node].token, draft.position_of(node), true,
                     sequence.request.adapter);
    }
    draft.branches.value().append(draft.verified, true, rows);
  }
  return rows;
}

std::span<float> Engine::compute(const StepRows& rows) {
  if (rows.ids.empty()) return {};
  const double start_seconds = now_seconds();
  for (size_t group = 0; group < spills_.size(); ++group) spills_[group].begin(rows.runs[group]);
  const std::span<float> logits = runner_.run(rows, pools_, [this](const CachePlace& place) {
    if (on_action_) on_action_(1);
    spills_.empty() ? cache_.await(place) : spills_[place.group].await(place.layer);
  });
  for (LayerSpill& spill : spills_) spill.finish();
  if (std::ssize(rows.ids) >= kTimedPrefillTokens) {
    cache_.note_prefill(std::ssize(rows.ids), now_seconds() - start_seconds);
  }
  ++steps_;
  return logits;
}

// Returns the sequences that were given a damaged block.
std::vector<RequestId> Engine::finish_restores() {
  std::vector<RequestId> spoiled;
  for (Sequence& sequence : scheduler_.running()) {
    if (!cache_.finish_restore(sequence.table)) {
      spoiled.push_back(sequence.id);
    } else if (!sequence.cached_tokens) {
      sequence.cached_tokens = sequence.computed;
      prompt_tokens_ += sequence.prompt_tokens;
      cached_tokens_ += sequence.computed;
    }
  }
  return spoiled;
}

bool Engine::write_behind(bool wait) {
  cache_.sink(wait);
  return cache_.is_sinking();
}

Json Engine::statistics() {
  const Pager::Counters pager = runtime_.pager().counters();
  int64_t spilled_bytes = 0;
  for (const LayerSpill& spill : spills_) spilled_bytes += spill.moved_bytes();
  Json figures = {{"running", scheduler_.running_count()},
                  {"waiting", scheduler_.waiting_count()},
                  {"preemptions", scheduler_.preemptions()},
                  {"steps", steps_},
                  {"step_costs", costs_.costs()},
                  {"prompt_tokens", prompt_tokens_},
                  {"cached_tokens", cached_tokens_},
                  {"output_tokens", verifier_.output_tokens()},
                  {"weight_read_bytes", pager.disk_read_bytes},
                  {"weight_wait_seconds", pager.wait_seconds},
                  {"cache", cache_.statistics()},
                  {"computed_prompt_tokens", computed_prompt_tokens_},
                  {"peak_kv_tokens", peak_blocks_ * kBlockTokens},
                  {"kv_spilled_bytes", spilled_bytes},
                  {"encoded_media", media_.encoded_media()}};
  figures.update(runner_.statistics());
  figures.update(speculator_.statistics());
  return figures;
}

}  // namespace headrace
