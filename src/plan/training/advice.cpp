#include "plan/training/advice.h"

#include <cmath>

namespace headrace {
namespace {

constexpr int64_t kMostBatchTokens = int64_t{1} << 19;
constexpr double kWorthwhileGain = 0.05;
constexpr int64_t kAnyBytes = int64_t{1} << 60;

// The share of a step whose time does not grow with its tokens, or is spent waiting.
double held_up_share(const Prediction& step) {
  return 1 - step.compute_seconds / step.step_seconds;
}

double speed_up(const Scenario& before, const Scenario& after) {
  return before.plan.prediction.seconds_per_token() / after.plan.prediction.seconds_per_token();
}

// Tries changes to a scenario, and keeps the best.
class Trials {
 public:
  using Change = std::function<void(Scenario&)>;

  explicit Trials(const Scenario& base) : base_(base) {}

  void with_new_plan(const std::string& name, const Change& change) {
    Scenario changed = base_;
    changed.job.micro_batch_tokens = base_.plan.layout.shape.chunk_tokens;
    changed.budgets.disk_bytes = kAnyBytes;
    change(changed);
    if (replan(changed)) keep(name, changed);
  }

  void with_same_plan(const std::string& name, const Change& change) {
    Scenario changed = base_;
    change(changed);
    changed.plan.prediction = replay_step(
        *changed.model, changed.plan.sample ? *changed.plan.sample : changed.plan.layout,
        changed.plan.slots, changed.job, changed.hardware);
    keep(name, changed);
  }

  Advice best;

 private:
  void keep(const std::string& name, const Scenario& changed) {
    const double gain = speed_up(base_, changed);
    if (gain > best.speed_up) best = {name, gain};
  }

