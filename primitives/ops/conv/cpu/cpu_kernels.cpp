// Compiles the inner loops for each instruction set.
#include "ops/conv/cpu/vector_loops.hpp"

namespace cortado::conv::cpu {
namespace {

constexpr Kernels kPortable = make_kernels<Portable<4, 2>>("portable");

#ifdef __x86_64__
struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kPanelVectors = 2;

  template <int kVectors, bool kDepthwise>
  [[gnu::target("avx2,fma")]] static void multiply(const Product& p) {
    multiply_loop<kLanes, kVectors, kDepthwise>(p);
  }
  [[gnu::target("avx2,fma")]] static void blend(const Blend& b) { blend_loop<kLanes>(b); }
};

struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kPanelVectors = 4;

  template <int kVectors, bool kDepthwise>
  [[gnu::target("avx512f,fma")]] static void multiply(const Product& p) {
    multiply_loop<kLanes, kVectors, kDepthwise>(p);
  }
  [[gnu::target("avx512f,fma")]] static void blend(const Blend& b) { blend_loop<kLanes>(b); }
};

constexpr Kernels kAvx2 = make_kernels<Avx2>("avx2");
constexpr Kernels kAvx512 = make_kernels<Avx512>("avx512");
#endif

}  // namespace

const Kernels& kernels_for([[maybe_unused]] CpuIsa isa) {
#ifdef __x86_64__
  if (isa == CpuIsa::avx512) return kAvx512;
  if (isa == CpuIsa::avx2) return kAvx2;
#endif
  return kPortable;
}

}  // namespace cortado::conv::cpu
