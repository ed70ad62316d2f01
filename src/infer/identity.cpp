#include "infer/identity.h"

#include <algorithm>
#include <fstream>
#include <ranges>

#include "base/checksum.h"
#include "base/random.h"
#include "base/sizes.h"
#include "models/loading/source_reader.h"
#include "ops/linear/quantised.h"
#include "ops/optim/optimizer_state.h"

namespace headrace {
namespace {

// A hash is a sum over runs of this many bytes, so that neither slices nor tiles nor shards change
// it.
int64_t hashed_run_bytes(const Parameter& parameter) {
  const bool is_vector = parameter.shape.size() == 1;
  if (!parameter.is_stored_quantised) {
    return parameter.source.bytes / (is_vector ? 1 : parameter.shape[0]);
  }
  const int64_t panel_values = 16 * parameter.size() / parameter.shape[0];
  return parameter.slice_bytes(
      parameter.transposed || is_vector
          ? parameter.size()
          : round_up(2 * kMiB / size_of(parameter.stored_type()), panel_values));
}

// All that decides a parameter's share of the hash, without reading it.
std::optional<std::string> describe_source(const Parameter& parameter) {
  const StoredTensor& source = parameter.source;
  std::string text = fmt::format("{} {} {} {}", parameter.name, source.type_name,
                                 parameter.first_row, hashed_run_bytes(parameter));
  const FilePieces whole = {{source.file, source.offset, source.bytes}};
  for (const FilePiece& piece : source.pieces.empty() ? whole : source.pieces) {
    const std::optional<std::string> version = piece.file ? piece.file->version() : std::nullopt;
    if (!version) return std::nullopt;
    text += fmt::format(" {} {} {}", *version, piece.offset, piece.bytes);
  }
  return to_hex(checksum(text));
}

// A memo is a hash, and a checksum that ties it to its sources. One that is missing, torn or cannot
// be written only costs the reading again.

std::filesystem::path memo_path(const std::filesystem::path& folder, const std::string& sources) {
  return folder / ("v1-" + to_hex(checksum(sources)));
}

uint64_t memo_check(const std::string& sources, uint64_t sum) {
  return checksum(sources + to_hex(sum));
}

std::optional<uint64_t> read_memo(const std::filesystem::path& folder, const std::string& sources) {
  uint64_t sum = 0;
  uint64_t check = 0;
  std::ifstream(memo_path(folder, sources)) >> std::hex >> sum >> check;
  return check == memo_check(sources, sum) ? std::optional(sum) : std::nullopt;
}

void write_memo(const std::filesystem::path& folder, const std::string& sources, uint64_t sum) {
  std::error_code ignored;
  create_directories(folder, ignored);
  std::ofstream(memo_path(folder, sources))
      << fmt::format("{} {}\n", to_hex(sum), to_hex(memo_check(sources, sum)));
}

}  // namespace

ModelIdentity::ModelIdentity(const Model& model, DType precision, Options options)
    : model_(model),
      precision_(precision),
      options_(std::move(options)),
      parts_(2 + model.adapters.size()) {
  options_.covers_encoders = options_.covers_encoders && model.head && !model.encoders.empty();
  if (!options_.covers_encoders) parts_.back() = {0, true, std::nullopt};
  if (!options_.covers_weights) {
    for (size_t index = 0; index < parts_.size(); ++index) parts_[index] = {index, true};
    return;
  }
  const std::optional<std::filesystem::path>& folder = options_.memo_folder;
  if (!folder) return;
  for (ParameterId id = 0; id < std::ssize(model.parameters); ++id) {
    std::optional<std::string>& sources = parts_[part_of(id)].sources;
    const std::optional<std::string> own = describe_source(model.parameters[id]);
    sources = sources && own ? std::optional(std::move(*sources) + *own) : std::nullopt;
  }
  for (Share& part : parts_) {
    if (!part.sources) continue;
    if (const std::optional<uint64_t> sum = read_memo(*folder, *part.sources)) part = {*sum, true};
  }
}

size_t ModelIdentity::part_of(ParameterId id) const {
  if (id < std::ssize(model_.own()) && model_.parameters[id].part != Part::kLanguageModel) {
    return parts_.size() - 1;
  }
  return std::ranges::count_if(
      model_.adapters, [id](const Adapter& adapter) { return adapter.first_parameter <= id; });
}

void ModelIdentity::add(ParameterId id, int64_t offset, std::span<const std::byte> bytes) {
  const Parameter& parameter = model_.parameters[id];
  const int64_t run_bytes = hashed_run_bytes(parameter);
  HEADRACE_CHECK(offset % run_bytes == 0, "ModelIdentity: byte {} of {} starts no run of {}",
                 offset, parameter.label(), run_bytes);
  uint64_t place = checksum(parameter.name + parameter.source.type_name) + parameter.first_row +
                   offset / run_bytes;
  uint64_t& sum = parts_[part_of(id)].sum;
  for (int64_t at = 0; at < std::ssize(bytes); at += run_bytes) {
    sum += random_bits(checksum(&bytes[at], std::min(run_bytes, std::ssize(bytes) - at)), place++);
  }
}

void ModelIdentity::read_weights(const std::function<void(double)>& on_progress) {
  const auto step_of = [](const Parameter& parameter) {
    return round_up(8 * kMiB, hashed_run_bytes(parameter));
  };
  SourceReader reader(std::ranges::max(model_.parameters | std::views::transform(step_of)));
  for (ParameterId id = 0; id < std::ssize(model_.parameters); ++id) {
    if (!needs(id)) continue;
    const Parameter& parameter = model_.parameters[id];
    const int64_t bytes = parameter.stored_bytes();
    const int64_t step = step_of(parameter);
    for (int64_t offset = 0; offset < bytes; offset += step) {
      add(id, offset, reader.read_unchecked(parameter, offset, std::min(step, bytes - offset)));
    }
    on_progress((id + 1.0) / static_cast<double>(model_.parameters.size()));
  }
}

std::vector<std::string> ModelIdentity::finish() {
  for (Share& part : parts_) {
    if (std::exchange(part.is_known, true)) continue;
    if (options_.memo_folder && part.sources) {
      write_memo(*options_.memo_folder, *part.sources, part.sum);
    }
  }
  const uint64_t format =
      model_.format == WeightFormat::kPlain ? 0 : checksum(name_of(model_.format));
  std::vector<std::string> identities = {fmt::format("{} {} {}", to_hex(format + parts_[0].sum),
                                                     name_of(precision_), options_.config)};
  if (options_.has_int8_cache) identities[0] += " int8 cache";
  for (size_t index = 0; index < model_.adapters.size(); ++index) {
    identities.push_back(fmt::format("{} adapter {} {}", identities[0],
                                     to_hex(parts_[index + 1].sum),
                                     model_.adapters[index].describe()));
  }
  return identities;
}

std::string ModelIdentity::of_encoders() const {
  return options_.covers_encoders ? "encoders " + to_hex(parts_.back().sum) : "";
}

std::vector<std::string> fingerprints_of(std::vector<std::string> identities,
                                         const std::string& of_encoders) {
  for (std::string& identity : identities) {
    identity = to_hex(checksum(identity.append(of_encoders)));
  }
  return identities;
}

}  // namespace headrace
