#include "comm/group.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>
#include <deque>
#include <mutex>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "base/error.h"
#include "base/system.h"
#include "base/trace.h"

namespace headrace {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

// On a card it is a stream that waits, and the events around that are read once they have passed.
class WaitClock {
 public:
  static WaitClock& instance() {
    static auto* clock = new WaitClock;  // No event may be destroyed after its driver.
    return *clock;
  }

  void time(c10::Device device, const std::function<void()>& wait) {
    const double start_seconds = now_seconds();
    std::optional<c10::Event> start;
    if (!device.is_cpu()) start = mark(device);
    wait();
    const std::scoped_lock lock(mutex_);
    if (start) {
      marks_.emplace_back(std::move(*start), mark(device));
      read_marks();
      return;
    }
    seconds_ += now_seconds() - start_seconds;
    trace_span(Track::kWait, "other ranks", start_seconds);
  }

  double seconds() {
    const std::scoped_lock lock(mutex_);
    read_marks();
    return seconds_;
  }

 private:
  static c10::Event mark(c10::Device device) {
    c10::Event event(device.type(), c10::EventFlag::BACKEND_DEFAULT);
    event.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    return event;
  }

  void read_marks() {
    for (; !marks_.empty() && marks_.front().second.query(); marks_.pop_front()) {
      seconds_ += marks_.front().first.elapsedTime(marks_.front().second) / 1e3;
    }
  }

  std::mutex mutex_;
  double seconds_ = 0;
  std::deque<std::pair<c10::Event, c10::Event>> marks_;
};

template <class Call>
auto with_rank_errors(const Call& call) {
  try {
    return call();
  } catch (const std::exception& error) {
    throw RankError("the ranks have lost contact: " + first_line(error.what()));
  }
}

// The library gets a view that owns nothing. Its threads let go of a tensor some time after they
// have ended, and memory must be free when the plan says so.
at::Tensor borrowed(const at::Tensor& values) {
  HEADRACE_CHECK(values.is_contiguous(), "Group: a tensor is not contiguous");
  return at::from_blob(values.data_ptr(), {values.numel()}, values.options());
}

}  // namespace

struct Transfers::Transfer {
  Work work;
  std::vector<at::Tensor> tensors;
};

struct Group::Handle {
  c10::intrusive_ptr<c10d::ProcessGroup> group;

  template <class Start>
  void start(std::vector<at::Tensor> tensors, Transfers& transfers, const Start& call) const {
    std::vector<at::Tensor> views(tensors.size());
    std::ranges::transform(tensors, views.begin(), borrowed);
    transfers.transfers_.push_back(
        {with_rank_errors([&] { return call(*group, views); }), std::move(tensors)});
  }
};

Transfers::Transfers() = default;
Transfers::Transfers(Transfers&& other) noexcept = default;

Transfers::~Transfers() {
  if (transfers_.empty()) return;
  std::ignore = new (std::nothrow) std::vector<Transfer>(std::move(transfers_));
}

// It waits for each even after a failure, as a tensor may be a view of the caller's memory.
void Transfers::wait() {
  if (transfers_.empty()) return;
  std::exception_ptr error;
  WaitClock::instance().time(transfers_[0].tensors[0].device(), [&] {
    for (const Transfer& transfer : transfers_) {
      try {
        with_rank_errors([&] { return transfer.work->wait(); });
      } catch (const RankError&) {
        if (!error) error = std::current_exception();
      }
    }
  });
  if (error) std::rethrow_exception(error);
  transfers_.clear();
}

Group::Group(const std::string& name)
    : handle_(std::make_shared<Handle>(Handle{c10d::resolve_process_group(name)})),
      rank_(handle_->group->getRank()),
      size_(handle_->group->getSize()) {}

double Group::wait_seconds() { return WaitClock::instance().seconds(); }

void Group::broadcast(const at::Tensor& values, int32_t root, Transfers& transfers) const {
  if (is_alone()) return;
  handle_->start({values}, transfers, [&](auto& group, auto& views) {
    views[0] = views[0].view(at::kByte);
    return group.broadcast(views, {.rootRank = root});
  });
}

void Group::reduce(const at::Tensor& values, int32_t root, Transfers& transfers) const {
  if (is_alone()) return;
  handle_->start({values}, transfers,
                 [&](auto& group, auto& views) { return group.reduce(views, {.rootRank = root}); });
}

void Group::all_reduce(const at::Tensor& values) const {
  if (is_alone()) return;
  Transfers transfers;
  handle_->start({values}, transfers,
                 [](auto& group, auto& views) { return group.allreduce(views); });
  transfers.wait();
}

void Group::hand_to_leader(const at::Tensor& values, int32_t sender) const {
  if (sender == 0) return;
  Transfers transfers;
  handle_->start({values}, transfers, [&](auto& group, auto& views) {
    return is_leader() ? group.recv(views, sender, 0) : group.send(views, 0, 0);
  });
  transfers.wait();
}

void Group::all_to_all(const at::Tensor& sent, std::vector<int64_t> sent_counts,
                       const at::Tensor& received, std::vector<int64_t> received_counts) const {
  if (is_alone()) {
    received.copy_(sent);
    return;
  }
  Transfers transfers;
  handle_->start({received, sent}, transfers, [&](auto& group, auto& views) {
    return group.alltoall_base(views[0], views[1], received_counts, sent_counts);
  });
  transfers.wait();
}

std::vector<Json> Group::exchange(const std::string& topic, const Json& own) const {
  if (is_alone()) return std::vector<Json>(1, own);  // NOLINT: braces would make one array.
  const std::vector<uint8_t> bytes = Json::to_cbor(Json::array({topic, own}));
  const at::Tensor sizes = at::zeros({size_}, at::kLong);
  sizes.data_ptr<int64_t>()[rank_] = std::ssize(bytes);
  all_reduce(sizes);
  const at::Tensor all = at::zeros({size_, sizes.max().item<int64_t>()}, at::kByte);
  std::memcpy(all[rank_].data_ptr(), bytes.data(), bytes.size());
  all_reduce(all);
  std::vector<Json> values;
  for (int32_t rank = 0; rank < size_; ++rank) {
    const uint8_t* start = all[rank].data_ptr<uint8_t>();
    Json message = Json::from_cbor(start, start + sizes.data_ptr<int64_t>()[rank]);
    if (const std::string theirs = message[0]; theirs != topic) {
      fail("rank {} is at \"{}\" while rank {} is at \"{}\"\n  Give every rank the same command.",
           rank, theirs, rank_, topic);
    }
    values.push_back(std::move(message[1]));
  }
  return values;
}

void Group::leader_first(const std::string& topic, const std::function<void()>& work) const {
  for (const bool leads : {true, false}) {
    if (leads == is_leader()) work();
    exchange(topic);
  }
}

}  // namespace headrace
