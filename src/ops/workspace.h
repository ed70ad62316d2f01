#pragma once

#include <cstdint>
#include <memory>

#include "memory/budget.h"

namespace headrace {

// The memory of ATen's temporaries on the host. It reuses the same pages, which malloc would give
// back to the system and fault in again, and charges the budget as its high-water mark rises.
//
// Tensors may outlive the Workspace, but none may be allocated after the budget has gone.
class Workspace {
 public:
  struct Pool;

  explicit Workspace(Budget& budget);

  int64_t high_water_bytes() const;

  // While one lives, the tensors that this thread makes come from the workspace. Other threads,
  // such as those of a PyTorch program around the engine, are not affected.
  class Scope {
   public:
    explicit Scope(Workspace& workspace);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    std::shared_ptr<Pool> outer_;
  };

 private:
  std::shared_ptr<Pool> pool_;
};

// A workspace with a budget of its own, which this thread uses for as long as it lives. Its memory
// then goes back to the system.
struct ScopedWorkspace {
  Budget budget;
  Workspace workspace{budget};
  Workspace::Scope scope{workspace};
};

}  // namespace headrace
