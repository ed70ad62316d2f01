#include "infer/media_runner.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace headrace {

MediaRunner::Memory::Memory(const Model& model, const ServingPlan& plan,
                            const Allocator& allocate) {
  if (plan.feature_rows > 0) {
    features = allocate(Side::kDevice, plan.feature_bytes(model), "the features of media");
  }
  if (const std::optional<CacheGroup>& group = plan.cache.encoder) {
    const int64_t bytes = round_up(plan.pool.encodings * group->slot_bytes(), kDiskPageBytes);
    encodings = {*group, plan.pool.encodings, allocate(Side::kDevice, bytes, "the KV cache"),
                 group->layers};
  }
}

MediaRunner::MediaRunner(const ServingPlan& plan, ModelRuntime& runtime, Memory memory)
    : model_(runtime.model()),
      plan_(plan),
      runtime_(runtime),
      memory_(std::move(memory)),
      slots_(plan.pool.encodings) {
  for (int64_t slot = 0; slot < plan.pool.encodings; ++slot) {
    std::vector<int32_t>& blocks = tables_.emplace_back(plan.cache.encoder_blocks);
    std::iota(blocks.begin(), blocks.end(), slot * plan.cache.encoder_blocks);
  }
  if (plan.feature_rows == 0) return;
  const Tensor all =
      view_memory(memory_.features.get(), (plan.step_tokens + plan.feature_rows) * model_.hidden,
                  scalar_type(plan.precision), runtime.device().torch_device())
          .view({-1, model_.hidden});
  step_features_ = all.slice(0, 0, plan.step_tokens);
  kept_features_ = all.slice(0, plan.step_tokens);
}

void MediaRunner::place(std::vector<Medium>& media, const Request& request) const {
  place_media(model_.encoders, media, std::ssize(request.prompt), model_.media_refusal);
  for (const Medium& medium : media) {
    const char* name = name_of(medium.modality);
    if (!medium.content) refuse("an {} input has no content", name);
    if (plan_.media_rows == 0) {
      refuse(
          "the model was loaded without its {} encoder, for lack of memory\n  Give more --ram or "
          "--vram.",
          name);
    }
    if (medium.rows > plan_.media_rows) {
      refuse(
          "an {} input makes {} rows, but the budget leaves room for {}\n  Give more --ram or "
          "--vram, or a lower --max-image-pixels.",
          name, medium.rows, plan_.media_rows);
    }
    if (medium.is_bidirectional && request.logprobs &&
        request.first_scored.value_or(INT64_MAX) < medium.end_token()) {
      refuse(
          "the tokens of an image see each other, so scores can start only after the last image");
    }
  }
}

void MediaRunner::prepare(std::span<const Piece> pieces, const std::list<Sequence>& running,
                          StepRows& rows) {
  if (memory_.encodings) {
    attend(pieces, running, rows);
  } else if (std::ranges::any_of(
                 pieces, [](const Piece& own) { return !own.sequence->request.media.empty(); })) {
    splice(pieces, rows);
  }
}

void MediaRunner::encode(std::span<const Need> needs,
                         const std::function<void(EncoderPass&, std::span<const Need>)>& prepare) {
  std::map<std::pair<Modality, std::optional<int32_t>>, std::vector<Need>> alike;
  for (const Need& need : needs) {
    std::vector<Need>& own = alike[{need.medium->modality, need.adapter}];
    if (std::ranges::count(own, need.key, &Need::key) == 0) own.push_back(need);
  }
  for (const auto& [kind, distinct] : alike) {
    const Encoder& encoder = *find_encoder(model_.encoders, kind.first);
    std::vector<Medium> media;
    media.reserve(distinct.size());
    for (const Need& need : distinct) media.push_back(*need.medium);
    for (const std::span<const Medium> group : group_media(encoder, media, plan_.media_rows)) {
      EncoderPass pass{encoder, calls_of(encoder, plan_.calls), group,
                       kind.second ? &model_.adapters[*kind.second] : nullptr};
      prepare(pass, std::span(distinct).subspan(group.data() - media.data(), group.size()));
      pass.run(runtime_);
    }
    encoded_media_ += std::ssize(media);
  }
}

// Features in place of tokens.

void MediaRunner::deliver(const BlockKey& key, const Tensor& features,
                          std::span<const Need> needs) const {
  for (const Need& need : needs) {
    if (need.key != key) continue;
    step_features_.narrow(0, need.place, need.tokens.end - need.tokens.begin)
        .copy_(need.tokens.of(features));
  }
}

void MediaRunner::keep(const BlockKey& key, const Tensor& features) {
  int64_t first = kept_.empty() ? 0 : kept_.back().rows.end;
  if (first + features.size(0) > plan_.feature_rows) first = 0;
  const Reach rows{first, first + features.size(0)};
  std::erase_if(kept_, [&](const Kept& old) {
    return old.rows.begin < rows.end && rows.begin < old.rows.end;
  });
  rows.of(kept_features_).copy_(features);
  kept_.push_back({key, rows});
}

