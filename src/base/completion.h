#pragma once

#include <exception>
#include <functional>

namespace headrace {

// Told once that a background transfer has ended, with its error or null. It is called on a
// background thread that holds no lock, and never from inside the call that starts the transfer,
// so it may take locks and start further transfers. It must not throw.
using Completion = std::function<void(const std::exception_ptr& error)>;

}  // namespace headrace
