// How the warps of a specialised kernel wait for one another.
#pragma once

#include "cuda/sm90/shared.cuh"

namespace cortado::sm90 {

// An mbarrier. It completes a phase when the set number of threads have arrived and the expected
// bytes have landed; waiters name the phase by its parity.
struct Barrier {
  static constexpr int kBytes = 8;
  uint32_t address;

  CORTADO_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }
  CORTADO_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  CORTADO_DEVICE void arrive_once_per_warp() const {
    if (lane_index() == 0) arrive();
  }
  CORTADO_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  // Gives up with an error after 2^32 cycles, over two seconds, rather than hang the GPU.
  CORTADO_DEVICE void wait(uint32_t parity) const {
    asm volatile(
        "{.reg .pred p; .reg .u64 start, now;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
        "mov.u64 start, %%clock64;\n"
        "SPIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
        "mov.u64 now, %%clock64; sub.u64 now, now, start;\n"
        "setp.lt.u64 p, now, 0x100000000; @p bra SPIN;\n"
        "trap;\n"
        "DONE:}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Makes barriers that were just initialised visible to TMA.
CORTADO_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// One party's place in a ring of stages. A stage's `full` barrier says that the producer has filled
// it, and its `empty` barrier that the consumers have finished reading it.
struct Ring {
  static constexpr int kMaxStages = 16;
  static constexpr int kBytes = 2 * kMaxStages * Barrier::kBytes;
  uint32_t barriers;
  uint32_t stages;
  uint32_t stage = 0;
  uint32_t lap = 0;

  CORTADO_DEVICE Barrier full() const { return {barriers + stage * 2 * Barrier::kBytes}; }
  CORTADO_DEVICE Barrier empty() const { return {full().address + Barrier::kBytes}; }
  CORTADO_DEVICE void init(int producers, int consumers) const {
    for (Ring each = *this; each.stage < stages; ++each.stage) {
      each.full().init(producers);
      each.empty().init(consumers);
    }
  }
  CORTADO_DEVICE void wait_full() const { full().wait(lap % 2); }
  // On the first lap this names the phase before the first, and so returns at once.
  CORTADO_DEVICE void wait_empty() const { empty().wait((lap + 1) % 2); }

  CORTADO_DEVICE void advance() {
    if (++stage == stages) {
      stage = 0;
      ++lap;
    }
  }
  CORTADO_DEVICE void skip(uint32_t count) {
#pragma unroll 1
    for (stage += count; stage >= stages; stage -= stages)
      ++lap;  // short jobs cannot afford to divide
  }
};

// Makes two warpgroups take turns at the tensor cores. Job j belongs to warpgroup j % 2.
struct Turns {
  static constexpr int kBytes = 2 * Barrier::kBytes;
  uint32_t barriers;

  CORTADO_DEVICE Barrier of(uint32_t job) const { return {barriers + job % 2 * Barrier::kBytes}; }
  CORTADO_DEVICE void init() const {
    of(0).init(4);
    of(1).init(4);
  }
  CORTADO_DEVICE void wait(uint32_t job) const {
    if (job > 0) of(job).wait((job - 1) / 2 % 2);
  }
  CORTADO_DEVICE void pass(uint32_t job) const { of(job + 1).arrive_once_per_warp(); }
};

// __syncthreads() for the block's first `threads` threads.
CORTADO_DEVICE void sync_first_threads(int threads) {
  asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

// __syncthreads() for one warpgroup.
CORTADO_DEVICE void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(2 + warpgroup) : "memory");
}

// A producer warpgroup hands its registers to the consumers. All of its warps must call this.
template <int kRegisters>
CORTADO_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
CORTADO_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// True in one lane of a converged warp.
CORTADO_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

}  // namespace cortado::sm90