void MediaRunner::splice(std::span<const Piece> pieces, StepRows& rows) {
  const bool has_grids = !model_.ropes.empty() && !model_.ropes[0].axes.empty();
  std::vector<Need> needs;
  int64_t row = 0;
  int64_t features = 0;
  for (const Piece& piece : pieces) {
    const Sequence& sequence = *piece.sequence;
    const int64_t begin = sequence.computed;
    if (has_grids) {
      append_grid_positions(sequence.request.media, begin, begin + piece.tokens,
                            rows.media.grid_positions);
      for (const int64_t drafted :
           std::span(rows.positions).subspan(row + piece.tokens, piece.draft_rows)) {
        append_grid_positions(sequence.request.media, drafted, drafted + 1,
                              rows.media.grid_positions);
      }
    }
    for (size_t index = 0; const Medium& medium : sequence.request.media) {
      const BlockKey& key = sequence.media_keys[index++];
      const int64_t from = std::max(begin, medium.first_token);
      const int64_t to = std::min(begin + piece.tokens, medium.end_token());
      if (from >= to) continue;
      needs.push_back({&medium,
                       key,
                       sequence.request.adapter,
                       {from - medium.first_token, to - medium.first_token},
                       features});
      MediaTokens::Splice& own = rows.media.splices[static_cast<size_t>(medium.modality)];
      for (int64_t place = row + from - begin; place < row + to - begin; ++place) {
        own.tokens.push_back(place);
        own.features.push_back(features++);
        if (model_.media_id) rows.ids[place] = *model_.media_id;
      }
    }
    row += piece.tokens + piece.draft_rows;
  }
  rows.features = step_features_;
  if (needs.empty()) return;

  runtime_.run_on_device("kept features", [&] {
    for (const Kept& own : kept_) deliver(own.key, own.rows.of(kept_features_), needs);
  });
  std::erase_if(
      needs, [&](const Need& need) { return std::ranges::count(kept_, need.key, &Kept::key) > 0; });
  encode(needs, [&](EncoderPass& pass, std::span<const Need> own) {
    pass.take_output = [&, own](const Tensor& output) {
      for (int64_t first = 0; const Need& need : own) {
        const int64_t tokens = need.medium->tokens;
        const Tensor encoded = output.narrow(0, std::exchange(first, first + tokens), tokens);
        deliver(need.key, encoded, needs);
        keep(need.key, encoded);
      }
    };
  });
}

// Cross-attention.

// There is a slot for each sequence that can run, so one is always to be had.
void MediaRunner::attend(std::span<const Piece> pieces, const std::list<Sequence>& running,
                         StepRows& rows) {
  std::vector<Slot> pinned;
  for (const Sequence& sequence : running) {
    if (const std::optional<Slot> slot = slots_.find(sequence.media_keys[0])) {
      slots_.pin(pinned.emplace_back(*slot));
    }
  }
  std::vector<Need> needs;
  std::vector<TokenRun>& runs = rows.runs.emplace_back();
  for (const Piece& piece : pieces) {
    const Sequence& sequence = *piece.sequence;
    const BlockKey& key = sequence.media_keys[0];
    const Medium& medium = sequence.request.media[0];
    if (!slots_.find(key)) {
      slots_.publish(pinned.emplace_back(slots_.take(1).at(0)), key);
      needs.push_back({&medium, key, sequence.request.adapter, {}, pinned.back()});
    }
    runs.push_back({tables_[slots_.find(key).value()], 0, piece.tokens + piece.draft_rows,
                    medium.rows, -1, medium.rows});
  }
  for (const Slot slot : pinned) slots_.unpin(slot);
  const BlockPool& pool = memory_.encodings.value();
  rows.encoder_pool = &pool;

  encode(needs, [&](EncoderPass& pass, std::span<const Need> own) {
    for (const StageCall& call : plan_.calls) {
      if (plan_.cache.places[call.stage].group == CachePlace::kEncoderGroup) {
        pass.calls.push_back(&call);
      }
    }
    pass.take_keys = [&, own](int32_t stage, const Tensor& joined) {
      std::vector<TokenRun> stored;
      for (const Need& need : own) stored.push_back({tables_[need.place], 0, need.medium->rows});
      const std::span layer(pool.at(plan_.cache.places[stage].layer, 0),
                            pool.slots * pool.group.layer_bytes);
      const Qkv qkv = split_qkv(joined, 0);
      store_in_blocks({model_.blocks[stage]->encoder_cache_shape().value().head_dim},
                      {stored, joined.device()},
                      view_bytes(layer, {pool.slots * plan_.cache.encoder_blocks, -1},
                                 plan_.precision, joined.device()),
                      qkv.k, qkv.v);
    };
  });
}

}  // namespace headrace
