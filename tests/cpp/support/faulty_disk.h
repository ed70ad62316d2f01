#pragma once

#include <functional>
#include <optional>

#include "base/worker.h"
#include "io/disk_backend.h"

namespace headrace {

// Shows each call to `fault`, one at a time. That may shorten the call, or return a result in its
// place.
class FaultyDisk final : public DiskBackend {
 public:
  using Fault = std::function<std::optional<int64_t>(DiskCall&)>;

  explicit FaultyDisk(Fault fault) : fault_(std::move(fault)) {}

  void start(DiskCall call) override {
    gate_.post([this, call = std::move(call)]() mutable {
      if (const std::optional<int64_t> result = fault_(call)) {
        call.done(*result);
      } else {
        real_->start(std::move(call));
      }
    });
  }

 private:
  Fault fault_;
  std::unique_ptr<DiskBackend> real_ = make_thread_backend();
  Workers gate_{1};
};

}  // namespace headrace
