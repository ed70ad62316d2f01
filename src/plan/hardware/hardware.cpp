#include "plan/hardware/hardware.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/error.h"
#include "models/core/config.h"

namespace headrace {
namespace {

constexpr int64_t kHardwareVersion = 1;
constexpr int64_t kUsualReservedBytes = 768 * kMiB;

Config with_keys(Config config, const std::vector<std::string>& known) {
  for (const std::string& key : config.keys()) {
    if (std::ranges::count(known, key) > 0) continue;
    config.reject(key, fmt::format("That key is not known. Known: {}.", fmt::join(known, ", ")));
  }
  return config;
}

// The bounds keep every predicted time finite.
double read_rate(const Config& config, const std::string& key,
                 std::optional<double> fallback = {}) {
  const double rate = config.number(key, fallback);
  if (rate < 1e3 || rate > 1e21) config.reject(key, "Expected from 1e3 to 1e21, a second.");
  return rate;
}

double read_delay(const Config& config, const std::string& key) {
  const double seconds = config.number(key, 0);
  if (seconds > 60) config.reject(key, "Expected at most 60 seconds.");
  return seconds;
}

Rates read_rates(const Config& object) {
  const Config config =
      with_keys(object, {"product_flops", "attention_flops", "values_per_second", "call_seconds"});
  return {read_rate(config, "product_flops"), read_rate(config, "attention_flops"),
          read_rate(config, "values_per_second"), read_delay(config, "call_seconds")};
}

}  // namespace

HardwareFile::HardwareFile(const std::filesystem::path& path)
    : json_(read_json_object(path)), source_(path) {
  // What `doctor --json` prints will do.
  if (json_.contains("hardware") && json_["hardware"].is_object()) json_ = Json(json_["hardware"]);
  Hardware checked;
  apply_to(checked);
}

bool HardwareFile::is_complete() const { return has("device") && has("host") && has("disk"); }

void HardwareFile::apply_to(Hardware& hardware) const {
  const Config file = with_keys(Config::parse(to_text(json_), source_),
                                {"version", "name", "origin", "notes", "device", "host", "link",
                                 "disk", "remote", "network"});
  file.integer("version", kHardwareVersion, 1, kHardwareVersion);
  hardware.name = file.text("name", std::filesystem::path(source_).filename());
  hardware.origin = file.text("origin", is_complete() ? "a file" : "a file, and probes");
  if (file.has("device")) {
    const Config device = with_keys(file.object("device"), {"memory", "reserved", "bf16", "fp32"});
    hardware.device = {device.size("memory", 0), read_rates(device.object("bf16")),
                       read_rates(device.object("fp32"))};
    hardware.device.is_gpu = !hardware.shares_memory();
    if (hardware.device.is_gpu) {
      hardware.device.reserved_bytes = device.size("reserved", kUsualReservedBytes);
    }
  }
  if (file.has("link") || (file.has("device") && !hardware.shares_memory())) {
    hardware.link = {
        read_rate(with_keys(file.object("link"), {"bytes_per_second"}), "bytes_per_second")};
  }
  if (file.has("host")) {
    const Config host = with_keys(file.object("host"), {"memory", "threads", "bytes_per_second"});
    hardware.host = {host.size("memory"), static_cast<int>(host.count("threads", {}, 1024)),
                     read_rate(host, "bytes_per_second")};
  }
  if (file.has("disk")) {
    const Config disk =
        with_keys(file.object("disk"), {"size", "read_bytes_per_second", "write_bytes_per_second",
                                        "latency_seconds", "core_bytes_per_second", "endurance"});
    hardware.disk = {
        disk.size("size"),
        read_rate(disk, "read_bytes_per_second"),
        read_rate(disk, "write_bytes_per_second"),
        read_delay(disk, "latency_seconds"),
        read_rate(disk, "core_bytes_per_second", Hardware::Disk().core_bytes_per_second),
        disk.size("endurance", Hardware::Disk().endurance_bytes)};
  }
  if (file.has("remote")) {
    const Config remote =
        with_keys(file.object("remote"), {"memory", "bytes_per_second", "latency_seconds"});
    hardware.remote = {remote.size("memory"), read_rate(remote, "bytes_per_second"),
                       read_delay(remote, "latency_seconds")};
  }
  if (file.has("network")) {
    const Config network =
        with_keys(file.object("network"), {"bytes_per_second", "latency_seconds"});
    hardware.network = {read_rate(network, "bytes_per_second"),
                        read_delay(network, "latency_seconds")};
  }
}

Json to_json(const Hardware& hardware) {
  Json json = {{"version", kHardwareVersion},
               {"name", hardware.name},
               {"origin", hardware.origin},
               {"device", {{"bf16", hardware.device.bf16}, {"fp32", hardware.device.fp32}}},
               {"host",
                {{"memory", hardware.host.memory_bytes},
                 {"threads", hardware.host.threads},
                 {"bytes_per_second", hardware.host.bytes_per_second}}},
               {"disk",
                {{"size", std::max<int64_t>(hardware.disk.bytes, 1)},
                 {"read_bytes_per_second", hardware.disk.read_bytes_per_second},
                 {"write_bytes_per_second", hardware.disk.write_bytes_per_second},
                 {"latency_seconds", hardware.disk.latency_seconds},
                 {"core_bytes_per_second", hardware.disk.core_bytes_per_second},
                 {"endurance", hardware.disk.endurance_bytes}}}};
  if (!hardware.shares_memory()) {
    json["device"]["memory"] = hardware.device.memory_bytes;
    if (hardware.device.is_gpu) json["device"]["reserved"] = hardware.device.reserved_bytes;
    json["link"] = {{"bytes_per_second", hardware.link.bytes_per_second}};
  }
  if (hardware.remote.memory_bytes > 0) {
    json["remote"] = {{"memory", hardware.remote.memory_bytes},
                      {"bytes_per_second", hardware.remote.bytes_per_second},
                      {"latency_seconds", hardware.remote.latency_seconds}};
  }
  return json;
}

}  // namespace headrace