  const Scenario& base_;
};

Advice best_flag(const Scenario& base) {
  const Prediction& step = base.plan.prediction;
  const Job& job = base.job;
  Trials trials(base);
  if (held_up_share(step) > kWorthwhileGain && job.batch_tokens < job.data.tokens) {
    trials.with_new_plan(fmt::format("--batch-tokens {}", 2 * job.step_tokens()),
                         [&](Scenario& s) { s.job.batch_tokens = 2 * job.step_tokens(); });
  }
  if (step.wait_seconds + step.recompute_seconds < kWorthwhileGain * step.step_seconds) {
    return trials.best;
  }
  const int64_t ram_mib =
      std::min(2 * base.budgets.ram_bytes, base.hardware.host.memory_bytes) / kMiB;
  if (static_cast<double>(ram_mib * kMiB) > 1.25 * static_cast<double>(base.budgets.ram_bytes)) {
    trials.with_new_plan(fmt::format("--ram {}MiB", ram_mib),
                         [&](Scenario& s) { s.budgets.ram_bytes = ram_mib * kMiB; });
  }
  if (job.format.moments != Moments::kByte && base.model->adapters.empty() &&
      step.disk_seconds + step.remote_seconds > 0) {
    trials.with_new_plan("--optimizer adamw-8bit",
                         [](Scenario& s) { s.job.format.moments = Moments::kByte; });
  }
  if (job.overflow != Overflow::kAuto) {
    trials.with_new_plan("--activations auto",
                         [](Scenario& s) { s.job.overflow = Overflow::kAuto; });
  }
  return trials.best;
}

Advice best_hardware(const Scenario& base) {
  const Prediction& step = base.plan.prediction;
  Trials trials(base);
  trials.with_same_plan("a processor twice as fast", [](Scenario& s) {
    for (Rates* rates : {&s.hardware.device.bf16, &s.hardware.device.fp32}) {
      *rates = {2 * rates->product_flops, 2 * rates->attention_flops, 2 * rates->values_per_second,
                rates->call_seconds / 2};
    }
  });
  if (held_up_share(step) < kWorthwhileGain) return trials.best;
  trials.with_same_plan("RAM twice as fast",
                        [](Scenario& s) { s.hardware.host.bytes_per_second *= 2; });
  if (step.link_seconds > 0) {
    trials.with_same_plan("a link to the device twice as fast",
                          [](Scenario& s) { s.hardware.link.bytes_per_second *= 2; });
  }
  if (step.remote_seconds > 0) {
    trials.with_same_plan("remote memory twice as fast", [](Scenario& s) {
      s.hardware.remote.bytes_per_second *= 2;
      s.hardware.remote.latency_seconds /= 2;
    });
  }
  if (step.network_seconds > 0) {
    trials.with_same_plan("a network twice as fast", [](Scenario& s) {
      const Hardware::Network now = s.hardware.assumed_network();
      s.hardware.network = {2 * now.bytes_per_second, now.latency_seconds / 2};
    });
  }
  if (step.disk_seconds > 0) {
    trials.with_same_plan("a disk twice as fast", [](Scenario& s) {
      s.hardware.disk.read_bytes_per_second *= 2;
      s.hardware.disk.write_bytes_per_second *= 2;
    });
  }
  return trials.best;
}

}  // namespace

bool replan(Scenario& scenario) {
  std::optional<Plan> plan =
      find_plan(*scenario.model, scenario.job, scenario.hardware, scenario.budgets);
  if (plan) scenario.plan = std::move(*plan);
  return plan.has_value();
}

void grow_batch(Scenario& scenario, int64_t least_steps,
                const std::function<bool(Scenario&)>& plan_again) {
  const int64_t most = std::min(kMostBatchTokens, scenario.job.data.tokens / least_steps);
  // A step costs at least its compute, so a batch that cannot hide the rest is passed over.
  for (Prediction step = scenario.plan.prediction; held_up_share(step) > kWorthwhileGain;) {
    Scenario larger = scenario;
    const double busiest = std::max({step.update_seconds, step.link_seconds, step.disk_seconds,
                                     step.remote_seconds, step.network_seconds});
    int64_t& tokens = larger.job.batch_tokens;
    tokens *= 2;
    while (2 * tokens <= most && static_cast<double>(2 * tokens) * step.compute_seconds <
                                     static_cast<double>(step.tokens) * busiest) {
      tokens *= 2;
    }
    while (tokens > scenario.job.batch_tokens && tokens <= most && !plan_again(larger)) tokens /= 2;
    if (tokens > most || tokens == scenario.job.batch_tokens) return;
    const bool unchanged = larger.plan.prediction.tokens == step.tokens;
    if (!unchanged && speed_up(scenario, larger) < 1 + kWorthwhileGain) return;
    scenario = std::move(larger);
    step = scenario.plan.prediction;
  }
}

Advice best_change(const Scenario& scenario) {
  const Advice flag = best_flag(scenario);
  const Advice hardware = best_hardware(scenario);
  // A flag costs nothing to try.
  const bool worthwhile = flag.speed_up > 1 + kWorthwhileGain;
  return worthwhile && 4 * (flag.speed_up - 1) >= hardware.speed_up - 1 ? flag : hardware;
}

Json sweep_memory(const Scenario& scenario) {
  constexpr int kPoints = 10;
  constexpr double kSameSpeed = 1.01;
  Scenario trial = scenario;
  trial.budgets.disk_bytes = kAnyBytes;
  const auto seconds_at = [&](int64_t ram_bytes) {
    trial.budgets.ram_bytes = ram_bytes;
    return replan(trial) ? trial.plan.prediction.step_seconds : INFINITY;
  };
  const double best_seconds = seconds_at(kAnyBytes);
  const int64_t most = advised_mib(trial.plan.ram_bytes);
  const int64_t least = std::min(
      advised_mib(smallest_plan(*trial.model, trial.job, trial.hardware, trial.budgets).ram_bytes),
      most);

  Json points = Json::array();
  int64_t slow = least - 1;  // The largest budget that is known to cost speed, in MiB.
  int64_t fast = most;
  for (int64_t point = 0, last = 0; point < kPoints; ++point) {
    const double ratio = static_cast<double>(most) / static_cast<double>(least);
    const int64_t mib = std::llround(static_cast<double>(least) *
                                     std::pow(ratio, static_cast<double>(point) / (kPoints - 1)));
    if (std::exchange(last, mib) == mib) continue;
    const double seconds = seconds_at(mib * kMiB);
    if (!std::isfinite(seconds)) continue;
    if (seconds <= best_seconds * kSameSpeed) {
      fast = std::min(fast, mib);
    } else if (mib < fast) {
      slow = mib;
    }
    const Prediction& step = trial.plan.prediction;
    points.push_back({{"ram_bytes", mib * kMiB},
                      {"disk_bytes", trial.plan.store.disk_bytes},
                      {"remote_bytes", trial.plan.store.remote_bytes},
                      {"step_seconds", seconds},
                      {"tokens_per_second", 1 / step.seconds_per_token()},
                      {"share_of_best", best_seconds / seconds},
                      {"limited_by", step.limited_by()}});
  }
  while (fast - slow > std::max<int64_t>(fast / 32, 1)) {
    const int64_t middle = (slow + fast) / 2;
    (seconds_at(middle * kMiB) <= best_seconds * kSameSpeed ? fast : slow) = middle;
  }
  // Speed falls in steps, and a run's process is not quite the size of this one.
  const int64_t advised = std::min(advised_mib((fast + fast / 100) * kMiB), most);
  return {{"points", points}, {"least_ram_bytes", advised * kMiB}};
}

}  // namespace headrace
