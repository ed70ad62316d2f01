#include "device/device.h"

#include "base/error.h"
#include "base/system.h"
#include "base/trace.h"

namespace headrace {
namespace {

class CpuDevice final : public Device {
 public:
  std::string name() const override { return "cpu"; }
  std::string model() const override { return processor_name(); }
  int64_t memory_bytes() const override { return 0; }
  Region allocate(int64_t bytes) override { return map_host_memory(bytes); }
  EventPtr upload(Copy /*copy*/) override { fail("the CPU has no memory of its own to copy to"); }
  EventPtr download(Copy /*copy*/) override { fail("the CPU has no memory to copy from"); }

  void launch(std::string name, std::function<void()> work) override {
    const double start_seconds = now_seconds();
    work();
    busy_seconds_ += now_seconds() - start_seconds;
    trace_span(Track::kCompute, name, start_seconds);
  }
  void wait_for(const EventPtr& /*event*/) override {}
  EventPtr record() override { return nullptr; }
  void drain() override {}
  double busy_seconds() const override { return busy_seconds_; }

 private:
  double busy_seconds_ = 0;
};

}  // namespace

void Device::drain_quietly() noexcept {
  try {
    drain();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

std::unique_ptr<Device> make_cpu_device() { return std::make_unique<CpuDevice>(); }

}  // namespace headrace
