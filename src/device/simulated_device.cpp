#include "device/simulated_device.h"

#include <chrono>
#include <cstring>
#include <future>

#include "base/random.h"
#include "base/system.h"

namespace headrace {
namespace {

// All ones is a NaN in fp32, bf16 and fp16.
constexpr int kPoison = 0xff;

void sleep_seconds(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

struct ThreadEvent final : Event {
  void wait() const override {
    if (!unheeded) seconds.get();
  }
  double seconds_since(const Event& earlier) const override {
    return unheeded ? 0 : seconds.get() - static_cast<const ThreadEvent&>(earlier).seconds.get();
  }

  std::shared_future<double> seconds;  // When it passed, or else its stream's failure.
  bool unheeded = false;
};

class ThreadStream final : public Stream {
 public:
  ThreadStream(const SimulatedDevice::Options& options, Lane lane)
      : options_(options), lane_(lane) {}

  void run(std::function<void()> work) override {
    const uint64_t bits = random_bits(options_.seed, 3 * draws_++ + static_cast<uint64_t>(lane_));
    post([work = std::move(work),
          delay = static_cast<double>(bits) * 0x1p-64 * options_.max_delay_seconds] {
      sleep_seconds(delay);
      work();
    });
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    run([to, from, bytes, seconds = static_cast<double>(bytes) / options_.link_bytes_per_second] {
      const double end_seconds = now_seconds() + seconds;
      std::memset(to, kPoison, bytes);
      sleep_seconds(end_seconds - now_seconds());
      std::memcpy(to, from, bytes);
    });
  }

  void wait_for(const EventPtr& event) override {
    if (options_.heedless == lane_) return;
    post([event] { static_cast<const ThreadEvent&>(*event).seconds.get(); });
  }

  EventPtr record() override {
    const auto passing = std::make_shared<std::promise<double>>();
    auto event = std::make_shared<ThreadEvent>();
    event->seconds = passing->get_future();
    event->unheeded = options_.unheeded == lane_;
    thread_.post([this, passing] {
      failure_ ? passing->set_exception(failure_) : passing->set_value(now_seconds());
    });
    return event;
  }

 private:
  // As on a GPU, nothing runs after a failure.
  void post(std::function<void()> job) {
    thread_.post([this, job = std::move(job)] {
      try {
        if (!failure_) job();
      } catch (...) {
        failure_ = std::current_exception();
      }
    });
  }

  SimulatedDevice::Options options_;
  Lane lane_;
  uint64_t draws_ = 0;
  std::exception_ptr failure_;  // The thread's own.
  Workers thread_{1};
};

}  // namespace

SimulatedDevice::SimulatedDevice(const Options& options)
    : StreamDevice([&](Lane lane) { return std::make_unique<ThreadStream>(options, lane); }),
      memory_bytes_(options.memory_bytes) {}

Region SimulatedDevice::allocate(int64_t bytes) {
  Region region = map_host_memory(bytes);
  if (region) std::memset(region.get(), kPoison, bytes);
  return region;
}

}  // namespace headrace
