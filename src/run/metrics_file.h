#pragma once

#include "run/reporter.h"
#include "run/run_folder.h"

namespace headrace {

// A run's metrics.jsonl. A log is worth less than the weights, so a write that fails stops nothing:
// its lines wait in memory for the next.
class MetricsFile {
 public:
  // It keeps the lines up to `last_step`. The reporter must outlive it.
  MetricsFile(const RunFolder& folder, int64_t last_step, Reporter& reporter);

  void append(const Json& line);
  // Tries again to write the lines that wait.
  void flush();

 private:
  File file_;
  Reporter& reporter_;
  int64_t written_bytes_;
  std::string waiting_;
  bool has_warned_ = false;
};

}  // namespace headrace
