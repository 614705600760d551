// ImageEdit on the CPU, an image at a time.
#include "ops/image/edit_pixels.hpp"
#include "runtime/parallel.hpp"

namespace cortado::image_edit {
namespace {

// The sample is a copy of its own, so that the compiler knows that no store to y changes it.
void edit_image(const Sample s) {
  uint32_t histogram[kTableSize] = {};
  uint8_t table[kTableSize] = {};
  for (int i = 0; i < s.x.height && needs_histogram(s.edit); ++i) {
    for (int j = 0; j < s.x.width; ++j) count_pixel(s, i, j, [&](int bin) { ++histogram[bin]; });
  }
  for (int at = 0; at < s.channels * kValues && uses_table(s.edit); ++at)
    table[at] = static_cast<uint8_t>(table_entry(s, histogram, at / kValues, at % kValues));
  for (int i = 0; i < s.y.height; ++i) {
    for (int j = 0; j < s.y.width; ++j) edit_pixel(s, table, i, j);
  }
}

}  // namespace

Offer cpu_edit(const ImageEdit& problem, const Device& device) {
  return offer(streaming_seconds(problem, device, 0.05), [p = problem](const Arguments& args) {
    const Job job(p, args);
    parallel_for(job.samples, 1, [&](int64_t first, int64_t end) {
      for (int64_t n = first; n < end; ++n) edit_image(job.sample(n));
    });
  });
}

}  // namespace cortado::image_edit
