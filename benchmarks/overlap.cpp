// How much of a step the simulated device computes, at the ratios of two real machines.
// Usage: overlap_bench FOLDER_OF_HARDWARE_FILES SCRATCH_FOLDER
//
// The batch and the placement are what the planner chooses for Qwen2.5-7B on that machine. The real
// trainer then runs them on a miniature, in which every width and every count of tokens is
// divided by one number. Weights, state and activations all shrink by its square, so they keep
// their proportions. The link, the host's update and the disk are throttled until they take the
// same share of the miniature's measured compute as they would of the card's.

#include <sched.h>

#include <thread>

#include "base/parallel.h"
#include "base/random.h"
#include "base/system.h"
#include "device/simulated_device.h"
#include "io/atomic_folder.h"
#include "models/loading/weights_writer.h"
#include "plan/training/advice.h"
#include "runtime/compute_scope.h"
#include "train/trainer.h"

namespace headrace {
namespace {

constexpr int64_t kExampleTokens = 2048;
constexpr double kUnthrottled = 1e15;

Model qwen_7b(int64_t scale) {
  return build_model(
      Config::parse(fmt::format(R"({{"model_type": "qwen2", "vocab_size": {}, "hidden_size": {},
                       "intermediate_size": {}, "num_hidden_layers": 28, "num_attention_heads": {},
                       "num_key_value_heads": {}}})",
                                152064 / scale, 3584 / scale, 18944 / scale, scale == 1 ? 28 : 7,
                                scale == 1 ? 4 : 1),
                    "config"));
}

int64_t scale_of(const Model& miniature) { return 3584 / miniature.hidden; }

Model make_miniature(int64_t scale, const std::filesystem::path& folder) {
  Model model = qwen_7b(scale);
  WeightsWriter writer(folder, model.parameters, DType::kF32, false);
  for (ParameterId id = 0; id < std::ssize(model.parameters); ++id) {
    std::vector<float> values(model.parameters[id].size());
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = static_cast<float>(random_bits(id, i) % 2001) * 5e-5F - 0.05F;
    }
    writer.write(id, 0, std::as_bytes(std::span(values)));
  }
  writer.finish();
  attach_weights(model, read_safetensors_folder(folder), folder);
  return model;
}

// The host and the copies have the first core, and the device the others. Left alone, the system
// often wakes the device on the host's core, which no real card takes.
void run_as(Side side) {
  static const cpu_set_t all = [] {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    return cores;
  }();
  cpu_set_t own = all;
  for (int core = 0, seen = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &all) && (seen++ == 0) == (side == Side::kDevice)) CPU_CLR(core, &own);
  }
  if (sched_setaffinity(0, sizeof own, &own) != 0) fail("this benchmark needs two cores");
}

