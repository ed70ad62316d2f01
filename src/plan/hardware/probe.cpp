#include "plan/hardware/probe.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fcntl.h>

#include <algorithm>
#include <condition_variable>

#include "base/checksum.h"
#include "base/median.h"
#include "base/random.h"
#include "base/system.h"
#include "io/disk_queue.h"
#include "ops/attention/attention.h"
#include "ops/kernel_choice.h"
#include "ops/linear/linear.h"
#include "ops/nn/activation.h"
#include "ops/nn/norm.h"
#include "ops/optim/optimizer.h"
#include "ops/workspace.h"

namespace headrace {
namespace {

constexpr int64_t kProbeBudgetBytes = 4 * kGiB;

// The mean of as many calls as fit in `seconds`, after one to warm up. A step pays for its slow
// calls too, which a median would leave out. A GPU gets several at a time, to keep its queue full.
template <class Body>
double seconds_of(double seconds, c10::Device device, const Body& body) {
  const int batch = device.is_cpu() ? 1 : 8;
  const auto run = [&](int calls) {
    for (int call = 0; call < calls; ++call) body();
    if (!device.is_cpu()) {
      c10::impl::getDeviceGuardImpl(device.type())->getStream(device).synchronize();
    }
  };
  run(1);
  const double start_seconds = now_seconds();
  int calls = 0;
  for (; calls == 0 || now_seconds() < start_seconds + seconds; calls += batch) run(batch);
  return (now_seconds() - start_seconds) / calls;
}

Tensor filled(int64_t rows, int64_t cols, const at::TensorOptions& kind) {
  return at::empty({rows, cols}, kind).fill_(0.03125);
}

// A projection, forward and backward.
std::pair<Work, double> time_products(int64_t rows, int64_t in, int64_t out,
                                      const at::TensorOptions& kind, double seconds) {
  const Tensor x = filled(rows, in, kind);
  const Tensor d_x = filled(rows, in, kind);
  const Tensor y = filled(rows, out, kind);
  GradientSink sink{filled(out, in, kind.dtype(at::kFloat))};
  const Affine affine{{filled(out, in, kind), false, &sink}};
  return {Work::product(rows, out, in) * 3, seconds_of(seconds, kind.device(), [&] {
            linear(x, affine, y);
            const LinearBackward backward(y, affine);
            backward.to_input(d_x);
            backward.to_weights(x);
          })};
}

std::pair<Work, double> time_sweeps(int64_t rows, int64_t width, const at::TensorOptions& kind) {
  const Tensor x = filled(rows, 2 * width, kind);
  const Affine scale{{filled(1, width, kind).squeeze(0)}};
  return {Work::sweep(rows * width * 5, 2), seconds_of(0.02, kind.device(), [&] {
            norm(activate(Activation::kSwiGlu, x), scale, {1e-6F});
          })};
}

std::pair<Work, double> time_attention(int64_t length, int64_t heads,
                                       const at::TensorOptions& kind) {
  constexpr int64_t kHeadDim = 64;
  const Sequences starts({0, length}, kind.device());
  const auto vectors = [&] { return filled(length, heads * kHeadDim, kind); };
  const Qkv qkv{vectors(), vectors(), vectors()};
  const Qkv d_qkv{vectors(), vectors(), vectors()};
  const Attended attended{vectors(), filled(length, heads, kind.dtype(at::kFloat))};
  return {Work::attention(length * heads, length / 2, kHeadDim) * (1 + Work::kAttentionBackward),
          seconds_of(0.08, kind.device(), [&] {
            attention({kHeadDim}, starts, qkv, attended);
            attention_backward({kHeadDim}, starts, qkv, attended, qkv.q, d_qkv);
          })};
}

// Keeps `depth` transfers in flight for `seconds`, or until `most` have been started. Returns how
// many ended, and in what time.
std::pair<int64_t, double> time_transfers(int depth, double seconds, int64_t most,
                                          const std::function<void(int64_t, Completion)>& start) {
  std::mutex mutex;
  std::condition_variable changed;
  std::exception_ptr failure;
  int64_t started = 0;
  int64_t ended = 0;
  const double start_seconds = now_seconds();
  std::unique_lock lock(mutex);
  for (; started < most && !failure && now_seconds() < start_seconds + seconds; ++started) {
    changed.wait(lock, [&] { return started - ended < depth; });
    start(started, [&](const std::exception_ptr& error) {
      const std::scoped_lock held(mutex);
      if (error) failure = error;
      ++ended;
      changed.notify_all();
    });
  }
  changed.wait(lock, [&] { return ended == started; });
  if (failure) std::rethrow_exception(failure);
  return {ended, now_seconds() - start_seconds};
}

Rates sample_rates(const at::TensorOptions& kind, ProbeSize size) {
  const int64_t scale =
      (size == ProbeSize::kLarge ? 3 : 1) * int64_t{kind.device().is_cpu() ? 1 : 4};
  Rates rates;
  rates.call_seconds = time_products(32, 32, 32, kind, 0.005).second / 3;
  // Each rate is what the rates before it leave of the time, but never under half of that.
  const auto rate_of = [&](double Work::* amount, const std::pair<Work, double>& timed) {
    Work rest = timed.first;
    const double done = std::exchange(rest.*amount, 0);
    return done / std::max(timed.second - rates.seconds(rest), timed.second / 2);
  };
  rates.values_per_second = rate_of(&Work::values, time_sweeps(384 * scale, 768 * scale, kind));
  rates.product_flops = rate_of(&Work::product_flops,
                                time_products(384 * scale, 320 * scale, 960 * scale, kind, 0.25));
  rates.attention_flops =
      rate_of(&Work::attention_flops, time_attention(256 * scale, 4 * scale, kind));
  return rates;
}

}  // namespace

// A machine's speed wanders from one second to the next, so each rate is sampled several times.
Rates probe_rates(Device& device, DType precision, ProbeSize size) {
  std::vector<Rates> samples;
  device.launch("probe", [&, kernels = kernels_in_use()] {
    const KernelScope same_kernels(kernels);
    const ScopedWorkspace memory{{"RAM", kProbeBudgetBytes}};
    for (const double end = now_seconds() + 2.5; now_seconds() < end;) {
      samples.push_back(
          sample_rates(at::dtype(scalar_type(precision)).device(device.torch_device()), size));
    }
  });
  device.drain();
  return {median_of(samples, &Rates::product_flops), median_of(samples, &Rates::attention_flops),
          median_of(samples, &Rates::values_per_second), median_of(samples, &Rates::call_seconds)};
}

double probe_peak_flops(DType precision) {
  constexpr int64_t kRounds = 100'000;
  double operations = 0;
  const double seconds = seconds_of(0.1, c10::kCPU, [&] {
    operations = cpu::supported_kernels().front()->spin_multiply_add(precision, kRounds);
  });
  return operations / seconds;
}

double probe_host_bytes_per_second(ProbeSize size) {
  const ScopedWorkspace memory{{"RAM", kProbeBudgetBytes}};
  const int64_t count = (size == ProbeSize::kLarge ? kLargeProbeBytes : 6 * kMiB) / 15;
  const StateFormat format;
  const Tensor bytes = at::empty({format.bytes(count)}, at::kByte).zero_();
  const AdamWState state =
      view_adamw_state({static_cast<std::byte*>(bytes.data_ptr()), bytes.nbytes()}, count, format);
  const Tensor weights = filled(1, count, scalar_type(format.precision)).squeeze(0);
  const Tensor gradient = weights.clone();
  return Hardware::kUpdateBytes * static_cast<double>(count) /
         seconds_of(0.1, c10::kCPU, [&] { adamw({}, gradient, weights, state); });
}

Hardware::Link probe_link(Device& device) {
  const int64_t bytes = device.torch_device().is_cpu() ? kMiB : 32 * kMiB;
  const Region host = device.allocate_host(bytes);
  const Region own = device.allocate(bytes);
  const auto rate_of = [&](EventPtr (Device::*start)(Copy), const Region& to, const Region& from) {
    const auto [copies, seconds] = time_transfers(4, 0.1, INT64_MAX, [&](int64_t, Completion done) {
      (device.*start)({to.get(), from.get(), bytes, nullptr, std::move(done)});
    });
    return static_cast<double>(copies * bytes) / seconds;
  };
  const double up = rate_of(&Device::upload, own, host);
  return {std::min(up, rate_of(&Device::download, host, own))};
}

Hardware::Disk probe_disk(const std::filesystem::path& folder) {
  constexpr int64_t kBytes = 2 * kMiB;
  constexpr int kDepth = 8;
  // Random, so that a drive that compresses gains nothing.
  const Region buffer = map_host_memory(kBytes);
  for (int64_t i = 0; i < kBytes / 8; ++i) {
    reinterpret_cast<uint64_t*>(buffer.get())[i] = random_bits(0, i);
  }
  const int64_t most =
      std::max<int64_t>(std::min(kGiB, volume_of(folder).free_bytes / 4) / kBytes, 1);
  const File file = File::scratch(folder, File::Caching::kDirect);
  file.preallocate(most * kBytes);
  DiskQueue queue;

  const double start_seconds = now_seconds();
  const int64_t written = time_transfers(kDepth, 0.5, most, [&](int64_t i, Completion done) {
                            queue.write(file, i * kBytes, buffer.get(), kBytes, std::move(done));
                          }).first;
  if (!file.is_direct()) {
    file.sync();
    posix_fadvise(file.descriptor(), 0, 0, POSIX_FADV_DONTNEED);
  }
  const double write_seconds = now_seconds() - start_seconds;
  const double used_seconds = process_usage().processor_seconds;
  const auto [read, read_seconds] =
      time_transfers(kDepth, 0.4, written, [&](int64_t i, Completion done) {
        checksum(buffer.get(), kBytes);  // As the pager does, for the time that it takes.
        queue.read(file, i * kBytes, buffer.get(), kBytes, std::move(done));
      });
  const double core_seconds = process_usage().processor_seconds - used_seconds;
  const auto [blocks, block_seconds] = time_transfers(1, 0.05, 64, [&](int64_t i, Completion done) {
    const auto block =
        static_cast<int64_t>(random_bits(1, i) % (written * kBytes / kDiskPageBytes));
    queue.read(file, block * kDiskPageBytes, buffer.get(), kDiskPageBytes, std::move(done));
  });
  return {
      .read_bytes_per_second = static_cast<double>(read * kBytes) / read_seconds,
      .write_bytes_per_second = static_cast<double>(written * kBytes) / write_seconds,
      .latency_seconds = block_seconds / static_cast<double>(blocks),
      .core_bytes_per_second = static_cast<double>(read * kBytes) / std::max(core_seconds, 1e-4)};
}

}  // namespace headrace
