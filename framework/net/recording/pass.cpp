#include "framework/net/recording/pass.hpp"

namespace cortado::framework {

size_t Pass::output_count() const {
  size_t count = 0;
  for (const Output& output : outputs) count += blobs.at(output.name).count();
  return count;
}

std::vector<double> Pass::output_values(Stream& stream) const {
  std::vector<double> values;
  for (const Output& output : outputs) {
    const Array array = results->read(stream, blobs.at(output.name));
    values.insert(values.end(), array.values.begin(), array.values.end());
  }
  return values;
}

}  // namespace cortado::framework
