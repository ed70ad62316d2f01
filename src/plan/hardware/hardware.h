#pragma once

#include <filesystem>
#include <optional>

#include "base/dtype.h"
#include "base/sizes.h"
#include "io/json.h"
#include "models/core/work.h"

namespace headrace {

// How fast a device does Work, in one precision.
struct Rates {
  double product_flops = 1e11;
  double attention_flops = 1e11;
  double values_per_second = 1e10;
  double call_seconds = 1e-5;

  double seconds(const Work& work) const {
    return work.product_flops / product_flops + work.attention_flops / attention_flops +
           work.values / values_per_second + work.calls * call_seconds;
  }
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Rates, product_flops, attention_flops, values_per_second,
                                   call_seconds)

// All that a plan knows of a machine. The defaults are of a modest one.
struct Hardware {
  // What AdamW reads and writes for each weight, which is how the host's rate is probed.
  static constexpr double kUpdateBytes = 26;

  struct Processor {
    int64_t memory_bytes = 0;  // 0: it computes in the host's memory.
    Rates bf16;
    Rates fp32;
    int64_t reserved_bytes = 0;  // Of its memory, what the driver and the libraries take.
    bool is_gpu = false;         // The simulated device has memory, but the CPU's kernels.
    bool runs_references = false;
  };
  struct Host {
    int64_t memory_bytes = 0;
    int threads = 1;
    double bytes_per_second = 2e10;
  };
  struct Link {
    double bytes_per_second = 1e10;  // In each direction.
  };
  // Reads and writes take turns.
  struct Disk {
    int64_t bytes = 0;
    double read_bytes_per_second = 5e8;
    double write_bytes_per_second = 5e8;
    double latency_seconds = 1e-4;
    double core_bytes_per_second = 4e9;             // What one core can submit and check.
    int64_t endurance_bytes = 600'000'000'000'000;  // The usual rating of a 1 TB drive.
  };
  struct Remote {
    int64_t memory_bytes = 0;     // 0: there is none.
    double bytes_per_second = 1;  // In each direction.
    double latency_seconds = 0;
  };

  // Between ranks, or to a KV pool.
  struct Network {
    double bytes_per_second = 1.25e9;  // In each direction.
    double latency_seconds = 1e-4;
  };

  std::string name;
  std::string origin = "probed";  // Where the figures come from.
  Processor device;
  Host host;
  Link link;
  Disk disk;
  Remote remote;
  std::optional<Network> network;

  // It is never probed. Cards are taken to talk over their links, and CPUs over 10 Gbit/s Ethernet.
  Network assumed_network() const {
    return network.value_or(device.is_gpu ? Network{link.bytes_per_second} : Network());
  }
  bool shares_memory() const { return device.memory_bytes == 0; }
  const Rates& rates(DType precision) const {
    return precision == DType::kF32 ? device.fp32 : device.bf16;
  }
};

// A hardware file. Each of its sections replaces that of the machine that it is applied to.
class HardwareFile {
 public:
  // Throws InputError for an unknown key or a bad value.
  explicit HardwareFile(const std::filesystem::path& path);

  // Whether it leaves nothing to that machine.
  bool is_complete() const;
  bool has(const char* section) const { return json_.contains(section); }
  void apply_to(Hardware& hardware) const;

 private:
  Json json_;
  std::string source_;
};

// As such a file holds it.
Json to_json(const Hardware& hardware);

}  // namespace headrace
