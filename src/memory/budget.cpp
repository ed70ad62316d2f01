#include "memory/budget.h"

#include "base/error.h"
#include "base/sizes.h"

namespace headrace {

void Budget::charge(int64_t bytes, std::string_view purpose) {
  int64_t used = used_bytes_;
  do {
    if (bytes > limit_bytes_ - used) {
      fail("{} of {} would pass the {} budget of {}, of which {} is in use", format_size(bytes),
           purpose, name_, format_size(limit_bytes_), format_size(used));
    }
  } while (!used_bytes_.compare_exchange_weak(used, used + bytes));
}

}  // namespace headrace
