#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <vector>

#include "base/error_types.h"
#include "io/json.h"

namespace headrace {

// Collectives that are under way. It keeps their tensors alive. If it is destroyed before wait()
// has returned, their memory is never freed, as the library may still write there.
class Transfers {
 public:
  Transfers();
  Transfers(Transfers&& other) noexcept;
  Transfers& operator=(Transfers&&) = delete;
  ~Transfers();

  // On a GPU it is the current stream that waits. Throws RankError.
  void wait();

 private:
  friend class Group;
  struct Transfer;

  std::vector<Transfer> transfers_;
};

// The processes that work together, as a handle on one of c10d's process groups. All of them must
// make the same calls in the same order, from one thread at a time. Tensors must be contiguous.
//
// The default is a process alone, for which every call is still valid.
class Group {
 public:
  Group() = default;
  // The group that torch.distributed has registered under this name.
  explicit Group(const std::string& name);

  int32_t rank() const { return rank_; }
  int32_t size() const { return size_; }
  bool is_alone() const { return size_ == 1; }
  bool is_leader() const { return rank_ == 0; }

  void broadcast(const at::Tensor& values, int32_t root, Transfers& transfers) const;
  // The root gets the sum, and the others are left with anything.
  void reduce(const at::Tensor& values, int32_t root, Transfers& transfers) const;

  // The rest wait, and throw RankError.
  void all_reduce(const at::Tensor& values) const;
  // Only the leader and the sender call this.
  void hand_to_leader(const at::Tensor& values, int32_t sender) const;
  // Both are flat, with so many values for, or from, each rank in turn.
  void all_to_all(const at::Tensor& sent, std::vector<int64_t> sent_counts,
                  const at::Tensor& received, std::vector<int64_t> received_counts) const;

  // Each rank's value, by rank. Throws Error if another is at a different topic.
  std::vector<Json> exchange(const std::string& topic, const Json& own = nullptr) const;
  Json leaders(const std::string& topic, const Json& own) const { return exchange(topic, own)[0]; }
  // The others start on `work` once the leader has done it, and all return together.
  void leader_first(const std::string& topic, const std::function<void()>& work) const;

  // What this process has spent waiting for collectives, on the host or on a card, of any group.
  static double wait_seconds();

 private:
  struct Handle;

  std::shared_ptr<Handle> handle_;
  int32_t rank_ = 0;
  int32_t size_ = 1;
};

// A rank's groups.
struct Team {
  Group all;
  Group sequence;    // The ranks that split sequences with this one.
  std::string name;  // Of this rank, for the user.
};

}  // namespace headrace
