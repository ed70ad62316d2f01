#include "io/disk_queue.h"

#include <cerrno>
#include <cstring>
#include <future>
#include <latch>

#include "base/region.h"
#include "base/sizes.h"
#include "support/basics.h"
#include "support/faulty_disk.h"

namespace headrace {
namespace {

constexpr int64_t kFileBytes = 5 * kMiB + 123;

// Starts a transfer, waits for it, and throws its error.
void await(const std::function<void(Completion)>& start) {
  std::string message;
  const auto ended = std::make_shared<std::promise<void>>();
  start([&message, ended](const std::exception_ptr& error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const Error& failure) {
      message = failure.what();
    }
    ended->set_value();
  });
  ended->get_future().wait();
  if (!message.empty()) throw Error(message);
}

class DiskQueueTest : public testing::Test {
 protected:
  std::string read(DiskQueue& queue, const File& file, int64_t offset, int64_t bytes) {
    await(
        [&](Completion done) { queue.read(file, offset, buffer_.get(), bytes, std::move(done)); });
    return {reinterpret_cast<const char*>(buffer_.get()), static_cast<size_t>(bytes)};
  }

  void write(DiskQueue& queue) {
    std::memcpy(buffer_.get(), contents_.data(), kFileBytes);
    await([&](Completion done) {
      queue.write(scratch_, kDiskPageBytes, buffer_.get(), kFileBytes, std::move(done));
    });
    std::memset(buffer_.get(), 0, kFileBytes);
  }

  void expect_round_trips(std::unique_ptr<DiskBackend> backend) {
    DiskQueue queue(std::move(backend));
    Dice dice(1);
    for (int i = 0; i < 12; ++i) {
      const int64_t offset = dice.between(0, kFileBytes - 1);
      const int64_t bytes = i % 3 == 0 ? kFileBytes - offset : dice.between(1, kFileBytes - offset);
      ASSERT_TRUE(read(queue, source_, offset, bytes) == contents_.substr(offset, bytes)) << i;
    }
    write(queue);
    EXPECT_TRUE(read(queue, scratch_, kDiskPageBytes, kFileBytes) == contents_);
  }

  TempFolder folder_;
  std::string contents_ = Dice(0).bytes(kFileBytes);
  File source_ = File::open(folder_.write("source", contents_), File::Caching::kDirect);
  File scratch_ = File::scratch(folder_.path(), File::Caching::kDirect);
  Region buffer_ = map_host_memory(64 * kMiB);
};

TEST_F(DiskQueueTest, ThreadsMoveAnyRange) { expect_round_trips(make_thread_backend()); }

TEST_F(DiskQueueTest, PiecesArriveEndToEndWithinTheirRoom) {
  DiskQueue queue;
  Dice dice(2);
  const auto file = std::make_shared<const File>(std::move(source_));
  for (int i = 0; i < 200; ++i) {
    FilePieces pieces(dice.between(1, 4));
    std::string all;
    for (FilePiece& piece : pieces) {
      piece = {file, dice.between(0, kMiB), dice.between(1, 3 * kDiskPageBytes)};
      all += contents_.substr(piece.offset, piece.bytes);
    }
    const int64_t first = dice.flip() ? 0 : dice.between(0, std::ssize(all) - 1);
    const std::string expected = all.substr(first, dice.between(1, 2 * std::ssize(all)));
    const FilePieces own = cut(pieces, first, std::ssize(expected));
    const int64_t room =
        round_up(std::ssize(expected), kDiskPageBytes) + (2 * std::ssize(own) - 1) * kDiskPageBytes;
    char* start = reinterpret_cast<char*>(buffer_.get());
    std::fill_n(start + room, kDiskPageBytes, '!');
    const int64_t lead = dice.between(0, kDiskPageBytes - 1);
    queue.read_now(own, buffer_.get() + lead);
    ASSERT_TRUE(std::string(start + lead, expected.size()) == expected) << i;
    ASSERT_EQ(std::count(start + room, start + room + kDiskPageBytes, '!'), kDiskPageBytes) << i;
  }
  const FilePieces past_the_end = {{file, 0, 8}, {file, kFileBytes, 8}, {file, 0, 8}};
  EXPECT_THROW(queue.read_now(past_the_end, buffer_.get()), Error);
}

TEST_F(DiskQueueTest, UringMovesAnyRange) {
  std::unique_ptr<DiskBackend> backend = make_uring_backend();
  if (!backend) GTEST_SKIP() << "this kernel or container refuses io_uring";
  expect_round_trips(std::move(backend));
}

TEST_F(DiskQueueTest, ShortAndInterruptedCallsAreContinued) {
  expect_round_trips(std::make_unique<FaultyDisk>([dice = Dice(2)](DiskCall& call) mutable {
    call.bytes = dice.between(1, call.bytes / kDiskPageBytes) * kDiskPageBytes;
    return dice.between(0, 3) == 0 ? std::optional<int64_t>(-EINTR) : std::nullopt;
  }));
}

TEST_F(DiskQueueTest, AFullDiskReachesTheCaller) {
  DiskQueue queue(std::make_unique<FaultyDisk>([](DiskCall& call) {
    return call.offset > 2 * kMiB ? std::optional<int64_t>(-ENOSPC) : std::nullopt;
  }));
  EXPECT_THAT([&] { write(queue); }, throws<Error>("No space left"));
}

TEST_F(DiskQueueTest, AReadPastTheEndNamesTheFile) {
  DiskQueue queue;
  EXPECT_THAT([&] { read(queue, source_, kFileBytes - 10, 11); },
              throws<Error>("source: cannot read"));
}

TEST_F(DiskQueueTest, AReadOvertakesWaitingWrites) {
  std::latch queued(1);
  std::vector<bool> writes;
  {
    DiskQueue queue(std::make_unique<FaultyDisk>([&](DiskCall& call) {
      queued.wait();
      writes.push_back(call.write);
      return call.bytes;
    }));
    const auto ignore = [](const std::exception_ptr&) {};
    queue.write(scratch_, 0, buffer_.get(), 64 * kMiB, ignore);
    queue.read(source_, 0, buffer_.get(), 1, ignore);
    queued.count_down();
  }
  EXPECT_EQ(writes.size(), 33);
  EXPECT_LE(std::ranges::find(writes, false) - writes.begin(), 4);
}

}  // namespace
}  // namespace headrace
