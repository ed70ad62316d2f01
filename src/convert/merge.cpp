#include <ATen/ops/empty.h>

#include <bit>
#include <cmath>

#include "base/checksum.h"
#include "base/parallel.h"
#include "base/random.h"
#include "base/system.h"
#include "convert/conversions.h"
#include "io/atomic_folder.h"
#include "models/adapters/peft.h"
#include "models/loading/source_reader.h"
#include "ops/linear/product.h"
#include "ops/workspace.h"
#include "plan/hardware/ram_check.h"
#include "plan/training/overheads.h"
#include "runtime/compute_scope.h"

namespace headrace {
namespace {

constexpr int64_t kMergedValues = int64_t{1} << 21;

constexpr int64_t kRoundedValues = int64_t{1} << 14;

// A model's weights start on its type's values, so rounding to the nearest would undo every change
// of less than half a step. As in training, each weight has a threshold of its own instead, and
// equals its fp32 value on average. A value that the type has stays as it is. `first` is the place
// of the first value in the tensor that `key` stands for.
Tensor round_unbiased(const Tensor& values, DType type, uint64_t key, int64_t first) {
  if (type == DType::kF32) return values;
  const uint32_t lost_bits = type == DType::kBF16 ? 0xffff : 0x1fff;
  auto* data = values.data_ptr<float>();
  parallel_ranges(values.numel(), kRoundedValues, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const auto threshold = static_cast<uint32_t>(random_bits(key, first + at) & lost_bits);
      data[at] = std::bit_cast<float>((std::bit_cast<uint32_t>(data[at]) + threshold) & ~lost_bits);
    }
  });
  return values.to(scalar_type(type));
}

void check_finite(const Tensor& merged, const Parameter& parameter) {
  const auto [least, most] = merged.aminmax();
  if (std::isfinite(least.item<double>()) && std::isfinite(most.item<double>())) return;
  refuse(
      "{}: merged, tensor \"{}\" has a value that is too large for its type\n  Give --precision "
      "fp32.",
      parameter.source.file->name(), parameter.name);
}

// The parameters that are written in the merge's type, and the tensors that are copied as they are.
struct MergedContents {
  std::vector<ParameterId> ids;
  std::vector<Parameter> parameters;
  StoredTensors copied;
};

// A model that keeps its type also keeps the tensors that it holds in another, such as Qwen3.5's
// decay rates in fp32.
MergedContents contents_of(const Model& model, DType precision) {
  MergedContents contents{.copied = model.unused};
  const bool keeps_type = model.parameters[0].stored_type() == precision;
  for (ParameterId id = 0; id < std::ssize(model.own()); ++id) {
    const Parameter& parameter = model.parameters[id];
    if (keeps_type && !parameter.is_quantised() && parameter.stored_type() != precision &&
        parameter.shape == parameter.tensor_shape() && !model.adapters[0].changes.contains(id)) {
      contents.copied[parameter.name] = parameter.source;
    } else {
      contents.ids.push_back(id);
      contents.parameters.push_back(parameter);
    }
  }
  return contents;
}

class Merger {
 public:
  Merger(const Model& model, const MergedContents& contents, const std::filesystem::path& folder,
         DType precision)
      : model_(model),
        precision_(precision),
        writer_(folder, contents.parameters, precision, false, contents.copied) {}

