#include "runtime/runtime.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include "base/error.h"
#include "base/system.h"
#include "base/trace.h"
#include "ops/kernel_choice.h"

namespace headrace {

Buffers::Buffers(std::span<const Use> uses, const Lease& lease, c10::Device device)
    : device_(device) {
  for (size_t i = 0; i < uses.size(); ++i) buffers_.emplace_back(uses[i].entry, lease[i]);
}

std::span<std::byte> Buffers::operator[](std::optional<EntryId> id) const {
  for (const auto& [entry, buffer] : buffers_) {
    if (entry == id) return buffer;
  }
  return {};
}

Region Resources::allocate(Side side, int64_t bytes, std::string_view purpose) const {
  (side == Side::kHost || device.shares_host_memory() ? ram : vram).charge(bytes, purpose);
  return side == Side::kHost ? device.allocate_host(bytes) : device.allocate(bytes);
}

Runtime::Runtime(const std::vector<Entry>& entries, const Slots& slots, int64_t workspace_bytes,
                 const Resources& resources)
    : resources_(resources),
      store_(entries, slots, device_, resources.ram, resources.vram, resources.scratch_folder),
      host_workspace_(resources.ram),
      disk_(resources.make_disk()),
      pager_(store_, device_, disk_) {
  if (!device_.torch_device().is_cpu()) {
    resources.vram.charge(workspace_bytes, "temporaries");
    torch_workspace_ = device_.claim_workspace(workspace_bytes, vram_limit_bytes_);
  } else if (!device_.shares_host_memory()) {
    simulated_workspace_.emplace(resources.vram);
  }
}

void Runtime::start(std::string name, std::span<const Use> uses,
                    std::function<void(const Buffers&)> body) {
  if (uses.empty()) {
    start(std::move(name), Side::kDevice, std::move(body));
    return;
  }
  const Lease lease = pager_.next();
  run_on(uses[0].side, std::move(name), {uses, lease, device_of(uses[0].side)}, std::move(body));
}

void Runtime::start(std::string name, Side side, std::function<void(const Buffers&)> body) {
  run_on(side, std::move(name), Buffers(device_of(side)), std::move(body));
}

void Runtime::run_on(Side side, std::string name, Buffers buffers,
                     std::function<void(const Buffers&)> body) {
  if (side == Side::kDevice || device_.shares_host_memory()) {
    launch(std::move(name),
           [body = std::move(body), buffers = std::move(buffers)] { body(buffers); });
    return;
  }
  const Workspace::Scope scope(host_workspace_);
  const double start_seconds = now_seconds();
  body(buffers);
  trace_span(Track::kHost, name, start_seconds);
}

void Runtime::launch(std::string name, std::function<void()> work) {
  device_.launch(std::move(name), [this, kernels = kernels_in_use(), work = std::move(work)] {
    const KernelScope same_kernels(kernels);
    // No stage uses autograd, whose records of views cost a step of one token several percent.
    const at::AutoDispatchBelowADInplaceOrView plain;
    const Workspace::Scope scope(workspace());
    work();
  });
}

void Runtime::finish_after(const std::function<void()>& queue) {
  auto on_failure = c10::make_scope_exit([this] { device_.drain_quietly(); });
  queue();
  device_.drain();
  on_failure.release();
  // The backstop for an allocator that cannot be held to the limit beforehand.
  HEADRACE_CHECK(device_.peak_bytes() <= vram_limit_bytes_,
                 "{} of the device's memory was in use, past the budget of {}\n  Give a smaller "
                 "--micro-batch-tokens.",
                 format_size(device_.peak_bytes()), format_size(vram_limit_bytes_));
}

void Runtime::run_on_device(std::string name, std::function<void()> work) {
  const double before = device_.busy_seconds();
  finish_after([&] { launch(std::move(name), std::move(work)); });
  chore_seconds_ += device_.busy_seconds() - before;
}

size_t Runtime::run(std::span<const std::vector<Use>> groups, bool may_stop,
                    const std::function<void(size_t)>& start_one) {
  size_t done = 0;
  finish_after([&] {
    pager_.schedule(groups);
    while (done < groups.size()) {
      start_one(done);
      const double fraction = static_cast<double>(++done) / static_cast<double>(groups.size());
      if (resources_.on_action && resources_.on_action(fraction) && may_stop) {
        pager_.cancel();
        break;
      }
    }
  });
  return done;
}

Region Runtime::borrow(Side side, int64_t bytes) {
  const auto tensor = std::make_shared<Tensor>();
  finish_after([&] {
    start("borrow", side, [&](const Buffers& buffers) {
      *tensor = at::empty({bytes}, at::dtype(at::kByte).device(buffers.device()));
    });
  });
  return {tensor, static_cast<std::byte*>(tensor->data_ptr())};
}

double Runtime::wait_seconds() const {
  return device_.shares_host_memory() ? pager_.counters().wait_seconds + Group::wait_seconds()
                                      : now_seconds() - device_.busy_seconds() + chore_seconds_;
}

DiskTimes Runtime::take_scratch_times() {
  return store_.scratch() != nullptr ? disk_.take_times(*store_.scratch()) : DiskTimes();
}

}  // namespace headrace
