#include "data/warnings.hpp"

#include <atomic>
#include <cstdio>

namespace cortado::data {
namespace {

void print(const std::string& message) { std::fputs((message + "\n").c_str(), stderr); }

constinit std::atomic<WarningHandler> current_handler = print;

}  // namespace

void warn(const std::string& message) { current_handler.load()(message); }

WarningHandler set_warning_handler(WarningHandler handler) {
  return current_handler.exchange(handler);
}

}  // namespace cortado::data
