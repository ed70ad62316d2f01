#include "train/micro_batch.h"

#include "plan/layout.h"

namespace headrace {
namespace {

MicroBatch pack(std::span<const Example> examples, int64_t first_example, const Rope& rope,
                c10::Device device) {
  std::vector<int64_t> ids;
  std::vector<int64_t> starts{0};
  std::vector<int64_t> rows;
  std::vector<int64_t> targets;
  std::vector<int64_t> owners;
  for (const Example& example : examples) {
    for (int64_t i = 1; i < std::ssize(example.labels); ++i) {
      if (example.labels[i] == kIgnoredLabel) continue;
      rows.push_back(starts.back() + i - 1);
      targets.push_back(example.labels[i]);
    }
    owners.resize(rows.size(), first_example++);
    ids.insert(ids.end(), example.ids.begin(), example.ids.end());
    starts.push_back(std::ssize(ids));
  }
  return {PackedContext(ids, std::move(starts), rope, device),
          {to_tensor(rows, device), to_tensor(targets, device)},
          to_tensor(owners, device)};
}

}  // namespace

std::vector<MicroBatch> pack_micro_batches(const Batch& batch, int64_t max_tokens, const Rope& rope,
                                           c10::Device device) {
  std::vector<int64_t> lengths;
  for (const Example& example : batch) lengths.push_back(std::ssize(example.ids));
  const std::vector<size_t> firsts = split_micro_batches(lengths, max_tokens);
  std::vector<MicroBatch> packed;
  int64_t tokens = 0;
  for (size_t i = 1; i < firsts.size(); ++i) {
    MicroBatch& part =
        packed.emplace_back(pack(std::span(batch).subspan(firsts[i - 1], firsts[i] - firsts[i - 1]),
                                 static_cast<int64_t>(firsts[i - 1]), rope, device));
    part.first_token = std::exchange(tokens, tokens + part.tokens());
  }
  return packed;
}

}  // namespace headrace
