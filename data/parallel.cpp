#include "data/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "cortado/device.hpp"

namespace cortado::data {

void for_each_index(int64_t count, const std::function<void(int64_t)>& visit) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  const auto work = [&] {
    try {
      for (int64_t index = 0; !failed && (index = next++) < count;) visit(index);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  };
  std::vector<std::jthread> threads(std::clamp<int64_t>(count, 1, Device::cpu().processors) - 1);
  for (std::jthread& thread : threads) thread = std::jthread(work);
  work();
  threads.clear();
  if (error) std::rethrow_exception(error);
}

}  // namespace cortado::data
