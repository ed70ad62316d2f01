#pragma once

#include <future>

#include "base/worker.h"
#include "table/table.h"

namespace headrace::graph {

// Gives numbered items in order, each with the rows of a table at its `nodes`. While the caller
// computes on one, the next one's rows are read from disk, and a thread makes the one after that.
// Rows are gathered when they are asked for, so they hold every change made until then.
template <class Item>
class Pipeline {
 public:
  // With the caller's own.
  static constexpr int64_t kItemsAlive = 3;

  using Pointer = std::shared_ptr<const Item>;

  // `make` runs on another thread. What it throws, next() does.
  Pipeline(int64_t first, int64_t end, std::function<Pointer(int64_t)> make, Table& rows)
      : next_(first), end_(end), make_(std::move(make)), rows_(rows) {
    while (std::ssize(ahead_) < kItemsAlive - 1 && next_ < end_) start_next();
  }

  std::pair<Pointer, Tensor> next(c10::Device device) {
    Pointer item = ahead_.front().get();
    ahead_.pop_front();
    if (next_ < end_) start_next();
    Tensor rows = rows_.gather(item->nodes, device);
    if (!ahead_.empty() && !rows_.is_in_ram()) {
      hinter_.post([this, coming = ahead_.front()] {
        try {
          rows_.prefetch(coming.get()->nodes);
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): next() will meet it.
        }
      });
    }
    return {std::move(item), std::move(rows)};
  }

 private:
  void start_next() {
    const auto task =
        std::make_shared<std::packaged_task<Pointer()>>(std::bind_front(make_, next_++));
    ahead_.push_back(task->get_future().share());
    maker_.post([task] { (*task)(); });
  }

  int64_t next_;
  int64_t end_;
  std::function<Pointer(int64_t)> make_;
  Table& rows_;
  std::deque<std::shared_future<Pointer>> ahead_;
  Workers maker_{1};
  Workers hinter_{1};
};

}  // namespace headrace::graph
