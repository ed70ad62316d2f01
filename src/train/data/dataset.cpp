#include "train/data/dataset.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "base/random.h"

namespace headrace {
namespace {

uint64_t checksum_of(const Example& example) {
  const int64_t bytes = 4 * std::ssize(example.ids);
  uint64_t sum = checksum(example.labels.data(), bytes, checksum(example.ids.data(), bytes));
  for (const Medium& own : example.media) {
    const std::array facts = {own.first_token, own.height, own.width, own.rows, own.tokens};
    sum = checksum(facts.data(), sizeof facts, checksum(own.digest.data(), sizeof own.digest, sum));
  }
  return sum;
}

// All that comes before its first label.
int64_t prompt_length(const Example& example) {
  const auto is_label = [](int32_t id) { return id != kIgnoredLabel; };
  return std::find_if(example.labels.begin() + 1, example.labels.end(), is_label) -
         example.labels.begin();
}

}  // namespace

Dataset::Dataset(const std::filesystem::path& scratch_folder, int64_t vocabulary,
                 const Objective::Needs& needs, int64_t max_length)
    : records_(File::scratch(scratch_folder)),
      places_(File::scratch(scratch_folder)),
      media_(File::scratch(scratch_folder)),
      media_ranges_(File::scratch(scratch_folder)),
      marks_(File::scratch(scratch_folder), 0),
      partners_(File::scratch(scratch_folder), 0),
      vocabulary_(vocabulary),
      needs_(needs),
      max_length_(max_length) {}

void Dataset::take_media(std::vector<Encoder> encoders, std::string refusal) {
  encoders_ = std::move(encoders);
  refusal_ = std::move(refusal);
  if (!encoders_.empty() && encoders_[0].is_attended()) {
    attended_rows_ = encoders_[0].geometry.max_rows;
  }
}

void Dataset::append_media(const Example& example) {
  if (encoders_.empty()) return;
  const std::array<int64_t, 2> range = {media_count_, media_count_ + std::ssize(example.media)};
  media_ranges_.write(shape_.examples * int64_t{sizeof range}, range.data(), sizeof range);
  for (const MediumFacts& own : example.media) {
    media_.write(media_count_++ * int64_t{sizeof own}, &own, sizeof own);
    const bool is_new = own.number >= next_number_;
    next_number_ = std::max(next_number_, own.number + 1);
    for (const RowKind kind : std::span(kAllRowKinds).subspan(1)) {
      RowCounts& counts = shape_.rows[kind];
      counts.longest = std::max(counts.longest, rows_in(own, kind));
      counts.distinct += is_new ? rows_in(own, kind) : 0;
    }
  }
  for (const RowKind kind : kAllRowKinds) {
    const bool is_text = kind == RowKind::kTokens;
    if (is_text && attended_rows_ == 0) continue;
    RowCounts& counts = shape_.rows[kind];
    const int64_t rows = is_text ? std::ssize(example.ids) : rows_in(example.media, kind);
    counts.total += rows;
    counts.densest =
        std::max(counts.densest, static_cast<double>(rows) / static_cast<double>(example.tokens()));
    if (is_text) counts.longest = std::max(counts.longest, rows);
  }
}

std::vector<Medium> Dataset::read_media(int64_t index) const {
  std::array<int64_t, 2> range{};
  if (has_media()) media_ranges_.read(index * int64_t{sizeof range}, range.data(), sizeof range);
  if (range[0] < 0 || range[0] > range[1] || range[1] > media_count_) {
    throw DiskError(media_ranges_,
                    fmt::format("the media of example {} are not where they were", index));
  }
  std::vector<Medium> media(range[1] - range[0]);
  for (MediumFacts& own : media) media_.read(range[0]++ * int64_t{sizeof own}, &own, sizeof own);
  return media;
}

void Dataset::append(Example example) {
  const int64_t index = shape_.examples;
  const int64_t length = std::ssize(example.ids);
  const auto is_token = [this](int32_t id) { return id >= 0 && id < vocabulary_; };
  const auto is_label = [&](int32_t id) { return id == kIgnoredLabel || is_token(id); };
  if (std::ssize(example.labels) != length) {
    refuse("example {}: {} labels for {} ids", index, example.labels.size(), length);
  }
  if (!std::ranges::all_of(example.ids, is_token) ||
      !std::ranges::all_of(example.labels, is_label)) {
    refuse("example {}: an id is outside the vocabulary of {}", index, vocabulary_);
  }
  if (length < 2 || std::none_of(example.labels.begin() + 1, example.labels.end(), is_token)) {
    refuse("example {}: no trainable token", index);
  }
  place_media(encoders_, example.media, length, refusal_);
  for (const Medium& own : example.media) {
    if (needs_.mismatches) {
      refuse("this objective pairs prompts with other answers, and takes no media");
    }
    if (std::ranges::any_of(std::span(example.labels).subspan(own.first_token, own.tokens),
                            is_token)) {
      refuse("example {}: the tokens of an {} input have labels", index, name_of(own.modality));
    }
  }

  append_media(example);
  Place place{std::exchange(stored_tokens_, stored_tokens_ + length), length, checksum_of(example)};
  place.own_sum = checksum(&place, offsetof(Place, own_sum), index);
  records_.write(8 * place.first_token, example.ids.data(), 4 * length);
  records_.write(8 * place.first_token + 4 * length, example.labels.data(), 4 * length);
  places_.write(index * int64_t{sizeof place}, &place, sizeof place);
  fingerprint_ = checksum(&place, sizeof place, fingerprint_);
  if (needs_.marks) {
    marks_.put(index, index, example.mark);
    fingerprint_ = checksum(&example.mark, sizeof example.mark, fingerprint_);
  }
  ++shape_.examples;
  const int64_t tokens = example.tokens();
  shape_.tokens += tokens;
  const int64_t labels = std::count_if(example.labels.begin() + 1, example.labels.end(), is_token);
  shape_.labels += labels;
  shape_.densest =
      std::max(shape_.densest, static_cast<double>(labels) / static_cast<double>(tokens));
  shape_.longest = std::max(shape_.longest, tokens);
  shape_.squared_lengths += static_cast<double>(tokens * tokens);
  group_tokens_ = (index % group_size() == 0 ? 0 : group_tokens_) + tokens;
  shape_.longest_group = std::max(shape_.longest_group, group_tokens_);
  if (!needs_.mismatches) return;
  // Any prompt may meet any answer.
  longest_prompt_ = std::max(longest_prompt_, prompt_length(example));
  longest_answer_ = std::max(longest_answer_, length - prompt_length(example));
  shape_.longest =
      std::max(shape_.longest, std::min(longest_prompt_ + longest_answer_, max_length_));
  shape_.densest = 1;
}

// One that is alone takes its neighbour's in the file.
std::vector<int64_t> Dataset::mismatch(std::span<const int64_t> indices) {
  std::vector<int64_t> made;
  if (!needs_.mismatches) return made;
  int64_t before = indices.size() > 1 ? indices.back() : (indices[0] + groups() - 1) % groups();
  for (const int64_t index : indices) {
    partners_.put(index, index, static_cast<double>(std::exchange(before, index)));
    made.push_back(shape_.examples + index);
  }
  return made;
}

int64_t Dataset::partner_of(int64_t index) const {
  return std::llround(partners_.at(index, index));
}

Example Dataset::read_mismatch(int64_t index) const {
  Example own = read_stored(index);
  const Example other = read_stored(partner_of(index));
  const int64_t prompt = prompt_length(own);
  for (const auto part : {&Example::ids, &Example::labels}) {
    std::vector<int32_t>& values = own.*part;
    values.resize(prompt);
    values.insert(values.end(), (other.*part).begin() + prompt_length(other), (other.*part).end());
    values.resize(std::min(std::ssize(values), shape_.longest));
  }
  return own;
}

uint64_t Dataset::contents_sum(int64_t index) const {
  return index < shape_.examples ? locate(index).contents_sum : checksum_of(read_tokens(index));
}

bool Dataset::lacks_reference(int64_t index) const {
  return references_ && !references_->find(index, contents_sum(index));
}

void Dataset::set_reference(int64_t index, double value) {
  if (references_) references_->put(index, contents_sum(index), value);
}

Dataset::Place Dataset::locate(int64_t index) const {
  Place place;
  places_.read(index * int64_t{sizeof place}, &place, sizeof place);
  if (place.own_sum != checksum(&place, offsetof(Place, own_sum), index)) {
    throw DiskError(places_,
                    fmt::format("the place of example {} does not match its checksum", index));
  }
  return place;
}

Example Dataset::read_tokens(int64_t index) const {
  return index < shape_.examples ? read_stored(index) : read_mismatch(index - shape_.examples);
}

Example Dataset::read_stored(int64_t index) const {
  const Place place = locate(index);
  const int64_t length = place.length;
  Example example{std::vector<int32_t>(length), std::vector<int32_t>(length)};
  records_.read(8 * place.first_token, example.ids.data(), 4 * length);
  records_.read(8 * place.first_token + 4 * length, example.labels.data(), 4 * length);
  example.media = read_media(index);
  if (checksum_of(example) != place.contents_sum) {
    throw DiskError(records_, fmt::format("example {} does not match its checksum", index));
  }
  return example;
}

Example Dataset::read(int64_t index) const {
  const auto with_reference = [this](int64_t own) {
    Example example = read_tokens(own);
    if (references_) example.reference = references_->at(own, contents_sum(own));
    return example;
  };
  Example example = with_reference(index);
  if (needs_.marks) example.mark = marks_.at(index, index);
  if (needs_.mismatches) {
    example.mismatch = std::make_shared<Example>(with_reference(shape_.examples + index));
  }
  return example;
}

std::vector<int64_t> BatchCursor::advance() {
  const int64_t size = dataset_.groups();
  const int64_t each = dataset_.group_size();
  std::vector<int64_t> indices;
  for (int64_t tokens = 0; indices.empty() || !is_between_rounds(); ++taken_) {
    const int64_t first =
        each *
        (seed_ ? permute(taken_ % size, size, random_bits(*seed_, taken_ / size)) : taken_ % size);
    for (int64_t i = 0; i < each; ++i) tokens += dataset_.length(first + i);
    if (tokens > batch_tokens_ && !indices.empty()) break;
    for (int64_t i = 0; i < each; ++i) indices.push_back(first + i);
  }
  return indices;
}

Batch BatchCursor::read_next() {
  Batch batch;
  for (const int64_t index : advance()) batch.push_back(dataset_.read(index));
  return batch;
}

}  // namespace headrace
