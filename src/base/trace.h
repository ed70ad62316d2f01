#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace headrace {

// While it lives, the spans of the whole process go to a file in the Trace Event format, which
// Perfetto opens. Events are written as they end, so memory does not grow with the run.
class TraceFile {
 public:
  explicit TraceFile(const std::filesystem::path& path);
  ~TraceFile();

  static bool is_open();
  // Whether a write to the open trace has failed, as on a full disk.
  static bool has_failed();

  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;
};

enum class Track : uint8_t { kCompute, kWait, kUpload, kDownload, kDiskRead, kDiskWrite, kHost };

// In seconds of now_seconds.
struct Interval {
  double start = 0;
  double end = 0;
};

// Spans of a track may overlap, and are then laid out in several rows. Thread-safe, and nearly free
// without a TraceFile.
void trace_span(Track track, std::string_view name, Interval interval, int64_t bytes = 0);
// For a span that ends now.
void trace_span(Track track, std::string_view name, double start_seconds, int64_t bytes = 0);

}  // namespace headrace
