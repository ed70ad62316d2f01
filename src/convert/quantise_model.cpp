#include "convert/conversions.h"
#include "io/atomic_folder.h"
#include "io/json.h"
#include "models/loading/source_reader.h"
#include "ops/linear/quantised.h"
#include "plan/hardware/ram_check.h"
#include "plan/training/overheads.h"
#include "runtime/compute_scope.h"

namespace headrace {
namespace {

constexpr int64_t kQuantisedValues = int64_t{1} << 21;

// What is not quantised keeps its type.
SafetensorsWriter::Tensor tensor_for(const Parameter& parameter) {
  if (parameter.is_quantised()) return {parameter.label(), {parameter.bytes({})}};
  return {parameter.label(), parameter.shape, parameter.stored_type()};
}

SideFiles marked(SideFiles files, WeightFormat format) {
  Json config = Json::parse(files.at("config.json"));
  config[kQuantisedKey] = {{"format", name_of(format)}, {"version", kQuantisedVersion}};
  files["config.json"] = config.dump(2) + "\n";
  return files;
}

}  // namespace

std::string quantise_model(const Conversion& job, WeightFormat format, const SideFiles& side_files,
                           std::optional<int> threads) {
  check_vacant(job.out);
  if (const Model own = build_model(Config::read(job.source / "config.json"));
      own.is_stored_quantised || own.prequantised_format != WeightFormat::kPlain) {
    refuse("{} is quantised already\n  Give the model that it was made from.", job.source.string());
  }
  const Model model = open_model(job.source, format);
  std::vector<SafetensorsWriter::Tensor> tensors;
  int64_t source_bytes = 0;
  int64_t bytes = 0;
  int64_t most_bytes = 0;
  for (const Parameter& parameter : model.parameters) {
    tensors.push_back(tensor_for(parameter));
    source_bytes += parameter.stored_bytes();
    bytes += parameter.bytes(parameter.stored_type());
    const int64_t slice = parameter.slice_bytes(kQuantisedValues);
    most_bytes = std::max(
        {most_bytes, slice, parameter.is_quantised() ? quantised_offset(parameter, slice) : 0});
  }
  check_room_for_model(job.out, bytes);
  const ComputeScope compute(threads);
  // A slice as it is read, widened from fp16, and quantised.
  check_ram(growth_bytes({}, 0, thread_count(), false) + 4 * most_bytes, job.ram_bytes);

  AtomicFolder folder(job.out);
  SafetensorsWriter writer(folder.path(), tensors);
  SourceReader reader(most_bytes);
  std::vector<std::byte> codes(most_bytes);
  int64_t done = 0;
  for (ParameterId id = 0; id < std::ssize(model.parameters); ++id) {
    const Parameter& parameter = model.parameters[id];
    const int64_t step = parameter.slice_bytes(kQuantisedValues);
    for (int64_t at = 0; at < parameter.stored_bytes(); at += step) {
      const std::span slice =
          reader.read_bytes(parameter, at, std::min(step, parameter.stored_bytes() - at));
      if (!parameter.is_quantised()) {
        writer.write(id, at, slice);
        continue;
      }
      load_quantised(parameter, slice, codes);
      writer.write(id, quantised_offset(parameter, at),
                   std::span(codes).first(quantised_offset(parameter, std::ssize(slice))));
    }
    done += parameter.stored_bytes();
    job.on_progress(static_cast<double>(done) / static_cast<double>(source_bytes));
  }
  writer.finish();
  write_side_files(folder.path(), marked(side_files, format));
  folder.commit();
  return to_text({{"weights", name_of(format)},
                  {"parameters", model.parameter_count()},
                  {"source_bytes", source_bytes},
                  {"bytes", bytes}});
}

}  // namespace headrace
