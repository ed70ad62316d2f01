#include "base/trace.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <memory>
#include <mutex>
#include <system_error>
#include <vector>

#include "base/error.h"
#include "base/system.h"

namespace headrace {
namespace {

constexpr std::array kTrackNames = {"compute",   "wait",       "upload", "download",
                                    "disk read", "disk write", "host"};
constexpr int64_t kRowsPerTrack = 1000;

struct Sink {
  std::ofstream file;
  double origin_seconds = now_seconds();
  std::array<std::vector<double>, kTrackNames.size()> row_ends;
};

std::mutex sink_mutex;
std::unique_ptr<Sink> sink;

std::string json_safe(std::string_view name) {
  std::string text(name);
  std::ranges::replace_if(
      text, [](char c) { return c < ' ' || c > '~' || c == '"' || c == '\\'; }, '?');
  return text;
}

}  // namespace

TraceFile::TraceFile(const std::filesystem::path& path) {
  const std::scoped_lock lock(sink_mutex);
  if (sink) refuse("{}: this process is already writing a trace", path.string());
  auto opened = std::make_unique<Sink>();
  opened->file.open(path);
  if (!opened->file) {
    refuse("{}: cannot write the trace: {}", path.string(), std::generic_category().message(errno));
  }
  opened->file << R"({"traceEvents":[)" << '\n'
               << R"({"ph":"M","pid":1,"name":"process_name","args":{"name":"headrace"}})";
  sink = std::move(opened);
}

TraceFile::~TraceFile() {
  const std::scoped_lock lock(sink_mutex);
  sink->file << "\n]}\n";
  sink.reset();
}

bool TraceFile::is_open() {
  const std::scoped_lock lock(sink_mutex);
  return sink != nullptr;
}

bool TraceFile::has_failed() {
  const std::scoped_lock lock(sink_mutex);
  return sink && !sink->file.flush();
}

void trace_span(Track track, std::string_view name, double start_seconds, int64_t bytes) {
  trace_span(track, name, {start_seconds, now_seconds()}, bytes);
}

void trace_span(Track track, std::string_view name, Interval interval, int64_t bytes) {
  const std::scoped_lock lock(sink_mutex);
  if (!sink) return;
  const double start_seconds = interval.start;
  const double end_seconds = interval.end;
  const auto index = static_cast<int64_t>(track);
  const char* track_name = kTrackNames[index];
  std::vector<double>& ends = sink->row_ends[index];
  const int64_t row =
      std::ranges::find_if(ends, [&](double end) { return end <= start_seconds; }) - ends.begin();
  const int64_t thread = (index + 1) * kRowsPerTrack + row;
  if (row == std::ssize(ends)) {
    ends.emplace_back();
    sink->file
        << ",\n"
        << fmt::format(
               R"({{"ph":"M","pid":1,"tid":{},"name":"thread_name","args":{{"name":"{}"}}}})",
               thread, track_name);
  }
  ends[row] = end_seconds;
  sink->file << ",\n"
             << fmt::format(R"({{"ph":"X","pid":1,"tid":{},"cat":"{}","name":"{}",)"
                            R"("ts":{:.3f},"dur":{:.3f},"args":{{"bytes":{}}}}})",
                            thread, track_name, json_safe(name),
                            (start_seconds - sink->origin_seconds) * 1e6,
                            (end_seconds - start_seconds) * 1e6, bytes);
}

}  // namespace headrace
