#include "ops/workspace.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <mutex>
#include <unordered_map>

#include "base/growing_region.h"
#include "base/sizes.h"
#include "base/system.h"
#include "memory/arena.h"

namespace headrace {

struct Workspace::Pool {
  // Only address space is reserved. The budget decides how much of it is ever touched.
  Pool(Budget& charged, int64_t bytes)
      : budget(charged), memory(bytes), arena(memory.region(), bytes, 64) {}

  Budget& budget;
  GrowingRegion memory;
  Arena arena;
  int64_t charged_bytes = 0;
};

namespace {

thread_local std::shared_ptr<Workspace::Pool> active_pool;

// ATen's CPU allocator is global, and oneDNN frees through it by address alone. So one allocator
// serves all threads, and remembers which blocks are a workspace's.
class Allocator final : public c10::Allocator {
 public:
  static Allocator& instance() {
    static auto* allocator = new Allocator;  // Tensors may be freed after static destructors.
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data =
        active_pool && bytes > 0 ? take(static_cast<int64_t>(bytes)) : c10::alloc_cpu(bytes);
    return {data, data, &release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  void open_scope() {
    const std::scoped_lock lock(mutex_);
    if (scopes_++ != 0) return;
    replaced_ = c10::GetCPUAllocator();
    c10::SetCPUAllocator(this);
  }

  void close_scope() {
    const std::scoped_lock lock(mutex_);
    if (--scopes_ == 0) c10::SetCPUAllocator(replaced_);
  }

 private:
  void* take(int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    Workspace::Pool& pool = *active_pool;
    std::byte* data = pool.arena.allocate(bytes);
    try {
      pool.memory.grow_to(pool.arena.high_water_bytes());
      pool.budget.charge(pool.arena.high_water_bytes() - pool.charged_bytes, "temporaries");
    } catch (...) {
      pool.arena.free(data);
      throw;
    }
    pool.charged_bytes = pool.arena.high_water_bytes();
    owners_[data] = active_pool;
    return data;
  }

  static void release(void* data) {
    Allocator& self = instance();
    const std::scoped_lock lock(self.mutex_);
    if (const auto owner = self.owners_.extract(data)) {
      owner.mapped()->arena.free(static_cast<std::byte*>(data));
    } else {
      c10::free_cpu(data);
    }
  }

  std::mutex mutex_;
  std::unordered_map<void*, std::shared_ptr<Workspace::Pool>> owners_;
  int scopes_ = 0;
  c10::Allocator* replaced_ = nullptr;
};

}  // namespace

Workspace::Workspace(Budget& budget)
    : pool_(std::make_shared<Pool>(budget,
                                   std::min(budget.free_bytes(), available_ram_bytes()) + kGiB)) {}

int64_t Workspace::high_water_bytes() const { return pool_->charged_bytes; }

Workspace::Scope::Scope(Workspace& workspace)
    : outer_(std::exchange(active_pool, workspace.pool_)) {
  Allocator::instance().open_scope();
}

Workspace::Scope::~Scope() {
  Allocator::instance().close_scope();
  active_pool = std::move(outer_);
}

}  // namespace headrace
