#include "train/data/micro_batch.h"

#include <numeric>

#include "train/parallel/split_context.h"

namespace headrace {
namespace {

// Indices into the batch.
using Members = std::vector<int64_t>;

int64_t tokens_of(const Members& members, std::span<const int64_t> lengths, const Ranks& ranks) {
  int64_t tokens = 0;
  for (const int64_t index : members) tokens += lengths[index];
  return std::max<int64_t>(tokens, ranks.sequence);
}

// By replica, then micro-batch.
std::vector<std::vector<Members>> cut_batch(std::span<const int64_t> lengths,
                                            const StepShape& shape) {
  std::vector<std::vector<Members>> cuts;
  size_t most = 1;
  for (const Members& dealt : deal_examples(lengths, shape.ranks.replicas())) {
    std::vector<Members>& own = cuts.emplace_back();
    if (dealt.empty()) continue;
    std::vector<int64_t> own_lengths;
    for (const int64_t index : dealt) own_lengths.push_back(lengths[index]);
    const std::vector<size_t> firsts =
        split_micro_batches(own_lengths, shape.micro_batch_tokens() * shape.ranks.sequence);
    for (size_t i = 1; i < firsts.size(); ++i) {
      own.emplace_back(dealt.data() + firsts[i - 1], dealt.data() + firsts[i]);
    }
    if (shape.ranks.splits_experts) most = std::max(most, own.size());
  }
  for (std::vector<Members>& own : cuts) own.resize(std::max(most, own.size()));
  return cuts;
}

// What all micro-batches of a step are packed with.
struct Packer {
  const Batch& batch;
  const StepShape& shape;
  const Model& model;
  c10::Device device;
  const Group& sequence;
  const MediaLoader* load;

  MicroBatch pack(const Members& members, int64_t tokens) const;
};

MicroBatch Packer::pack(const Members& members, int64_t tokens) const {
  const int64_t begin = SplitContext::first_token_of(sequence.rank(), sequence.size(), tokens);
  const int64_t end = SplitContext::first_token_of(sequence.rank() + 1, sequence.size(), tokens);
  std::vector<int64_t> ids;
  std::vector<int64_t> starts{0};
  std::vector<int64_t> rows;
  std::vector<int64_t> targets;
  std::vector<int64_t> owners;
  BatchMedia media;
  for (const int64_t index : members) {
    const Example& example = batch[index];
    for (int64_t i = 1; i < std::ssize(example.labels); ++i) {
      const int64_t row = starts.back() + i - 1;
      if (example.labels[i] == kIgnoredLabel || row < begin || row >= end) continue;
      rows.push_back(row - begin);
      targets.push_back(example.labels[i]);
    }
    owners.resize(rows.size(), index);
    ids.insert(ids.end(), example.ids.begin(), example.ids.end());
    media.add(model, example.media, starts.back(), std::ssize(example.ids), begin, end);
    for (const Medium& own : example.media) {
      if (model.media_id) {
        std::fill_n(ids.begin() + starts.back() + own.first_token, own.tokens, *model.media_id);
      }
    }
    starts.push_back(std::ssize(ids));
  }
  if (starts.back() < tokens) {
    media.add(model, {}, starts.back(), tokens - starts.back(), begin, end);
    starts.push_back(tokens);
  }
  ids.resize(tokens);
  media.finish(model, shape, device, load);
  const MediaTokens marks = std::exchange(media.tokens, {});
  std::vector<int64_t> last_keys = std::exchange(media.last_keys, {});
  std::unique_ptr<const Context> context;
  if (sequence.is_alone()) {
    context = std::make_unique<PackedContext>(ids, std::move(starts), model.ropes, device, marks,
                                              std::move(last_keys));
  } else {
    context = std::make_unique<SplitContext>(ids, std::move(starts), model.ropes, device, sequence,
                                             marks, std::move(last_keys));
  }
  return {std::move(context),
          {to_tensor(rows, device), to_tensor(targets, device)},
          to_tensor(owners, device),
          std::move(media)};
}

}  // namespace

std::vector<std::vector<int64_t>> deal_examples(std::span<const int64_t> lengths, int32_t takers) {
  Members order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t index) { return lengths[index]; });
  std::vector<Members> dealt(takers);
  std::vector<int64_t> tokens(takers);
  for (const int64_t index : order) {
    const auto least = std::ranges::min_element(tokens);
    *least += lengths[index];
    dealt[least - tokens.begin()].push_back(index);
  }
  std::ranges::for_each(dealt, std::ranges::sort);
  return dealt;
}

std::vector<MicroBatch> pack_micro_batches(const Batch& batch, const StepShape& shape,
                                           const Model& model, c10::Device device,
                                           const Group& sequence, const MediaLoader* load) {
  const Ranks& ranks = shape.ranks;
  std::vector<int64_t> lengths;
  std::vector<int64_t> sizes;
  for (const Example& example : batch) {
    lengths.push_back(std::ssize(example.ids));
    sizes.push_back(example.tokens());
  }
  const std::vector<std::vector<Members>> cuts = cut_batch(sizes, shape);
  const Packer packer{batch, shape, model, device, sequence, load};
  std::vector<MicroBatch> packed;
  ByRowKind<int64_t> rows{};
  for (const Members& members : cuts[ranks.own / ranks.sequence]) {
    const size_t index = packed.size();
    MicroBatch& part =
        packed.emplace_back(packer.pack(members, tokens_of(members, lengths, ranks)));
    part.first_rows = rows;
    for (const RowKind kind : kAllRowKinds) rows[kind] += part.rows(kind);
    if (!ranks.splits_experts) continue;
    part.pool_starts = {0};
    for (const std::vector<Members>& replica : cuts) {
      const int64_t first = part.pool_starts.back();
      for (int32_t rank = 1; rank <= ranks.sequence; ++rank) {
        part.pool_starts.push_back(
            first + SplitContext::first_token_of(rank, ranks.sequence,
                                                 tokens_of(replica[index], lengths, ranks)));
      }
    }
  }
  return packed;
}

}  // namespace headrace
