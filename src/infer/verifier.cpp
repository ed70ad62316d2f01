#include "infer/verifier.h"

#include <algorithm>

#include "base/parallel.h"
#include "infer/sampler.h"

namespace headrace {
namespace {

bool awaits_guide(const Sequence& sequence) {
  return sequence.request.is_guided && sequence.guided != sequence.length();
}

void mark_failed(Output& output, std::string cause) {
  output.finish = Finish::kFailed;
  output.error = std::move(cause);
}

// The verified node that has the sequence's next token, or -1.
int32_t next_node(const Piece& piece) {
  const Sequence& sequence = *piece.sequence;
  if (piece.draft_rows == 0 || sequence.computed == sequence.length()) return -1;
  const Draft& draft = *piece.draft;
  const int32_t node = draft.child(draft.last_accepted, sequence.tokens[sequence.computed]);
  return node >= 0 && draft.nodes[node].row > 0 ? node : -1;
}

}  // namespace

std::vector<std::string> Verifier::consult(std::span<Sequence* const> sequences) {
  if (sequences.empty()) return {};
  std::vector<GuideQuery> queries;
  for (const Sequence* own : sequences) {
    queries.push_back(
        {own->id, own->guided > 0 ? std::optional(own->tokens.back()) : std::nullopt});
  }
  std::vector<GuideAnswer> answers = guide_(queries);
  std::vector<std::string> errors;
  for (size_t i = 0; i < sequences.size(); ++i) {
    Sequence& sequence = *sequences[i];
    GuideAnswer& answer = answers.at(i);
    const auto is_unknown = [&](TokenId id) { return id < 0 || id >= vocabulary_; };
    if (std::ranges::any_of(answer.forced, is_unknown)) answer.error = "it forces an unknown token";
    if (!errors.emplace_back(std::move(answer.error)).empty()) continue;
    answer.forced.resize(
        std::min<size_t>(answer.forced.size(), sequence.max_length - sequence.length()));
    std::ranges::copy(answer.forced, std::back_inserter(sequence.tokens));
    sequence.guided = sequence.length();
    sequence.allowed = std::move(answer.allowed);
  }
  return errors;
}

void Verifier::consult_guide(std::vector<Output>& outputs) {
  std::vector<Sequence*> asking;
  for (Sequence& sequence : scheduler_.running()) {
    if (awaits_guide(sequence)) asking.push_back(&sequence);
  }
  std::vector<std::string> errors = consult(asking);
  for (size_t i = 0; i < asking.size(); ++i) {
    if (errors[i].empty()) continue;
    outputs.push_back({asking[i]->id, {}, asking[i]->cached_tokens.value_or(0)});
    mark_failed(outputs.back(), std::move(errors[i]));
    scheduler_.remove(asking[i]->id);
  }
}

void Verifier::answer(std::span<Piece> pieces, std::span<float> logits,
                      std::span<const RequestId> spoiled, std::vector<Output>& outputs) {
  std::deque<Walk> all;
  std::vector<Walk*> walks;
  for (int64_t row = 0; Piece& piece : pieces) {
    const Sequence& sequence = *piece.sequence;
    row += piece.logit_rows + piece.draft_rows;
    if (std::ranges::count(spoiled, sequence.id) > 0) continue;
    all.push_back({piece,
                   row - piece.draft_rows - 1,
                   piece.tokens,
                   piece.logit_rows,
                   {.id = sequence.id,
                    .cached_tokens = sequence.cached_tokens.value_or(0),
                    .draft_tokens = piece.draft_rows}});
    walks.push_back(&all.back());
  }
  for (; !walks.empty(); follow_drafts(walks)) {
    std::vector<std::optional<Token>> tokens = sample(walks, logits);
    std::span<std::optional<Token>> rest = tokens;
    for (Walk* walk : walks) {
      advance(*walk, std::exchange(rest, rest.subspan(walk->logit_rows)).first(walk->logit_rows));
    }
  }
  for (Walk& walk : all) {
    if (walk.output.finish != Finish::kFailed) end_step(walk);
    outputs.push_back(std::move(walk.output));
  }
}

// For each row, the token that follows it: a known one, or else a drawn one.
std::vector<std::optional<Token>> Verifier::sample(std::span<Walk* const> walks,
                                                   std::span<float> logits) const {
  struct Place {
    const Sequence* sequence;
    int64_t position;
    int64_t row;
  };
  std::vector<Place> places;
  for (const Walk* walk : walks) {
    const Sequence* sequence = walk->piece.sequence;
    const Draft* draft = walk->piece.draft;
    const int64_t last =
        walk->root_row + (draft != nullptr ? draft->nodes[draft->last_accepted].row : 0);
    for (int64_t back = walk->logit_rows - 1; back >= 0; --back) {
      places.push_back({sequence, sequence->computed + walk->tokens - back, last - back});
    }
  }
  std::vector<std::optional<Token>> tokens(places.size());
  parallel_for(std::ssize(places), [&](int64_t i) {
    const Sequence& sequence = *places[i].sequence;
    const Request& request = sequence.request;
    LogitRow row(logits.subspan(places[i].row * vocabulary_, vocabulary_));
    if (!row.is_finite()) return;
    if (request.logprobs) row.score(*request.logprobs, request.watched);
    const std::optional<TokenId> id =
        places[i].position < sequence.length()
            ? sequence.tokens[places[i].position]
            : row.sample(request.sampling, sequence.tokens, sequence.prompt_tokens,
                         sequence.allowed, request.logprobs && request.scores_allowed);
    if (id) tokens[i] = row.token(*id);
  });
  return tokens;
}

void Verifier::advance(Walk& walk, std::span<std::optional<Token>> tokens) {
  Sequence& sequence = *walk.piece.sequence;
  Output& output = walk.output;
  const int64_t answered = std::max(sequence.emitted, sequence.prompt_tokens);
  sequence.computed += walk.tokens;
  // Forced tokens that need no score have no row of their own.
  for (; !sequence.request.logprobs && sequence.emitted < sequence.length(); ++sequence.emitted) {
    output.tokens.push_back({sequence.tokens[sequence.emitted]});
  }
  for (std::optional<Token>& token : tokens) {
    if (sequence.emitted == sequence.max_length) break;
    if (!token) {
      mark_failed(output, "no token can follow: the logits are not finite, or none is allowed");
      return;
    }
    if (sequence.emitted++ == sequence.length()) {
      sequence.tokens.push_back(token->id);
      if (std::ranges::count(sequence.request.end_ids, token->id) > 0) {
        output.finish = Finish::kEndToken;
      }
    }
    output.tokens.push_back(std::move(*token));
  }
  output_tokens_ += std::max<int64_t>(sequence.emitted - answered, 0);
  // A request for no tokens still has its prompt computed, which fills the cache.
  if (output.finish == Finish::kNotYet && sequence.emitted == sequence.max_length &&
      !tokens.empty()) {
    output.finish = Finish::kLength;
  }
}

// Leaves those whose next token has a row, and moves them on to it. A guide is asked what it would
// be in the next step, so it never has to take a token back.
void Verifier::follow_drafts(std::vector<Walk*>& walks) {
  std::erase_if(walks, [](const Walk* walk) {
    return walk->output.finish != Finish::kNotYet || next_node(walk->piece) < 0;
  });
  std::vector<Sequence*> asking;
  std::vector<Output*> outputs;
  for (Walk* walk : walks) {
    if (!awaits_guide(*walk->piece.sequence)) continue;
    asking.push_back(walk->piece.sequence);
    outputs.push_back(&walk->output);
  }
  std::vector<std::string> errors = consult(asking);
  for (size_t i = 0; i < errors.size(); ++i) {
    if (!errors[i].empty()) mark_failed(*outputs[i], std::move(errors[i]));
  }
  std::erase_if(walks, [](const Walk* walk) { return walk->output.finish == Finish::kFailed; });
  for (Walk* walk : walks) {
    const Sequence& sequence = *walk->piece.sequence;
    walk->piece.draft->last_accepted = next_node(walk->piece);
    walk->tokens = 1;
    walk->logit_rows = sequence.computed >= sequence.first_logit_row() ? 1 : 0;
    ++walk->output.accepted_tokens;
  }
}

void Verifier::end_step(Walk& walk) {
  Sequence& sequence = *walk.piece.sequence;
  const std::span<const TokenId> computed = std::span(sequence.tokens).first(sequence.computed);
  walk.piece.is_answered = true;
  Draft* draft = walk.piece.draft;
  if (draft == nullptr || !draft->branches) {
    cache_.end_step(sequence.table, computed);
    return;
  }
  scheduler_.add_resume_points(sequence, draft->root_position + 1, sequence.computed);
  draft->branches->keep(draft->last_accepted, computed);
}

}  // namespace headrace
