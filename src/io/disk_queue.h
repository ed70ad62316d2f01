#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/completion.h"
#include "io/disk_backend.h"
#include "io/disk_times.h"
#include "io/file_pieces.h"

namespace headrace {

// Reads and writes in the background. Requests are cut into pieces that keep the drive's queue
// full, and waiting reads go before waiting writes. Requests are not ordered among themselves.
//
// Thread-safe. The file and the buffer must outlive the request, and the destructor waits for all
// requests. A short transfer is continued; any other failure reaches the request's completion,
// after the last of its pieces has let go of the buffer. So does a change to a watched file.
class DiskQueue {
 public:
  explicit DiskQueue(std::unique_ptr<DiskBackend> backend = make_disk_backend());
  ~DiskQueue();
  DiskQueue(const DiskQueue&) = delete;
  DiskQueue& operator=(const DiskQueue&) = delete;

  // The room that `data` needs: transfers cover whole disk pages.
  static int64_t buffer_bytes(int64_t offset, int64_t bytes);

  // Leaves the range at `data`, which is page-aligned, though `offset` need not be. If `data` is
  // instead as far into a disk page as `offset` is, that whole disk page is used, and nothing is
  // moved.
  void read(const File& file, int64_t offset, std::byte* data, int64_t bytes, Completion done);
  // Leaves the pieces end to end at `data`. Each after the first needs two disk pages more room.
  void read(const FilePieces& pieces, std::byte* data, Completion done);
  // The same, but they wait, and throw the error.
  void read_now(const File& file, int64_t offset, std::byte* data, int64_t bytes);
  void read_now(const FilePieces& pieces, std::byte* data);
  // Both `offset` and `data` are page-aligned. The last disk page is written whole.
  void write(const File& file, int64_t offset, std::byte* data, int64_t bytes, Completion done);

  // Many small transfers at once, with a far deeper queue. They are aligned as the file asks, and
  // writes do not overlap. It waits for all, and throws the first error. `on_whole` gets each that
  // has all of its needed bytes, of which only the number is still as it was given.
  void transfer_now(const File& file, bool write, std::vector<DiskExtent> extents,
                    const ExtentHandler& on_whole = {});

  // What the file's transfers have taken since the last call for it.
  DiskTimes take_times(const File& file);

 private:
  struct Request;
  struct Piece {
    std::shared_ptr<Request> request;
    int64_t begin = 0;  // Within the request's buffer.
    int64_t end = 0;
  };

  void enqueue(Request request);
  void start_waiting_pieces();
  void finish(Piece piece, int64_t result);

  std::mutex mutex_;
  std::condition_variable idle_;
  std::deque<Piece> reads_;
  std::deque<Piece> writes_;
  std::map<std::string, DiskMeter> meters_;  // By the file's name.
  int in_flight_ = 0;
  int writes_in_flight_ = 0;
  int64_t open_requests_ = 0;
  std::unique_ptr<DiskBackend> backend_;
};

}  // namespace headrace
