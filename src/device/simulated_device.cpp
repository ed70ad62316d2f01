#include "device/simulated_device.h"

#include <chrono>
#include <cstring>
#include <latch>

#include "base/random.h"

namespace headrace {
namespace {

// All ones is a NaN in fp32, bf16 and fp16.
constexpr int kPoison = 0xff;

struct StreamEvent final : Event {
  void wait() const override { passed.wait(); }
  std::latch passed{1};
};

void sleep_seconds(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

}  // namespace

Region SimulatedDevice::allocate(int64_t bytes) {
  Region region = map_host_memory(bytes);
  if (region) std::memset(region.get(), kPoison, bytes);
  return region;
}

EventPtr SimulatedDevice::record() {
  auto event = std::make_shared<StreamEvent>();
  compute_.post([event] { event->passed.count_down(); });
  return event;
}

void SimulatedDevice::launch(std::function<void()> kernel) {
  compute_.post([kernel = std::move(kernel), delay = next_delay_seconds()] {
    sleep_seconds(delay);
    kernel();
  });
}

void SimulatedDevice::enqueue(Workers& queue, Copy copy) {
  const double seconds =
      next_delay_seconds() + static_cast<double>(copy.bytes) / options_.link_bytes_per_second;
  queue.post([copy = std::move(copy), seconds] {
    if (copy.after) copy.after->wait();
    std::memset(copy.to, kPoison, copy.bytes);
    sleep_seconds(seconds);
    std::memcpy(copy.to, copy.from, copy.bytes);
    copy.done(nullptr);
  });
}

double SimulatedDevice::next_delay_seconds() {
  const auto fraction = static_cast<double>(random_bits(options_.seed, draws_++)) * 0x1p-64;
  return fraction * options_.max_delay_seconds;
}

}  // namespace headrace
