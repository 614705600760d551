// Checks whose messages carry the values. For C++ files: nvcc is kept away from fmt.
#pragma once

#include <fmt/core.h>

#include <string>

#include "cortado/error.hpp"

namespace cortado {

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::vformat(message, fmt::make_format_args(args...)));
}

template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) throw Error(fmt::vformat(message, fmt::make_format_args(args...)));
}

// Runs `action`, and puts `place` before the message of any Error that it throws.
template <class Action>
auto within(const std::string& place, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    throw Error(place + ": " + error.what(), error.kind());
  }
}

}  // namespace cortado
