// The one exception that the library throws.
#pragma once

#include <stdexcept>
#include <string>

namespace cortado {

enum class ErrorKind {
  invalid,        // the request makes no sense; nothing was launched
  unsupported,    // the request is valid, but the options leave no engine that can run it
  out_of_memory,  // an allocation failed, or a graph does not fit its memory limit
  device,         // the driver, the GPU or the run-time compiler failed
};

// The message names the operation, the value received and the remedy.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, ErrorKind kind = ErrorKind::invalid)
      : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace cortado
