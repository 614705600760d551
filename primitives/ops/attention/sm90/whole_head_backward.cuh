// The backward pass of whole_head.cuh.
//
// Rows are first keys: a warpgroup sums their dk and dv, and leaves ds^T in shared memory. Then
// they are queries, and it sums their dq.
// Shared memory: the barrier and trades; q, dy, v and two stages of k; ds^T; the queries' log sums
//   and means.
// Barriers: one that counts a head's bytes, a __syncthreads() before each half, and another before
//   a mask takes ds^T's place. The next head's k is loaded during the first half, and the rest
//   drawn into L2, to be loaded during the second.
#pragma once

#include "ops/attention/sm90/whole_head.cuh"

namespace cortado::attention::hopper {

template <class T, bool kExtras>
class BackwardHead : HeadWarp<T, true, kExtras> {
  using Base = HeadWarp<T, true, kExtras>;
  using Base::given_, Base::p_, Base::warp_, Base::tile, Base::head_of;
  using typename Base::Head;
  enum { kQ, kDy, kV, kK, kTiles = kK + 2 };

 public:
  CORTADO_DEVICE explicit BackwardHead(const HeadParameters& given) : Base(given) {}

  CORTADO_DEVICE void run() const {
    if (threadIdx.x == 0) landed().init(2);
    sm90::publish_barriers();
    __syncthreads();
    wait_for_previous_kernel();

    load_keys(blockIdx.x, 0, false);
    load_others(blockIdx.x);
    fetch_mask(blockIdx.x);
    find_terms(read_results(blockIdx.x), 0);
    WarpDropout<true> dropout(p_);
#pragma unroll 1
    for (uint32_t job = blockIdx.x, stage = 0; job < given_.jobs; job += gridDim.x, stage ^= 1) {
      const uint32_t next = job + gridDim.x;
      const bool more = next < given_.jobs;
      const Head head = head_of(job);
      const Extent extent = Job<Sweep::key_gradients, 64, kShortStep>(p_, head.sample, 0, 0).extent;
      __syncthreads();  // the terms are whole, and ds^T and the other stage of k are free
      if (more) load_keys(next, stage ^ 1, true);
      this->seed(dropout, head);
      Accumulators<kHeadDepth> dk = {}, dv = {};
      sum_key_gradients(head, dropout, extent, tile(kK + stage), dk, dv);
      sm90::publish_to_async_units();
      __syncthreads();  // ds^T is whole, and q, dy, v and the terms are free

      if (more) load_others(next);
      const ResultRows<TradeInMemory> keys = this->result_of(head, extent.keys, p_.keys);
      const Results results = read_results(more ? next : job);
      if (this->writes()) keys.store_dq_or_dk<T>(p_, p_.dk, dk.values);
      // dq takes dk's registers, and is summed while dv is stored.
      Accumulators<kHeadDepth> dq = {};
      dq.settle();
      start_query_gradient(tile(kK + stage), dq);
      if (this->writes()) keys.store_dv<T>(p_, dv.values);
      sm90::wait_for_products<0>();
      dq.settle();
      if (kExtras && p_.mask.data != nullptr && more) {
        __syncthreads();  // ds^T is free
        fetch_mask(next);
      }
      if (this->writes()) {
        const ResultRows<TradeInMemory> queries = this->result_of(head, extent.queries, p_.queries);
        queries.store_dq_or_dk<T>(p_, p_.dq, dq.values);
      }
      if (more) find_terms(results, stage ^ 1);
    }
  }

 private:
  CORTADO_DEVICE static sm90::Barrier landed() { return {sm90::shared_base()}; }
  // ds^T is unswizzled: eight queries of every key, then the next eight.
  CORTADO_DEVICE uint32_t ds(int key, int query) const {
    return tile(kTiles) + (query / 8 * given_.rows + key) * 16;
  }
  CORTADO_DEVICE uint32_t log_sum(int query) const { return ds(0, given_.rows) + 4 * query; }
  CORTADO_DEVICE uint32_t mean(int query) const { return log_sum(given_.rows + query); }

