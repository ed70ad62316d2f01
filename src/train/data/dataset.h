#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "io/file.h"
#include "plan/job.h"
#include "train/data/number_file.h"
#include "train/options.h"

namespace headrace {

// As in Transformers: labels[i] is predicted from ids[0..i), unless it is kIgnoredLabel.
struct Example {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;

  // These are as Objective::Needs has them.
  double mark = 0;
  double reference = 0;
  std::shared_ptr<const Example> mismatch;
  std::vector<Medium> media;

  // As DataShape counts them.
  int64_t tokens() const {
    return std::ssize(ids) + (media.size() == 1 && media[0].tokens == 0 ? media[0].rows : 0);
  }
};

inline constexpr int32_t kIgnoredLabel = -100;

using Batch = std::vector<Example>;

inline int64_t tokens_in(const Batch& batch) {
  int64_t tokens = 0;
  for (const Example& example : batch) tokens += example.tokens();
  return tokens;
}

// Tokenised examples in scratch files, so that memory does not grow with their number.
// Not thread-safe.
class Dataset {
 public:
  // Mismatches are cut to `max_length`.
  Dataset(const std::filesystem::path& scratch_folder, int64_t vocabulary,
          const Objective::Needs& needs = {}, int64_t max_length = INT64_MAX);

  // From now on, examples may have media for these. `refusal` is as for place_media.
  void take_media(std::vector<Encoder> encoders, std::string refusal = "");
  // Throws InputError if an id or label is outside the vocabulary, or nothing is to be predicted.
  // Of media it keeps all but the content.
  void append(Example example);

  const DataShape& shape() const { return shape_; }
  bool has_media() const { return media_count_ > 0; }
  int64_t longest_text() const { return shape_.longest - attended_rows_; }
  int64_t group_size() const { return needs_.group_size; }
  // Examples, or groups of them.
  int64_t groups() const { return shape_.examples / group_size(); }
  // Of all ids, labels, marks and media, in order.
  uint64_t fingerprint() const { return fingerprint_; }

  // If the objective needs mismatches: each of these examples gets the answer of the one before it.
  // Returns the indices that the mismatches go by, which follow those of all examples.
  std::vector<int64_t> mismatch(std::span<const int64_t> indices);

  // From now on, examples are read with their references, which this file keeps.
  void use_references(const std::filesystem::path& path, uint64_t key) {
    references_.emplace(File::reopen_private(path, File::Caching::kBuffered), key);
  }
  bool lacks_reference(int64_t index) const;
  void set_reference(int64_t index, double value);

  // These throw DiskError if the files give back something else than was written.
  int64_t length(int64_t index) const { return locate(index).length + attended_rows_; }
  Example read_tokens(int64_t index) const;
  Example read(int64_t index) const;

 private:
  struct Place {
    int64_t first_token = 0;
    int64_t length = 0;
    uint64_t contents_sum = 0;
    uint64_t own_sum = 0;  // Of the fields above, and the example's index.
  };

  void append_media(const Example& example);
  std::vector<Medium> read_media(int64_t index) const;
  Place locate(int64_t index) const;
  int64_t partner_of(int64_t index) const;
  Example read_stored(int64_t index) const;
  Example read_mismatch(int64_t index) const;
  uint64_t contents_sum(int64_t index) const;

  File records_;  // For each example its ids, then its labels.
  File places_;
  File media_;
  File media_ranges_;  // For each example, its first in media_ and its last's successor.
  NumberFile marks_;
  NumberFile partners_;  // The example whose answer its mismatch has.
  std::optional<NumberFile> references_;
  int64_t vocabulary_;
  Objective::Needs needs_;
  int64_t max_length_;
  std::vector<Encoder> encoders_;
  std::string refusal_;
  int64_t attended_rows_ = 0;  // Of each example.
  int64_t media_count_ = 0;
  int64_t next_number_ = 0;
  int64_t stored_tokens_ = 0;
  int64_t longest_prompt_ = 0;
  int64_t longest_answer_ = 0;
  int64_t group_tokens_ = 0;
  DataShape shape_;
  uint64_t fingerprint_ = 0;
};

// Walks through a dataset in steps of whole groups. The order depends on the seed and the epoch
// alone. A step never spans two epochs or rounds, and a group longer than `batch_tokens` is a step
// alone.
class BatchCursor {
 public:
  // Without a seed, examples come in file order.
  BatchCursor(const Dataset& dataset, int64_t batch_tokens, std::optional<uint64_t> seed,
              int64_t taken = 0, int64_t round_groups = INT64_MAX)
      : dataset_(dataset),
        batch_tokens_(batch_tokens),
        seed_(seed),
        taken_(taken),
        round_groups_(round_groups) {}
  // As a run trains.
  BatchCursor(const Dataset& dataset, int64_t batch_tokens, const RunOptions& options,
              int64_t taken = 0)
      : BatchCursor(dataset, batch_tokens, options.shuffle_seed(), taken,
                    options.rounds ? options.rounds->examples : INT64_MAX) {}

  // The indices of the next step's examples.
  std::vector<int64_t> advance();
  Batch read_next();

  // Groups so far. It is all the state that a cursor has.
  int64_t taken() const { return taken_; }
  // Passes over the data so far, with the fraction of the present one.
  double epochs() const {
    return static_cast<double>(taken_) / static_cast<double>(dataset_.groups());
  }
  // An epoch's last round may be short.
  bool is_between_rounds() const { return taken_ % dataset_.groups() % round_groups_ == 0; }

 private:
  const Dataset& dataset_;
  int64_t batch_tokens_;
  std::optional<uint64_t> seed_;
  int64_t taken_;
  int64_t round_groups_;
};

}  // namespace headrace
