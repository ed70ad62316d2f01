#pragma once

#include <fmt/format.h>

#include <string>
#include <utility>

#include "base/error_types.h"

namespace headrace {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

// A library's message may go on with advice for its own developers.
inline std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

}  // namespace headrace

// Guards an invariant in every build type. The message is formatted only on failure.
#define HEADRACE_CHECK(condition, ...) \
  ((condition) ? static_cast<void>(0) : ::headrace::fail(__VA_ARGS__))
