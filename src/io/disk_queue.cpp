#include "io/disk_queue.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <future>

#include "base/error.h"
#include "base/sizes.h"
#include "base/system.h"

namespace headrace {
namespace {

constexpr int64_t kPieceBytes = 2 * kMiB;
// Writes never fill the drive's queue, so that a new read does not stand behind many of them.
constexpr int kMaxWritesInFlight = DiskBackend::kMaxInFlight / 4;

// io_uring cancels the calls of a thread that ends. They are as good as interrupted.
bool is_worth_continuing(int64_t result) {
  return result == -EINTR || result == -EAGAIN || result == -ECANCELED || result >= kDiskPageBytes;
}

[[noreturn]] void fail_transfer(const File& file, bool write, int64_t offset, int64_t result) {
  const int stall = write ? ENOSPC : ENODATA;
  fail_on_disk(file.name(), fmt::format("{} at byte {}", write ? "write" : "read", offset),
               result < 0 ? static_cast<int>(-result) : stall);
}

// A change comes first, as it is the cause of a read that ends early.
std::exception_ptr outcome_of(const File& file, std::exception_ptr error) {
  try {
    file.check_unchanged();
  } catch (const Error&) {
    return std::current_exception();
  }
  return error;
}

void await_request(const std::function<void(Completion)>& start) {
  const auto ended = std::make_shared<std::promise<void>>();
  std::future<void> result = ended->get_future();
  start([ended](const std::exception_ptr& error) {
    error ? ended->set_exception(error) : ended->set_value();
  });
  result.get();
}

}  // namespace

struct DiskQueue::Request {
  const File* file = nullptr;
  bool write = false;
  int64_t offset = 0;
  std::byte* data = nullptr;
  int64_t bytes = 0;
  Completion done;
  DiskMeter* meter = nullptr;
  int64_t open_pieces = 0;
  std::exception_ptr error = nullptr;

  int64_t skew() const { return offset % kDiskPageBytes; }
  std::byte* pages() const { return data - reinterpret_cast<uintptr_t>(data) % kDiskPageBytes; }
};

DiskQueue::DiskQueue(std::unique_ptr<DiskBackend> backend) : backend_(std::move(backend)) {}

DiskQueue::~DiskQueue() {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [this] { return open_requests_ == 0; });
}

int64_t DiskQueue::buffer_bytes(int64_t offset, int64_t bytes) {
  return round_up(offset % kDiskPageBytes + bytes, kDiskPageBytes);
}

void DiskQueue::read(const File& file, int64_t offset, std::byte* data, int64_t bytes,
                     Completion done) {
  enqueue({&file, false, offset, data, bytes, std::move(done)});
}

// The first piece is read into its place. Each of the others gets disk pages of its own further on,
// and moves down once all have arrived.
void DiskQueue::read(const FilePieces& pieces, std::byte* data, Completion done) {
  struct Joining {
    std::vector<std::span<std::byte>> arrivals;
    Completion done;
    std::mutex mutex;
    size_t ended = 0;
    std::exception_ptr error;
  };
  const auto joining = std::make_shared<Joining>();
  joining->done = std::move(done);
  const auto lead = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) % kDiskPageBytes);
  std::byte* pages = data - lead;
  for (const FilePiece& piece : pieces) {
    const int64_t skew = piece.offset % kDiskPageBytes;
    const int64_t start = joining->arrivals.empty() ? lead : skew;
    joining->arrivals.emplace_back(pages + start, piece.bytes);
    pages += buffer_bytes(std::max(start, skew), piece.bytes);
  }
  const auto join = [joining](const std::exception_ptr& error) {
    {
      const std::scoped_lock lock(joining->mutex);
      if (error) joining->error = error;
      if (++joining->ended < joining->arrivals.size()) return;
    }
    std::byte* to = std::to_address(joining->arrivals[0].end());
    for (const std::span<std::byte> arrival : std::span(joining->arrivals).subspan(1)) {
      std::memmove(to, arrival.data(), arrival.size());
      to += arrival.size();
    }
    joining->done(joining->error);
  };
  for (size_t i = 0; i < pieces.size(); ++i) {
    read(*pieces[i].file, pieces[i].offset, joining->arrivals[i].data(), pieces[i].bytes, join);
  }
}

void DiskQueue::read_now(const File& file, int64_t offset, std::byte* data, int64_t bytes) {
  await_request([&](Completion done) { read(file, offset, data, bytes, std::move(done)); });
}

void DiskQueue::read_now(const FilePieces& pieces, std::byte* data) {
  await_request([&](Completion done) { read(pieces, data, std::move(done)); });
}