  CORTADO_DEVICE void load(int to, const CUtensorMap& map, Head head) const {
    sm90::load_box(tile(to), map, landed(), 0, 0, head.index, head.sample);
  }
  CORTADO_DEVICE static void prefetch(const CUtensorMap& map, Head head) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %1, %2, %3}];" ::"l"(&map),
                 "r"(0), "r"(head.index), "r"(head.sample)
                 : "memory");
  }
  CORTADO_DEVICE void load_keys(uint32_t job, int stage, bool prefetch_others) const {
    if (warp_ == 0 && sm90::elect_one()) {
      const Head head = head_of(job);
      landed().arrive_expecting(this->tile_bytes());
      load(kK + stage, given_.k, head);
      if (prefetch_others) {
        prefetch(given_.dy, head);
        prefetch(given_.q, head);
        prefetch(given_.v, head);
        prefetch(given_.y, head);
      }
    }
    __syncwarp();
  }
  CORTADO_DEVICE void load_others(uint32_t job) const {
    if (warp_ == 0 && sm90::elect_one()) {
      const Head head = head_of(job);
      landed().arrive_expecting(3 * this->tile_bytes());
      load(kDy, given_.dy, head);
      load(kQ, given_.q, head);
      load(kV, given_.v, head);
    }
    __syncwarp();
  }

  // What this lane gives stmatrix for its warp's 16 x 16 block of ds^T.
  CORTADO_DEVICE uint32_t own_ds(int query) const {
    const int lane = lane_index();
    return ds(this->row() + lane % 16, lane / 16 * 8) + query * 2 * given_.rows;
  }

  CORTADO_DEVICE bool has_keys() const { return warp_ / 4 * 64 < p_.keys; }

  // The mask waits where ds^T will be, since each block of it is used just before that block of
  // ds^T is written. Each step is a batch of copies.
  CORTADO_DEVICE void fetch_mask(uint32_t job) const {
    if (!this->fetches_mask() || !has_keys()) return;
    const uint4* from = &this->mask_words(head_of(job), 0)(0);
    const int end = covered_columns(p_.queries, kBackwardStep), next = this->words_to_next_block();
    uint32_t to = own_ds(0);
#pragma unroll
    for (int query = 0; query < kMostBackwardSteps * kBackwardStep; query += 16) {
      if (query < end) sm90::copy_async<16>(to, from, true);
      if (query % kBackwardStep != 0) sm90::commit_copies();
      from += next;
      to += own_ds(16) - own_ds(0);
    }
  }
  template <class Tile>
  CORTADO_DEVICE void add_mask(Head head, const Tile& at, typename Tile::Values& scores) const {
    if (this->fetches_mask()) {
      // An empty batch at each step keeps the number of later ones the same.
      sm90::wait_for_copies<kMostBackwardSteps - 1>();
      sm90::commit_copies();
      at.template add_mask_of<T>(
          scores, [&](int i) { return shared_at<uint4>(own_ds(at.column + 16 * i)); });
      __syncwarp();
    }
    this->add_f32_mask(head, at, scores);
  }

  // Of the forward pass. Eight lanes share four queries: each has an octet of every y, and the
  // first four have a log sum each.
  struct Results {
    Octet<T> y[4];
    float log_sum;
  };
  CORTADO_DEVICE static int own_query(int which) { return threadIdx.x / 8 * 4 + which; }

  CORTADO_DEVICE Results read_results(uint32_t job) const {
    const auto [sample, head] = head_of(job);
    const int octet = threadIdx.x % 8, queries = p_.extent(sample).queries;
    Results results = {{}, -INFINITY};
    if (octet < 4 && own_query(octet) < queries) {
      results.log_sum = p_.log_sum(sample, head, own_query(octet));
    }
    const T* const y = static_cast<const T*>(p_.y.data) + p_.y.at(sample, head, 0) + 8 * octet;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (own_query(i) < queries && 8 * octet < p_.value_size) {
        results.y[i] = Octet<T>::load(y + own_query(i) * p_.y.strides[2]);
      }
    }
    return results;
  }

  // Also waits for the head to land.
  CORTADO_DEVICE void find_terms(const Results& results, uint32_t parity) const {
    landed().wait(parity);
    if (16 * warp_ >= given_.rows) return;
    const int octet = threadIdx.x % 8;
    float own_dot = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int query = own_query(i);
      float y[8], dy[8], dot = 0;
      results.y[i].unpack(y);
      shared_at<Octet<T>>(tile(kDy) + query * kRowBytes + (octet ^ query % 8) * 16).unpack(dy);
#pragma unroll
      for (int j = 0; j < 8; ++j) dot = fmaf(y[j], dy[j], dot);
      for (int distance = 1; distance < 8; distance *= 2) {
        dot += __shfl_xor_sync(kAllLanes, dot, distance);
      }
      if (octet == i) own_dot = dot;
    }
    if (octet >= 4) return;
    const QueryTerms terms = QueryTerms::of(p_, results.log_sum, own_dot);
    shared_at<float>(log_sum(own_query(octet))) = terms.log_sum;
    shared_at<float>(mean(own_query(octet))) = terms.mean;
  }

  CORTADO_DEVICE void sum_key_gradients(Head head, const WarpDropout<true>& dropout, Extent extent,
                                        uint32_t k, Accumulators<kHeadDepth>& dk,
                                        Accumulators<kHeadDepth>& dv) const {
    const uint32_t own_rows = this->warpgroup_row() * kRowBytes;
    this->template for_each_step<kBackwardStep>(
        dropout, extent, has_keys() ? p_.queries : 0, [&]<class Tile>(const Tile& at) {
          const auto terms_from = [](uint32_t first) {
            return [=](int i) {
              const auto pair = shared_at<float2>(first + 4 * (lane_column() + i / 4 * 8));
              return i % 2 == 0 ? pair.x : pair.y;
            };
          };
          Accumulators<2 * Tile::kCount> scores, gradients;
          start_dots<T, kHeadDepth>(scores, k + own_rows, tile(kQ), at.column);
          start_dots<T, kHeadDepth>(gradients, tile(kV) + own_rows, tile(kDy), at.column);
          sm90::wait_for_products<0>();
          scores.settle();
          gradients.settle();
          add_mask(head, at, scores.values);
          at.find_probabilities(scores.values, terms_from(log_sum(at.column)));
          at.find_gradients(scores.values, gradients.values, terms_from(mean(at.column)));

          uint32_t probabilities[Tile::kCount / 2], slopes[Tile::kCount / 2];
          pack<T>(scores.values, probabilities);
          pack<T>(gradients.values, slopes);
          sm90::settle(probabilities);
          sm90::settle(slopes);
          dk.settle();
          dv.settle();
          start_weighted<T>(dv, probabilities, tile(kDy), at.column);
          start_weighted<T>(dk, slopes, tile(kQ), at.column);
          if (this->writes()) {
#pragma unroll
            for (int i = 0; i < Tile::kCount / 8; ++i) {
              sm90::store_matrix(own_ds(at.column + 16 * i), slopes + 4 * i);
            }
          }
          sm90::wait_for_products<0>();
          dk.settle();
          dv.settle();
        });
  }

  CORTADO_DEVICE void start_query_gradient(uint32_t k, Accumulators<kHeadDepth>& dq) const {
    const sm90::Descriptor a =
        sm90::core_grid(ds(0, this->warpgroup_row()), 8 * 16, given_.rows * 16);
    const sm90::Descriptor b = sm90::mn_major_rows(k, 0);
    int key = 0;
#pragma unroll 1
    do {
      sm90::begin_products();
      sm90::multiply<T, sm90::kMnMajor, sm90::kMnMajor>(dq, a + key * 16, b + key * kRowBytes,
                                                        true);
      sm90::commit_products();
      key += 16;
    } while (key < p_.keys);
  }
};

}  // namespace cortado::attention::hopper
