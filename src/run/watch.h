#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "base/system.h"
#include "device/gpu_health.h"
#include "io/disk_times.h"

namespace headrace {

// What one step showed.
struct Vitals {
  int64_t step = 0;
  int64_t steps_left = 0;
  int64_t tokens = 0;
  double seconds = 0;
  double wait_seconds = 0;
  double loss = 0;
  double gradient_norm = 0;
  bool saving = false;  // A checkpoint was being written, which explains a slow step.
  ProcessUsage used;
  DiskTimes scratch;
  int64_t free_bytes = 0;    // Where the run's folder is.
  int64_t needed_bytes = 0;  // Of that, for the next checkpoint and the export.
};

struct Alarm {
  // "step_time", "loss", "grad_norm", "disk_latency", "free_space", "gpu" or "slow_rank".
  std::string signal;
  std::string text;  // What was seen, and the likely cause.
};

// Holds each step against the run's own recent steps. A signal is out of line when it passes their
// median by a large factor and by many of their deviations, so a noisy run raises its own bar. The
// other signals then point to the cause. Each signal keeps quiet for a while after an alarm.
class Watch {
 public:
  explicit Watch(bool on_gpu = false);

  std::vector<Alarm> check(const Vitals& vitals);

 private:
  using Signal = double (*)(const Vitals&);

  double median(Signal signal) const;
  bool is_high(Signal signal, const Vitals& vitals, double factor) const;
  std::string slow_step_cause(const Vitals& vitals) const;
  void check_history(const Vitals& vitals, std::vector<Alarm>& alarms) const;
  void check_space(const Vitals& vitals, std::vector<Alarm>& alarms) const;

  std::deque<Vitals> history_;
  std::map<std::string, int64_t> last_alarms_;  // The step, by signal.
  std::unique_ptr<GpuHealth> gpus_;
};

}  // namespace headrace