  // `index` is its place in the contents.
  void write(size_t index, ParameterId id) {
    const Parameter& parameter = model_.parameters[id];
    if (parameter.is_quantised()) {
      for (int64_t at = 0; at < parameter.stored_bytes(); at += kMergedValues) {
        const int64_t count = std::min(kMergedValues, parameter.stored_bytes() - at);
        writer_.write(index, at, reader_.read_bytes(parameter, at, count));
      }
      return;
    }
    const std::map<ParameterId, Adapter::Change>& changes = model_.adapters[0].changes;
    const Adapter::Change change = changes.contains(id) ? changes.at(id) : Adapter::Change();
    // The change to the stored matrix is `left` times `right`.
    Tensor left;
    Tensor right;
    if (change.down != kNoParameter) {
      const Tensor up = whole(change.up).mul_(change.scale);
      const Tensor down = whole(change.down);
      left = parameter.transposed ? down.t() : up;
      right = parameter.transposed ? up.t() : down;
    }
    const Tensor replacements = change.runs.empty() ? Tensor() : whole(change.replacements);
    const int64_t width = parameter.size() / parameter.shape[0];
    for (int64_t first = 0; first < parameter.shape[0]; first += kMergedValues / width) {
      const int64_t count = std::min(kMergedValues / width, parameter.shape[0] - first);
      const Tensor rows =
          reader_
              .read(change.whole != kNoParameter ? model_.parameters[change.whole] : parameter,
                    first * width, count * width)
              .view({count, width})
              .to(at::kFloat);
      if (left.defined()) multiply(left.narrow(0, first, count), right, rows, rows);
      for (const RowRun& run : change.runs) {
        const int64_t end = std::min(run.row + run.count, first + count);
        for (int64_t row = std::max(run.row, first); row < end; ++row) {
          rows[row - first].copy_(replacements[run.place + row - run.row]);
        }
      }
      const Tensor rounded = round_unbiased(rows, precision_, checksum(parameter.name),
                                            (parameter.first_row + first) * width);
      check_finite(rounded, parameter);
      writer_.write(index, first * width,
                    {static_cast<std::byte*>(rounded.data_ptr()), rounded.nbytes()});
    }
  }

  void finish() const { writer_.finish(); }

 private:
  Tensor whole(ParameterId id) {
    const Parameter& parameter = model_.parameters[id];
    const Tensor values = at::empty({parameter.size()}, at::kFloat);
    for (int64_t at = 0; at < parameter.size(); at += kMergedValues) {
      const int64_t count = std::min(kMergedValues, parameter.size() - at);
      values.narrow(0, at, count).copy_(reader_.read(parameter, at, count));
    }
    return values.view(parameter.shape);
  }

  const Model& model_;
  DType precision_;
  SourceReader reader_{kMergedValues * 4};
  WeightsWriter writer_;
};

}  // namespace

void merge_adapter(const Conversion& job, const std::filesystem::path& adapter, DType precision,
                   const SideFiles& side_files, std::optional<int> threads) {
  check_vacant(job.out);
  Model model = open_model(job.source);
  // No adapter changes experts in MXFP4, so those are copied.
  if (model.format != WeightFormat::kPlain || model.prequantised_format != WeightFormat::kPlain) {
    refuse(
        "{}: an adapter cannot be merged into quantised weights\n  Merge it into the unquantised "
        "model, or apply it with --adapter.",
        job.source.string());
  }
  add_stored_adapter(model, adapter);
  const MergedContents contents = contents_of(model, precision);
  int64_t model_bytes = total_bytes(contents.copied);
  for (const Parameter& parameter : contents.parameters) {
    model_bytes += parameter.bytes(precision);
  }
  check_room_for_model(job.out, model_bytes);
  const ComputeScope compute(threads);
  int64_t largest = 0;
  for (const Parameter& parameter : model.trained()) largest = std::max(largest, parameter.size());
  // A slice as it is read, widened, multiplied by a reference and rounded.
  const int64_t working_bytes =
      growth_bytes({}, 0, thread_count(), false) + 2 * largest * 4 + kMergedValues * 16;
  check_ram(working_bytes, job.ram_bytes);
  const int64_t held = resident_bytes();
  const ScopedWorkspace workspace{{"RAM", job.ram_bytes.value_or(held + working_bytes), held}};

  AtomicFolder folder(job.out);
  Merger merger(model, contents, folder.path(), precision);
  const auto total = static_cast<double>(count_values(contents.parameters));
  int64_t done = 0;
  for (size_t index = 0; index < contents.ids.size(); ++index) {
    merger.write(index, contents.ids[index]);
    done += count_values({&contents.parameters[index], 1});
    job.on_progress(static_cast<double>(done) / total);
  }
  merger.finish();
  write_side_files(folder.path(), side_files);
  folder.commit();
}

}  // namespace headrace
