#include "device/stream_device.h"

#include <utility>

#include "base/system.h"
#include "base/trace.h"

namespace headrace {

StreamDevice::StreamDevice(const MakeStream& make_stream)
    : compute_(make_stream(Lane::kCompute)),
      uploads_{make_stream(Lane::kUpload)},
      downloads_{make_stream(Lane::kDownload)} {}

EventPtr StreamDevice::enqueue(CopyQueue& queue, Copy copy) {
  const std::scoped_lock lock(queue.mutex);
  EventPtr end;
  try {
    if (copy.after) queue.stream->wait_for(copy.after);
    queue.stream->copy(copy.to, copy.from, copy.bytes);
    end = queue.stream->record();
  } catch (...) {
    note_failure(std::current_exception());
  }
  queue.watcher.post([this, end, done = std::move(copy.done)] {
    std::exception_ptr error;
    try {
      if (end) end->wait();
      throw_if_failed();
    } catch (...) {
      note_failure(error = std::current_exception());
    }
    done(error);
  });
  return end;
}

void StreamDevice::launch(std::string name, std::function<void()> work) {
  throw_if_failed();
  EventPtr start = compute_->record();
  compute_->run(std::move(work));
  spans_.push_back({std::move(name), std::move(start), compute_->record()});
}

void StreamDevice::wait_for(const EventPtr& event) {
  if (event) compute_->wait_for(event);
}

void StreamDevice::drain() {
  const std::vector<Span> spans = std::exchange(spans_, {});
  const EventPtr last = compute_->record();
  last->wait();
  throw_if_failed();
  const double last_seconds = now_seconds();
  for (const Span& span : spans) {
    const double seconds = span.end->seconds_since(*span.start);
    busy_seconds_ += seconds;
    if (!TraceFile::is_open()) continue;
    const double start_seconds = last_seconds - last->seconds_since(*span.start);
    trace_span(Track::kCompute, span.name, {start_seconds, start_seconds + seconds});
  }
}

void StreamDevice::note_failure(const std::exception_ptr& error) {
  const std::scoped_lock lock(failure_mutex_);
  if (!failure_) failure_ = error;
}

void StreamDevice::throw_if_failed() {
  const std::scoped_lock lock(failure_mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace headrace
