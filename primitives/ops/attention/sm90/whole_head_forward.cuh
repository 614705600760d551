// The forward pass of whole_head.cuh, with a softmax that goes 64 keys at a step.
//
// Rows are queries.
// Shared memory: the barriers and trades, then two stages of q, k and v.
// Barriers: a Ring, which the last warp fills. Warpgroups are otherwise free to drift apart.
#pragma once

#include "ops/attention/sm90/whole_head.cuh"

namespace cortado::attention::hopper {

template <class T, bool kExtras>
class ForwardHead : HeadWarp<T, false, kExtras> {
  using Base = HeadWarp<T, false, kExtras>;
  using Base::given_, Base::p_, Base::warp_, Base::tile, Base::head_of;
  using typename Base::Head;

 public:
  CORTADO_DEVICE explicit ForwardHead(const HeadParameters& given) : Base(given) {}

  CORTADO_DEVICE void run() const {
    const int warps = blockDim.x / kWarpSize;
    Ring ring{sm90::shared_base(), 2};
    if (threadIdx.x == 0) ring.init(1, warps);
    sm90::publish_barriers();
    __syncthreads();
    wait_for_previous_kernel();

    const bool loads = warp_ == warps - 1;
    if (loads) load(ring, blockIdx.x);
    WarpDropout<false> dropout(p_);
    EarlyMask mask;
    begin_mask(blockIdx.x, mask);
#pragma unroll 1
    for (uint32_t job = blockIdx.x; job < given_.jobs; job += gridDim.x) {
      const Ring current = ring;
      ring.advance();
      if (loads && job + gridDim.x < given_.jobs) load(ring, job + gridDim.x);
      this->seed(dropout, head_of(job));
      attend(current, job, dropout, mask);
    }
  }

 private:
  CORTADO_DEVICE void load(const Ring& ring, uint32_t job) const {
    ring.wait_empty();
    if (sm90::elect_one()) {
      const auto [sample, head] = head_of(job);
      const int first = 3 * ring.stage;
      ring.full().arrive_expecting(3 * this->tile_bytes());
      sm90::load_box(tile(first), given_.q, ring.full(), 0, 0, head, sample);
      sm90::load_box(tile(first + 1), given_.k, ring.full(), 0, 0, head / p_.group, sample);
      sm90::load_box(tile(first + 2), given_.v, ring.full(), 0, 0, head / p_.group, sample);
    }
    __syncwarp();
  }

  // A step's mask is loaded into registers during the step before.
  struct EarlyMask {
    const uint4* from;
    uint4 words[kForwardStep / 16];

    CORTADO_DEVICE void fetch(int columns_left) {
      words[0] = *from;
      if (columns_left <= kShortStep) return;
#pragma unroll
      for (int i = 1; i < kForwardStep / 16; ++i) words[i] = from[i * kWarpSize];
    }
  };
  CORTADO_DEVICE void begin_mask(uint32_t job, EarlyMask& mask) const {
    if (!this->fetches_mask() || job >= given_.jobs) return;
    mask.from = &this->mask_words(head_of(job), 0)(0);
    mask.fetch(p_.keys);
  }

  CORTADO_DEVICE void attend(const Ring& ring, uint32_t job, const WarpDropout<false>& dropout,
                             EarlyMask& mask) const {
    const Head head = head_of(job);
    const Job<Sweep::forward, 64, kShortStep> work(p_, head.sample, head.index, warp_ / 4);
    const uint32_t q = tile(3 * ring.stage) + this->warpgroup_row() * kRowBytes;
    const uint32_t k = tile(3 * ring.stage + 1), v = tile(3 * ring.stage + 2);
    Accumulators<kHeadDepth> y = {};
    OnlineSoftmax softmax;
    ring.wait_full();
    this->template for_each_step<kForwardStep>(
        dropout, work.extent, work.column_end, [&]<class Tile>(const Tile& at) {
          Accumulators<2 * Tile::kCount> scores;
          start_dots<T, kHeadDepth>(scores, q, k, at.column);
          sm90::wait_for_products<0>();
          scores.settle();
          if (this->fetches_mask()) {
            at.template add_mask_of<T>(scores.values, [&](int i) { return mask.words[i]; });
            const int left = work.column_end - at.column - kForwardStep;
            mask.from += kForwardStep / 16 * this->words_to_next_block();
            if (2 * Tile::kCount == kForwardStep && left > 0) mask.fetch(left);
          }
          this->add_f32_mask(head, at, scores.values);
          softmax.absorb(at, scores.values);
          softmax.decay(y.values);
          uint32_t weights[Tile::kCount / 2];
          pack<T>(scores.values, weights);
          sm90::settle(weights);
          y.settle();
          start_weighted<T>(y, weights, v, at.column);
          sm90::wait_for_products<0>();
          y.settle();
        });
    ring.empty().arrive_once_per_warp();
    begin_mask(job + gridDim.x, mask);
    if (!this->writes()) return;
    softmax.finish<T>(p_, this->result_of(head, work.extent.queries, p_.queries), y.values);
  }
};

}  // namespace cortado::attention::hopper
