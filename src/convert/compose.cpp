#include <cmath>

#include "base/checksum.h"
#include "base/random.h"
#include "convert/conversions.h"
#include "io/atomic_folder.h"
#include "models/encoders/encoders.h"
#include "plan/hardware/ram_check.h"

namespace headrace {
namespace {

// What an encoder's tensors start with in the checkpoints that have one.
constexpr std::array kEncoderStarts = {"model.encoder.", "model.vision_model.",
                                       "vision_model.",  "vision_tower.vision_model.",
                                       "dinov2.",        "",
                                       "encoder."};

Json config_of_encoder(const std::filesystem::path& folder, Modality modality) {
  Json config = read_json_object(folder / "config.json");
  const std::string type = config.value("model_type", "");
  const bool has_siglip =
      type == "siglip" || type == "idefics3" || type == "smolvlm" || type == "gemma3";
  if (has_siglip) {
    config = config.value("vision_config", Json::object());
    config["model_type"] = "siglip_vision_model";
  }
  const bool is_audio = type == "whisper";
  const bool is_image = has_siglip || type == "siglip_vision_model" || type == "dinov2";
  if (!(modality == Modality::kAudio ? is_audio : is_image)) {
    refuse("{}: a model of the type \"{}\" is no {} encoder\n  Supported: {}.", folder.string(),
           type, name_of(modality), modality == Modality::kAudio ? "Whisper" : "SigLIP, DINOv2");
  }
  if (config.contains(kQuantisedKey) || config.contains("quantization_config")) {
    refuse("{}: this encoder is quantised\n  Give the model that it was made from.",
           folder.string());
  }
  return config;
}

void take_encoder(const Model& model, Modality modality, const std::filesystem::path& folder,
                  StoredTensors& copies) {
  const StoredTensors tensors = read_safetensors_folder(folder);
  const std::string prefix = composed_prefix(modality);
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.name.starts_with(prefix)) continue;
    const std::string own = parameter.name.substr(prefix.size());
    const auto* const start = std::ranges::find_if(
        kEncoderStarts, [&](const char* text) { return tensors.contains(text + own); });
    if (start == kEncoderStarts.end()) {
      refuse("{}: tensor \"{}\" is missing, though config.json implies it", folder.string(), own);
    }
    check_source(parameter, copies[parameter.name] = tensors.at(*start + own));
  }
}

// Matrices start as PyTorch's do, norms at one and biases at zero.
std::vector<float> first_values(const Parameter& parameter, uint64_t seed) {
  std::vector<float> values(parameter.size(), parameter.name.ends_with(".bias") ? 0 : 1);
  if (parameter.shape.size() == 1) return values;
  const uint64_t key = random_bits(seed, checksum(parameter.name));
  const double bound = 1 / std::sqrt(parameter.inputs());
  for (uint64_t index = 0; float& value : values) {
    value = static_cast<float>(
        (static_cast<double>(random_bits(key, index++) >> 11) * 0x1p-52 - 1) * bound);
  }
  return values;
}

}  // namespace

std::string compose_model(const Conversion& job,
                          const std::map<Modality, std::filesystem::path>& encoders,
                          int64_t projector_layers, uint64_t seed, SideFiles side_files) {
  check_vacant(job.out);
  const Model source = open_model(job.source, std::nullopt, false);
  if (!source.encoders.empty()) refuse("{}: this is not a language model", job.source.string());
  if (source.is_stored_quantised) {
    refuse("{} is quantised\n  Compose the model that it was made from, and quantise the result.",
           job.source.string());
  }
  Json config = Json::parse(side_files.at("config.json"));
  Json& added = config[kComposedKey];
  added["version"] = kComposedVersion;
  for (const auto& [modality, folder] : encoders) {
    if (added.contains(name_of(modality))) {
      refuse("{}: it has an {} encoder already", job.source.string(), name_of(modality));
    }
    added[name_of(modality)]["encoder"] = config_of_encoder(folder, modality);
    if (modality == Modality::kAudio) {
      added[name_of(modality)]["projector_layers"] = projector_layers;
    }
  }
  side_files["config.json"] = config.dump(2) + "\n";
  const Model model =
      build_model(Config::parse(side_files["config.json"], "the composed config.json"));

  StoredTensors copies = read_safetensors_folder(job.source);
  for (const auto& [modality, folder] : encoders) take_encoder(model, modality, folder, copies);
  std::vector<Parameter> fresh;
  int64_t largest = 0;
  for (const Parameter& parameter : model.parameters) {
    const auto is_its = [&](const auto& own) {
      return parameter.name.starts_with(projector_prefix(own.first));
    };
    if (std::ranges::none_of(encoders, is_its)) continue;
    largest = std::max(largest, fresh.emplace_back(parameter).size());
  }
  const int64_t bytes = total_bytes(copies) + 4 * count_values(fresh);
  check_room_for_model(job.out, bytes);
  check_ram(4 * largest + 8 * kMiB, job.ram_bytes);

  AtomicFolder folder(job.out);
  WeightsWriter writer(folder.path(), fresh, DType::kF32, false, copies);
  for (size_t index = 0; index < fresh.size(); ++index) {
    const std::vector<float> values = first_values(fresh[index], seed);
    writer.write(index, 0, std::as_bytes(std::span(values)));
    job.on_progress(static_cast<double>(index + 1) / static_cast<double>(fresh.size()));
  }
  writer.finish();
  write_side_files(folder.path(), side_files);
  folder.commit();
  return to_text({{"parameters", model.parameter_count()},
                  {"projector_parameters", count_values(fresh)},
                  {"bytes", bytes}});
}

}  // namespace headrace
