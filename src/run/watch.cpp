#include "run/watch.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/median.h"
#include "base/sizes.h"

namespace headrace {
namespace {

constexpr size_t kLeastHistory = 8;
constexpr size_t kMostHistory = 64;
constexpr double kDeviations = 8;  // Median absolute ones.
constexpr int64_t kQuietSteps = 50;
// A shorter delay is not worth a warning, however unusual.
constexpr double kLeastDelaySeconds = 1;

double tokens_of(const Vitals& v) { return static_cast<double>(v.tokens); }
double seconds_of(const Vitals& v) { return v.seconds; }
double token_seconds_of(const Vitals& v) { return v.seconds / tokens_of(v); }
double wait_of(const Vitals& v) { return v.wait_seconds; }
double loss_of(const Vitals& v) { return v.loss; }
double norm_of(const Vitals& v) { return v.gradient_norm; }
double busy_cores_of(const Vitals& v) { return v.used.processor_seconds / v.seconds; }
double faults_of(const Vitals& v) { return static_cast<double>(v.used.major_faults); }
double byte_seconds_of(const Vitals& v) {
  return v.scratch.service_seconds / static_cast<double>(std::max<int64_t>(v.scratch.bytes, 1));
}

}  // namespace

Watch::Watch(bool on_gpu) : gpus_(on_gpu ? std::make_unique<GpuHealth>() : nullptr) {}

double Watch::median(Signal signal) const { return median_of(history_, signal); }

bool Watch::is_high(Signal signal, const Vitals& vitals, double factor) const {
  const double usual = median(signal);
  const double deviation =
      median_of(history_, [&](const Vitals& past) { return std::abs(signal(past) - usual); });
  return signal(vitals) > std::max(usual * factor, usual + kDeviations * deviation);
}

std::string Watch::slow_step_cause(const Vitals& vitals) const {
  const double delay = vitals.seconds - median(seconds_of);
  if (vitals.wait_seconds - median(wait_of) > delay / 2) return "it waited for transfers";
  if (faults_of(vitals) > median(faults_of) + 1000) {
    return "the process is being swapped, as another one takes the memory";
  }
  if (busy_cores_of(vitals) < 0.8 * median(busy_cores_of)) {
    return "another process takes the cores, or this one was paused";
  }
  return "the cores ran, but slowly: heat, a power limit, or a neighbour on the memory bus";
}

void Watch::check_history(const Vitals& vitals, std::vector<Alarm>& alarms) const {
  if (!vitals.saving && is_high(seconds_of, vitals, 1.5) &&
      is_high(token_seconds_of, vitals, 1.5) &&
      vitals.seconds > median(seconds_of) + kLeastDelaySeconds) {
    alarms.push_back(
        {"step_time", fmt::format("took {:.1f} s, against a usual {:.2f} s. Likely cause: {}",
                                  vitals.seconds, median(seconds_of), slow_step_cause(vitals))});
  }
  const double usual_disk_seconds =
      median(byte_seconds_of) * static_cast<double>(vitals.scratch.bytes);
  if (!vitals.saving && is_high(byte_seconds_of, vitals, 2) &&
      vitals.scratch.service_seconds > usual_disk_seconds + kLeastDelaySeconds) {
    alarms.push_back(
        {"disk_latency",
         fmt::format(
             "the disk took {:.1f} times its usual time. Likely cause: another process uses "
             "it, or the SSD is hot or has filled its write cache",
             vitals.scratch.service_seconds / usual_disk_seconds)});
  }
  // A short step, such as an epoch's last, is a small sample.
  if (2 * tokens_of(vitals) < median(tokens_of)) return;
  const bool steep = is_high(norm_of, vitals, 5);
  if (is_high(loss_of, vitals, 1.5)) {
    const bool was_steep = is_high(norm_of, history_.back(), 2);
    alarms.push_back(
        {"loss", fmt::format("loss is {:.3g}, against a usual {:.3g}. Likely cause: {}",
                             vitals.loss, median(loss_of),
                             was_steep ? "training is unstable, so try a lower --lr"
                                       : "unusual or damaged examples in this step")});
  } else if (steep) {
    alarms.push_back(
        {"grad_norm",
         fmt::format("gradient norm is {:.3g}, against a usual {:.3g}. Likely cause: an "
                     "odd example, or if it goes on, too high an --lr",
                     vitals.gradient_norm, median(norm_of))});
  }
}

void Watch::check_space(const Vitals& vitals, std::vector<Alarm>& alarms) const {
  const auto spare_of = [](const Vitals& v) { return v.free_bytes - v.needed_bytes; };
  const auto warn = [&](const std::string& outlook) {
    alarms.push_back({"free_space", fmt::format("{} of the disk is free, {}. Likely cause: another "
                                                "process is filling it",
                                                format_size(vitals.free_bytes), outlook)});
  };
  if (spare_of(vitals) < 0) {
    warn(fmt::format("but the next checkpoint and the model need {}",
                     format_size(vitals.needed_bytes)));
    return;
  }
  if (history_.size() < kLeastHistory) return;
  // The median, since our own checkpoints come in jumps.
  std::vector<double> falls;
  for (size_t i = 1; i < history_.size(); ++i) {
    falls.push_back(static_cast<double>(history_[i - 1].free_bytes - history_[i].free_bytes));
  }
  const double fall = median_of(falls);
  const auto spare = static_cast<double>(spare_of(vitals));
  if (fall > kMiB && fall * static_cast<double>(vitals.steps_left) > spare) {
    warn(fmt::format("and at this rate too little will be in {:.0f} steps", spare / fall));
  }
}

std::vector<Alarm> Watch::check(const Vitals& vitals) {
  std::vector<Alarm> alarms;
  const bool finite = std::isfinite(vitals.loss) && std::isfinite(vitals.gradient_norm);
  if (finite && history_.size() >= kLeastHistory) check_history(vitals, alarms);
  check_space(vitals, alarms);
  std::erase_if(alarms, [&](const Alarm& alarm) {
    const auto [last, is_first] = last_alarms_.try_emplace(alarm.signal, vitals.step);
    if (!is_first && vitals.step < last->second + kQuietSteps) return true;
    last->second = vitals.step;
    return false;
  });
  for (std::string& fault : gpus_ ? gpus_->new_faults() : std::vector<std::string>()) {
    alarms.push_back({"gpu", std::move(fault)});
  }
  if (finite) history_.push_back(vitals);
  if (history_.size() > kMostHistory) history_.pop_front();
  return alarms;
}

}  // namespace headrace