void take_seconds(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

// Reads and writes take turns.
class SlowDisk final : public DiskBackend {
 public:
  explicit SlowDisk(const double& bytes_per_second) : bytes_per_second_(bytes_per_second) {}

  void start(DiskCall call) override {
    const double seconds = static_cast<double>(call.bytes) / bytes_per_second_;
    gate_.post([this, seconds, call = std::move(call)]() mutable {
      take_seconds(seconds);
      real_->start(std::move(call));
    });
  }

 private:
  const double& bytes_per_second_;
  std::unique_ptr<DiskBackend> real_ = make_disk_backend();
  Workers gate_{1};
};

// Only the main thread is the host.
thread_local double host_bytes_per_second = kUnthrottled;

void slow_adamw(const AdamWArgs& args) {
  const double end_seconds = now_seconds() + Hardware::kUpdateBytes *
                                                 static_cast<double>(args.weights.cols) /
                                                 host_bytes_per_second;
  default_kernels().kernels->adamw(args);
  take_seconds(end_seconds - now_seconds());
}

double share_of_state(const Plan& plan, Home home) {
  double all = 0;
  double there = 0;
  for (const ParameterEntries& own : plan.layout.parameters) {
    const Entry& state = plan.layout.entries[own.state];
    all += static_cast<double>(state.bytes);
    there += state.home == home ? static_cast<double>(state.bytes) : 0;
  }
  return there / all;
}

// Takes the most RAM that leaves half of the state on disk, which grows with the batch.
bool plan_with_half_on_disk(Scenario& scenario) {
  const auto is_half_on_disk = [&](int64_t gib) {
    scenario.budgets.ram_bytes = gib * kGiB;
    return !replan(scenario) || share_of_state(scenario.plan, Home::kDisk) >= 0.5;
  };
  int64_t low = 8;
  for (int64_t high = 512; high - low > 1;) {
    const int64_t middle = (low + high) / 2;
    (is_half_on_disk(middle) ? low : high) = middle;
  }
  return is_half_on_disk(low);
}

Scenario recommended(const Model& model, const Hardware& hardware, int64_t vram_bytes,
                     const std::function<bool(Scenario&)>& make_plan) {
  Scenario scenario{&model,
                    {{}, kLeastBatchTokens, DataShape::uniform(1 << 30, kExampleTokens)},
                    hardware,
                    {hardware.host.memory_bytes / 8 * 7, vram_bytes, hardware.disk.bytes}};
  make_plan(scenario);
  grow_batch(scenario, 1, make_plan);
  return scenario;
}

// The same homes, sides and depths.
Plan shrink(const Plan& original, const Model& miniature) {
  const int64_t scale = scale_of(miniature);
  StepShape shape = original.layout.shape;
  shape.on_gpu = false;
  for (int64_t* tokens : {&shape.step_tokens, &shape.longest_example, &shape.chunk_tokens}) {
    *tokens /= scale;
  }
  Plan plan{make_layout(miniature, shape, false)};
  SlotSizer sizer(plan.layout, false);
  for (size_t id = 0; id < plan.layout.entries.size(); ++id) {
    plan.layout.entries[id].home = original.layout.entries.at(id).home;
  }
  for (size_t id = 0; id < plan.layout.parameters.size(); ++id) {
    plan.layout.parameters[id].update_side = original.layout.parameters[id].update_side;
  }
  // A slice of the miniature is a whole matrix, which is 16 slices of the original.
  plan.slots =
      sizer.size(plan.layout, {original.depths.actions, ceil_div(original.depths.slices, 16)});
  return plan;
}

struct Timing {
  double seconds = 0;
  double busy_seconds = 0;
};

// Of the steps after the first, which has no update. `factor` turns the machine's rates into the
// miniature's.
Timing time_steps(const Scenario& scenario, const Model& miniature, double factor, int steps,
                  const std::filesystem::path& scratch) {
  const Plan plan = shrink(scenario.plan, miniature);
  const Hardware& hardware = scenario.hardware;
  SimulatedDevice device({64 * kGiB, hardware.link.bytes_per_second * factor, 0});
  device.launch("move", [] { run_as(Side::kDevice); });
  Budget ram("RAM", 64 * kGiB);
  Budget vram("VRAM", 64 * kGiB);
  double disk_bytes_per_second = kUnthrottled;
  Kernels kernels = *default_kernels().kernels;
  kernels.adamw = slow_adamw;
  const KernelScope scope(&kernels);
  Trainer trainer(miniature, plan,
                  {device, ram, vram, scratch, nullptr,
                   [&] { return std::make_unique<SlowDisk>(disk_bytes_per_second); }},
                  {});
  host_bytes_per_second = hardware.host.bytes_per_second * factor;
  const int64_t scale = scale_of(miniature);
  Batch batch(scenario.job.batch_tokens / kExampleTokens);
  for (size_t i = 0; i < batch.size() * kExampleTokens / scale; ++i) {
    Example& example = batch[i % batch.size()];
    example.ids.push_back(static_cast<int32_t>(random_bits(0, i) % miniature.vocabulary));
    example.labels.push_back(example.ids.back());
  }
  trainer.step(batch, 1e-4);
  disk_bytes_per_second = hardware.disk.read_bytes_per_second * factor;
  const Timing before{now_seconds(), device.busy_seconds()};
  for (int step = 0; step < steps; ++step) trainer.step(batch, 1e-4);
  return {(now_seconds() - before.seconds) / steps,
          (device.busy_seconds() - before.busy_seconds) / steps};
}

void measure(const char* title, const Scenario& scenario, int64_t scale,
             const std::filesystem::path& parent) {
  const AtomicFolder folder(parent / "overlap");  // Never committed, and so removed.
  const std::filesystem::path& scratch = folder.path();
  const Model miniature = make_miniature(scale, scratch);
  const Prediction& step = scenario.plan.prediction;
  fmt::print(
      "{}\n  --ram {} --vram {} --batch-tokens {}; of the state {:.0f}% in RAM, {:.0f}% on disk\n",
      title, format_size(scenario.budgets.ram_bytes), format_size(scenario.budgets.vram_bytes),
      scenario.job.batch_tokens, 100 * share_of_state(scenario.plan, Home::kRam),
      100 * share_of_state(scenario.plan, Home::kDisk));
  const double compute_seconds =
      time_steps(scenario, miniature, kUnthrottled, 2, scratch).busy_seconds;
  const double factor = step.compute_seconds / compute_seconds / (scale * scale);
  const Timing timing = time_steps(scenario, miniature, factor, 4, scratch);
  const double busy = timing.busy_seconds / timing.seconds;
  fmt::print(
      "  a step computes for {:.1f} s alone, and throttled for {:.1f} of {:.1f} s\n"
      "  busy: {:.1f}% (planned {:.1f}%; at least 90%, {})\n",
      compute_seconds, timing.busy_seconds, timing.seconds, 100 * busy,
      100 * (1 - step.wait_seconds / step.step_seconds), busy >= 0.9 ? "met" : "MISSED");
  std::fflush(stdout);
}

Hardware hardware_in(const std::filesystem::path& path) {
  Hardware hardware;
  HardwareFile(path).apply_to(hardware);
  return hardware;
}

void run(const std::filesystem::path& profiles, const std::filesystem::path& scratch) {
  const int threads = std::max(usable_cores() - 1, 1);
  run_as(Side::kDevice);
  const ComputeScope compute(threads);
  run_as(Side::kHost);
  const Model model = qwen_7b(1);
  measure("H100, state in RAM",
          recommended(model, hardware_in(profiles / "h100.json"), 48 * kGiB, replan), 16, scratch);

  Hardware desktop = hardware_in(profiles / "rtx4090.json");
  desktop.disk.read_bytes_per_second = desktop.disk.write_bytes_per_second = 1.5e9;
  measure("RTX 4090, half of the state on a 1.5 GB/s SSD",
          recommended(model, desktop, desktop.device.memory_bytes / 10 * 9, plan_with_half_on_disk),
          32, scratch);
}

}  // namespace
}  // namespace headrace

int main(int count, char** arguments) try {
  if (count != 3) headrace::refuse("usage: overlap_bench HARDWARE_FOLDER SCRATCH_FOLDER");
  headrace::run(arguments[1], arguments[2]);
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