void DiskQueue::write(const File& file, int64_t offset, std::byte* data, int64_t bytes,
                      Completion done) {
  HEADRACE_CHECK(offset % kDiskPageBytes == 0, "DiskQueue: write at unaligned offset {}", offset);
  enqueue({&file, true, offset, data, round_up(bytes, kDiskPageBytes), std::move(done)});
}

void DiskQueue::transfer_now(const File& file, bool write, std::vector<DiskExtent> extents,
                             const ExtentHandler& on_whole) {
  while (!extents.empty()) {
    backend_->run_all(file.descriptor(), write, extents, [&](const DiskExtent& extent) {
      if (on_whole && extent.result >= extent.needed_bytes) on_whole(extent);
    });
    file.check_unchanged();
    std::erase_if(extents, [](const DiskExtent& e) { return e.result >= e.needed_bytes; });
    for (DiskExtent& extent : extents) {
      if (!is_worth_continuing(extent.result)) {
        fail_transfer(file, write, extent.offset, extent.result);
      }
      const int64_t moved = round_down(std::max<int64_t>(extent.result, 0), kDiskPageBytes);
      extent.offset += moved;
      extent.data += moved;
      extent.bytes -= moved;
      extent.needed_bytes -= moved;
    }
  }
}

void DiskQueue::enqueue(Request request) {
  HEADRACE_CHECK(request.bytes > 0, "DiskQueue: empty request for {}", request.file->name());
  const auto shared = std::make_shared<Request>(std::move(request));
  const int64_t end = shared->skew() + shared->bytes;
  const std::scoped_lock lock(mutex_);
  ++open_requests_;
  for (int64_t begin = 0; begin < end; begin += kPieceBytes) {
    ++shared->open_pieces;
    (shared->write ? writes_ : reads_)
        .push_back({shared, begin, std::min(begin + kPieceBytes, end)});
  }
  shared->meter = &meters_[shared->file->name()];
  shared->meter->change(shared->open_pieces, 0, now_seconds());
  start_waiting_pieces();
}

DiskTimes DiskQueue::take_times(const File& file) {
  const std::scoped_lock lock(mutex_);
  DiskMeter& meter = meters_[file.name()];
  meter.change(0, 0, now_seconds());
  const DiskTimes times = std::exchange(meter.times, {});
  if (meter.idle()) meters_.erase(file.name());
  return times;
}

void DiskQueue::start_waiting_pieces() {
  while (in_flight_ < DiskBackend::kMaxInFlight) {
    const bool write = reads_.empty();
    if (write && (writes_.empty() || writes_in_flight_ == kMaxWritesInFlight)) return;
    std::deque<Piece>& waiting = write ? writes_ : reads_;
    const Piece piece = std::move(waiting.front());
    waiting.pop_front();
    ++in_flight_;
    writes_in_flight_ += write ? 1 : 0;
    const Request& request = *piece.request;
    request.meter->change(-1, 1, now_seconds());
    backend_->start({.descriptor = request.file->descriptor(),
                     .write = write,
                     .offset = request.offset - request.skew() + piece.begin,
                     .data = request.pages() + piece.begin,
                     .bytes = round_up(piece.end - piece.begin, kDiskPageBytes),
                     .done = [this, piece](int64_t result) { finish(piece, result); }});
  }
}

void DiskQueue::finish(Piece piece, int64_t result) {
  Request& request = *piece.request;
  std::unique_lock lock(mutex_);
  --in_flight_;
  writes_in_flight_ -= request.write ? 1 : 0;
  const bool whole = result >= piece.end - piece.begin;
  const bool continued = !whole && is_worth_continuing(result);
  request.meter->change(continued ? 1 : 0, -1, now_seconds());
  request.meter->times.bytes += std::max<int64_t>(result, 0);
  if (continued) {
    piece.begin += round_down(std::max<int64_t>(result, 0), kDiskPageBytes);
    (request.write ? writes_ : reads_).push_front(piece);
  } else {
    --request.open_pieces;
    if (!whole && !request.error) {
      try {
        fail_transfer(*request.file, request.write, request.offset + piece.begin, result);
      } catch (const Error&) {
        request.error = std::current_exception();
      }
    }
  }
  start_waiting_pieces();
  if (request.open_pieces != 0) return;

  lock.unlock();
  request.error = outcome_of(*request.file, request.error);
  if (!request.error && request.data != request.pages() + request.skew()) {
    std::memmove(request.data, request.pages() + request.skew(), request.bytes);
  }
  request.done(request.error);
  lock.lock();
  if (--open_requests_ == 0) idle_.notify_all();
}

}  // namespace headrace
