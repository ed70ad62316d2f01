#include "ops/torch_device.h"

#include <ATen/Context.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <thread>

#include "base/error.h"
#include "base/sizes.h"
#include "device/cuda_driver.h"
#include "device/stream_device.h"
#include "kernels/cuda/kernels.h"
#include "ops/selfcheck/gpu_kernels.h"

namespace headrace {
namespace {

// The driver does not say what a process's context takes. It is at most what is in use on the card,
// and is taken to be under the first. Kernels that load later get the second.
constexpr int64_t kMostContextBytes = kGiB;
constexpr int64_t kLateKernelBytes = 128 * kMiB;

// Runs `body` with the device current, as a thread that calls CUDA without one makes a context on
// the first card. It turns a failure into one message.
template <class Body>
auto explained(c10::Device where, const Body& body) {
  const auto failure = [&](const std::string& cause) {
    return TransientError(fmt::format(
        "{} failed: {}\n  Checkpoints are whole, and the same command goes on from the last. If it "
        "fails again, look at `headrace doctor`, and for XID lines in `dmesg`.",
        where.str(), first_line(cause)));
  };
  try {
    const c10::DeviceGuard guard(where);
    return body();
  } catch (const c10::OutOfMemoryError&) {
    fail(
        "{} is out of memory\n  If another process has taken some, stop it. If not, give a smaller "
        "--vram or --micro-batch-tokens. Checkpoints are whole.",
        where.str());
  } catch (const c10::Error& error) {
    throw failure(error.what_without_backtrace());
  } catch (const DeviceError& error) {
    throw failure(error.what());
  }
}

// For cleaning up, where a failure has been reported already.
template <class Body>
void quietly(c10::Device where, const Body& body) noexcept {
  try {
    explained(where, body);
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

class TorchEvent final : public Event {
 public:
  TorchEvent(c10::Stream stream, c10::EventFlag flag)
      : where_(stream.device()), event_(stream.device_type(), flag) {
    event_.record(stream);
  }
  ~TorchEvent() override {
    quietly(where_, [this] { const c10::Event destroyed = std::move(event_); });
  }
  TorchEvent(const TorchEvent&) = delete;
  TorchEvent& operator=(const TorchEvent&) = delete;

  // The driver's own wait would spin, on a core that the update needs.
  void wait() const override {
    explained(where_, [this] {
      while (!event_.query()) std::this_thread::sleep_for(std::chrono::microseconds(50));
    });
  }

  double seconds_since(const Event& earlier) const override {
    const c10::Event& other = static_cast<const TorchEvent&>(earlier).event_;
    return explained(where_, [&] { return other.elapsedTime(event_) / 1e3; });
  }

  void block(c10::Stream stream) const { event_.block(stream); }

 private:
  c10::Device where_;
  c10::Event event_;
};

class TorchStream final : public Stream {
 public:
  TorchStream(c10::Device where, Lane lane) : stream_(stream_of(where, lane)), lane_(lane) {}

  // ATen queues each operation, so the work itself runs now.
  void run(std::function<void()> work) override {
    explained(stream_.device(), [&] {
      const c10::StreamGuard guard(stream_);
      work();
    });
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    const auto view = [&](const std::byte* data, int64_t count, Lane lane) {
      return view_memory(const_cast<std::byte*>(data), count, at::kByte,
                         lane == lane_ ? stream_.device() : c10::kCPU);
    };
    const std::byte* host = lane_ == Lane::kUpload ? from : to;
    run([&] {
      for (int64_t at = 0, piece = 0; at < bytes; at += piece) {
        piece = std::min(bytes - at, bytes_to_end_of_piece(host + at));
        view(to + at, piece, Lane::kUpload)
            .copy_(view(from + at, piece, Lane::kDownload), /*non_blocking=*/true);
      }
    });
  }

  void wait_for(const EventPtr& event) override {
    run([&] { static_cast<const TorchEvent&>(*event).block(stream_); });
  }

  // Only the compute stream is timed.
  EventPtr record() override {
    EventPtr event;
    run([&] {
      event = std::make_shared<TorchEvent>(stream_, lane_ == Lane::kCompute
                                                        ? c10::EventFlag::BACKEND_DEFAULT
                                                        : c10::EventFlag::PYTORCH_DEFAULT);
    });
    return event;
  }

 private:
  // The pool's streams do not wait for the default one.
  static c10::Stream stream_of(c10::Device where, Lane lane) {
    const auto* backend = c10::impl::getDeviceGuardImpl(where.type());
    return lane == Lane::kCompute ? backend->getStream(where)
                                  : backend->getStreamFromGlobalPool(where);
  }

  c10::Stream stream_;
  Lane lane_;
};

class TorchDevice final : public StreamDevice {
 public:
  TorchDevice(c10::Device where, std::string model)
      : StreamDevice([where](Lane lane) { return std::make_unique<TorchStream>(where, lane); }),
        where_(where),
        model_(std::move(model)),
        allocator_(*c10::getDeviceAllocator(where.type())) {
    check_kernels();
    drain();
    allocator_.emptyCache();
    const auto [free, total] = allocator_.getMemoryInfo(where.index());
    const int64_t held = torch_bytes().current;
    const int64_t context = std::clamp<int64_t>(total - free - held, 0, kMostContextBytes);
    total_bytes_ = static_cast<int64_t>(total);
    memory_bytes_ = static_cast<int64_t>(free) + held + context;
    context_bytes_ = context + kLateKernelBytes;
    reserved_bytes_ = context_bytes_ + held;
  }

  ~TorchDevice() override {
    quietly(where_, [this] { allocator_.emptyCache(); });
  }
  TorchDevice(const TorchDevice&) = delete;
  TorchDevice& operator=(const TorchDevice&) = delete;

  std::string name() const override { return where_.str(); }
  std::string model() const override { return model_; }
  std::string pci_bus_id() const override {
    return is_nvidia(where_) ? find_cuda_card(where_.index()).pci_bus_id : "";
  }
  c10::Device torch_device() const override { return where_; }
  int64_t memory_bytes() const override { return memory_bytes_; }
  int64_t reserved_bytes() const override { return reserved_bytes_; }
  int64_t peak_bytes() const override { return context_bytes_ + torch_bytes().peak; }

  // What is cached goes first: the block must not be cut from a larger one, or come on top of it.
  Region allocate(int64_t bytes) override {
    return explained(where_, [&]() -> Region {
      allocator_.emptyCache();
      const auto block = std::make_shared<c10::DataPtr>(allocator_.allocate(bytes));
      return {block, static_cast<std::byte*>(block->get())};
    });
  }

  Region allocate_host(int64_t bytes) override {
    return is_nvidia(where_) ? claim_page_locked_memory(where_.index(), bytes)
                             : claim_host_memory(bytes);
  }

  // torch keeps a freed block, and cuts later tensors from it. So the temporaries come from one
  // arena, which is claimed before the first step and does not fragment the card.
  std::shared_ptr<void> claim_workspace(int64_t bytes, int64_t limit_bytes) override {
    allocate(bytes);
    allocator_.resetPeakStats(where_.index());
    if (!is_nvidia(where_)) return nullptr;
    const double share =
        static_cast<double>(limit_bytes - context_bytes_) / static_cast<double>(total_bytes_);
    const double before = explained(where_, [&] {
      return cuda::limit_torch_allocator(where_.index(), std::clamp(share, 0.0, 1.0));
    });
    // A model and its draft each have a claim, and end in either order.
    if (cap_.use_count() > 0) return cap_.lock();
    const std::shared_ptr<void> cap(nullptr, [where = where_, before](void*) {
      quietly(where, [&] { cuda::limit_torch_allocator(where.index(), before); });
    });
    cap_ = cap;
    return cap;
  }

 private:
  c10::CachingAllocator::Stat torch_bytes() const {
    return allocator_.getDeviceStats(where_.index()).reserved_bytes[0];
  }

  void check_kernels() {
    const GpuKernels& kernels = gpu_kernels(where_);
    for (const KernelStatus& status : kernels.statuses) {
      if (status.mismatch.empty()) continue;
      warnings.push_back(fmt::format("{} runs its slower reference on {}, because {}",
                                     status.operation, name(), status.mismatch));
    }
    if (!is_nvidia(where_)) {
      warnings.push_back(fmt::format("{} is untested, and runs the slower references", model_));
    } else if (cuda::built_kernels() == nullptr) {
      warnings.emplace_back(
          "this build has no CUDA kernels, so slower references run\n  Install the CUDA toolkit, "
          "and then Headrace again.");
    }
  }

  c10::Device where_;
  std::string model_;
  c10::DeviceAllocator& allocator_;
  std::weak_ptr<void> cap_;
  int64_t total_bytes_ = 0;
  int64_t memory_bytes_ = 0;
  int64_t context_bytes_ = 0;
  int64_t reserved_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Device> make_torch_device(c10::Device where, std::string model) {
  return explained(where, [&]() -> std::unique_ptr<Device> {
    at::globalContext().lazyInitDevice(where.type());
    return std::make_unique<TorchDevice>(where, std::move(model));
  });
}

}  // namespace headrace
