#pragma once

#include <optional>

#include "base/sizes.h"
#include "device/stream_device.h"

namespace headrace {

// Behaves like a GPU towards the engine, on any machine. It has its own memory, and each stream is
// a thread that runs behind the caller, delayed at random. Copies are throttled. New memory, and
// the target of a copy in flight, is filled with NaNs, so that a missing wait spoils the result.
class SimulatedDevice final : public StreamDevice {
 public:
  struct Options {
    int64_t memory_bytes = kGiB;
    double link_bytes_per_second = 8e9;
    double max_delay_seconds = 100e-6;
    uint64_t seed = 0;
    // To show that a test can fail: a stream that waits for no event, and a stream whose events
    // the host does not wait for.
    std::optional<Lane> heedless;
    std::optional<Lane> unheeded;
  };

  explicit SimulatedDevice(const Options& options);

  std::string name() const override { return "simulated"; }
  std::string model() const override { return "a GPU made of threads"; }
  int64_t memory_bytes() const override { return memory_bytes_; }
  Region allocate(int64_t bytes) override;

 private:
  int64_t memory_bytes_;
};

}  // namespace headrace
