#pragma once

#include <c10/core/InferenceMode.h>

#include "base/parallel.h"

namespace headrace {

// For a call from a PyTorch program. The kernels run on that program's own threads, which would
// otherwise spin on the cores that ours need. Its autocast and inference mode are set aside.
class GuestScope {
 public:
  GuestScope();

 private:
  BorrowedThreads threads_;
  c10::InferenceMode ordinary_tensors_{false};
  c10::impl::ExcludeDispatchKeyGuard own_precision_{c10::autocast_dispatch_keyset};
};

}  // namespace headrace
