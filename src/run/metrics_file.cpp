#include "run/metrics_file.h"

namespace headrace {

MetricsFile::MetricsFile(const RunFolder& folder, int64_t last_step, Reporter& reporter)
    : file_(folder.resume_metrics(last_step)),
      reporter_(reporter),
      written_bytes_(file_.size_bytes()) {}

void MetricsFile::append(const Json& line) {
  waiting_ += to_text(line) + "\n";
  flush();
}

void MetricsFile::flush() {
  try {
    file_.write(written_bytes_, waiting_.data(), std::ssize(waiting_));
    written_bytes_ += std::ssize(std::exchange(waiting_, {}));
  } catch (const Error& error) {
    if (std::exchange(has_warned_, true)) return;
    reporter_.warn(
        fmt::format("{}\n  The run goes on, and writes its metrics when it can.", error.what()));
  }
}

}  // namespace headrace
