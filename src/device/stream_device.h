#pragma once

#include <array>
#include <mutex>

#include "base/worker.h"
#include "device/device.h"

namespace headrace {

// A queue that a device works through in order. No method waits for it, and each may throw.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual void run(std::function<void()> work) = 0;
  virtual void copy(std::byte* to, const std::byte* from, int64_t bytes) = 0;
  // `event` is of a stream of the same device.
  virtual void wait_for(const EventPtr& event) = 0;
  virtual EventPtr record() = 0;
};

enum class Lane : uint8_t { kCompute, kUpload, kDownload };

// Orders three streams by events. A GPU and the simulated device differ in their streams alone, so
// every wait that a GPU relies on is one that the simulated device tests.
class StreamDevice : public Device {
 public:
  using MakeStream = std::function<std::unique_ptr<Stream>(Lane)>;

  EventPtr upload(Copy copy) final { return enqueue(uploads_, std::move(copy)); }
  EventPtr download(Copy copy) final { return enqueue(downloads_, std::move(copy)); }
  void launch(std::string name, std::function<void()> work) final;
  void wait_for(const EventPtr& event) final;
  EventPtr record() final { return compute_->record(); }
  void drain() final;
  double busy_seconds() const final { return busy_seconds_; }

 protected:
  explicit StreamDevice(const MakeStream& make_stream);

 private:
  struct CopyQueue {
    std::unique_ptr<Stream> stream;
    std::mutex mutex;
    Workers watcher{1};  // Waits for the end of each copy, and tells its owner.
  };

  struct Span {
    std::string name;
    EventPtr start;
    EventPtr end;
  };

  EventPtr enqueue(CopyQueue& queue, Copy copy);
  void note_failure(const std::exception_ptr& error);
  void throw_if_failed();

  std::mutex failure_mutex_;
  std::exception_ptr failure_;  // Of a copy, which compute may have been told to rely on.
  std::vector<Span> spans_;
  double busy_seconds_ = 0;
  std::unique_ptr<Stream> compute_;
  CopyQueue uploads_;
  CopyQueue downloads_;
};

}  // namespace headrace
