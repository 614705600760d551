// The forward pass and the data gradient on the CPU. For each phase the filter is packed into
// panels once; then each thread takes a tile of rows and a block of columns at a time.
#include "ops/conv/cpu/passes.hpp"

namespace cortado::conv::cpu {
namespace {

constexpr int64_t kBlockColumns = 256;
constexpr int64_t kDepthwiseBlockColumns = 64;
// Rows whose sums are finished and stored together, while they are still in the cache.
constexpr int64_t kStripRows = 16 * kBlockRows;
constexpr int64_t kItemsPerThread = 4;
constexpr int64_t kSmallItemsPerThread = 32;

// One phase's work, as all threads see it.
struct Work {
  Work(const ImplicitGemm& gemm, const ConvOperands& operands, const Panels& panels,
       const Phase& phase, const float* filter)
      : gemm(gemm),
        operands(operands),
        panels(panels),
        phase(phase),
        depth(phase.taps() * gemm.channels),
        block_columns(std::min(round_up(panels.columns, panels.width),
                               panels.depthwise ? kDepthwiseBlockColumns : kBlockColumns)),
        blocks(ceil_div(panels.columns, block_columns)),
        patch_channels(panels.depthwise ? std::min(block_columns, panels.columns) : gemm.channels),
        tiling(gemm, phase, patch_channels,
               ceil_div(kItemsPerThread * cpu_threads(), panels.groups * blocks)),
        group_panels(ceil_div(panels.columns, panels.width)),
        filter(filter) {
    // The last item keeps all other threads waiting, so it should be a small one.
    while (!panels.depthwise && cpu_threads() > 1 && block_columns % (2 * panels.width) == 0 &&
           items() < kSmallItemsPerThread * cpu_threads()) {
      block_columns /= 2;
      blocks = ceil_div(panels.columns, block_columns);
    }
  }

  int64_t items() const { return tiling.count() * panels.groups * blocks; }

  const float* panel(int64_t group, int64_t column) const {
    return filter + (group * group_panels + column / panels.width) * depth * panels.width;
  }

  const ImplicitGemm& gemm;
  const ConvOperands& operands;
  const Panels& panels;
  Phase phase;
  int64_t depth;
  int64_t block_columns;
  int64_t blocks;
  int64_t patch_channels;
  Tiling tiling;
  int64_t group_panels;
  const float* filter;  // packed
};

class Worker {
 public:
  explicit Worker(const Work& work)
      : work_(work),
        patch_(work.gemm, work.phase, work.tiling, work.patch_channels),
        tap_offsets_(patch_.tap_offsets(work.gemm.channels)),
        sums_(kStripRows * work.block_columns, false) {}

  void run(int64_t item) {
    const ImplicitGemm& gemm = work_.gemm;
    const Panels& panels = work_.panels;
    const int64_t column = item % work_.blocks * work_.block_columns;
    const int64_t count = std::min(work_.block_columns, panels.columns - column);
    const int64_t group = item / work_.blocks % panels.groups;
    load(item / work_.blocks / panels.groups,
         panels.depthwise ? Range{column, column + count}
                          : Range{group * gemm.channels, (group + 1) * gemm.channels});

    const int64_t channel = group * panels.columns + column;
    const ConvOperands& operands = work_.operands;
    for (int64_t i = 0; operands.bias != nullptr && i < count; ++i) {
      bias_[i] = operands.bias[(channel + i) * operands.bias_stride];
    }
    for (int64_t row = 0; row < patch_.rows(); row += kStripRows) {
      const int64_t rows = std::min(kStripRows, patch_.rows() - row);
      panels.multiply(
          {.a = patch_.data(),
           .row_offsets = patch_.row_offsets() + row,
           .rows = rows,
           .depth_offsets = tap_offsets_.data(),
           .depth = {0, work_.depth},
           .block_depths = block_depths_.data() + row / kBlockRows,
           .b = work_.panel(group, column),
           .b_pitch = panels.width,
           .c = sums_.data(),
           .c_pitch = work_.block_columns,
           .accumulate = false,
           .next_b = work_.panel(group, row + rows < patch_.rows() ? column : column + count)},
          count, work_.depth * panels.width, panels.filter_piece());
      store(row, rows, channel, count);
    }
  }

 private:
  void load(int64_t tile, Range channels) {
    if (tile == tile_ && channels.first == first_channel_) return;
    patch_.load(work_.operands.type, work_.operands.source, work_.tiling.box(tile), channels);
    first_channel_ = channels.first;
    if (tile == tile_) return;
    tile_ = tile;
    patch_.list_block_depths(work_.gemm.channels, block_depths_);
    patch_.list_pixels(work_.gemm.target, target_offsets_);
    if (work_.operands.addend != nullptr) patch_.list_pixels(work_.gemm.addend, addend_offsets_);
  }

  void store(int64_t first_row, int64_t rows, int64_t channel, int64_t count) {
    const ConvOperands& operands = work_.operands;
    const DataType type = operands.type;
    const int64_t target_stride = work_.gemm.target.channel;
    const int64_t addend_stride = work_.gemm.addend.channel;
    const bool has_addend = operands.addend != nullptr;
    void* target = element_at(type, operands.target, channel * target_stride);
    const void* addend = element_at(type, operands.addend, channel * addend_stride);
    Blend blend = {.sums = sums_.data(),
                   .pitch = work_.block_columns,
                   .rows = rows,
                   .columns = count,
                   .out = static_cast<float*>(target),
                   .out_offsets = target_offsets_.data() + first_row,
                   .addend = static_cast<const float*>(addend),
                   .addend_offsets = has_addend ? addend_offsets_.data() + first_row : nullptr,
                   .bias = operands.bias != nullptr ? bias_.data() : nullptr,
                   .alpha = operands.alpha,
                   .beta = operands.beta,
                   .activation = operands.activation};
    if (type == DataType::f32 &&
        (count == 1 || (target_stride == 1 && (!has_addend || addend_stride == 1)))) {
      work_.panels.kernels.blend(blend);
      return;
    }

    // Other types and layouts go through FP32 copies of one row.
    std::array<float, kBlockColumns> out_row;
    std::array<float, kBlockColumns> addend_row;
    const int64_t zero = 0;
    blend.rows = 1;
    blend.out = out_row.data();
    blend.addend = has_addend ? addend_row.data() : nullptr;
    blend.out_offsets = blend.addend_offsets = &zero;
    for (int64_t row = first_row; row < first_row + rows; ++row, blend.sums += blend.pitch) {
      void* out = element_at(type, target, target_offsets_[row]);
      if (operands.beta != 0) to_floats(type, out, target_stride, out_row.data(), count);
      if (has_addend) {
        to_floats(type, element_at(type, addend, addend_offsets_[row]), addend_stride,
                  addend_row.data(), count);
      }
      work_.panels.kernels.blend(blend);
      from_floats(type, out_row.data(), out, target_stride, count);
    }
  }

  const Work& work_;
  Patch patch_;
  int64_t tile_ = -1;  // what the patch holds
  int64_t first_channel_ = -1;
  std::vector<int64_t> tap_offsets_;
  std::vector<Range> block_depths_;
  std::vector<int64_t> target_offsets_;
  std::vector<int64_t> addend_offsets_;
  std::array<float, kBlockColumns> bias_;
  Floats sums_;
};

}  // namespace

void pack_filter(const ImplicitGemm& gemm, const Phase& phase, const Panels& panels, DataType type,
                 const void* w, float* packed) {
  constexpr int64_t kFloatsPerThread = 20 << 10;
  const int64_t floats = phase.taps() * gemm.channels * panels.width;
  const int64_t group_panels = panels.count() / panels.groups;
  const auto pack_panel = [&](int64_t index) {
    const int64_t column = index % group_panels * panels.width;
    const int64_t count = std::min(panels.width, panels.columns - column);
    float* to = packed + index * floats;
    if (count < panels.width) std::fill_n(to, floats, 0.0F);
    for (int64_t tap = 0; tap < phase.taps(); ++tap, to += gemm.channels * panels.width) {
      const int64_t offset = index / group_panels * gemm.filter_group_stride +
                             column * panels.filter_column_stride + filter_tap_offset(phase, tap);
      copy_matrix({type, w, offset, gemm.filter_channel_stride, panels.filter_column_stride},
                  gemm.channels, count, to, panels.width);
    }
  };
  parallel_for(panels.count(), ceil_div(kFloatsPerThread, floats + 1),
               [&](int64_t first, int64_t end) {
                 for (int64_t index = first; index < end; ++index) pack_panel(index);
               });
}

void run_packed_pass(const ImplicitGemm& gemm, const ConvOperands& operands,
                     const Kernels& kernels) {
  const Panels panels(gemm, kernels);
  const Work work(gemm, operands, panels, gemm.phase(0),
                  static_cast<const float*>(operands.filter));
  share_items(work.items(), [&] { return Worker(work); });
}

void run_image_pass(const ImplicitGemm& gemm, const ConvOperands& operands,
                    const Kernels& kernels) {
  const Panels panels(gemm, kernels);
  for (int64_t index = 0; index < gemm.phase_count(); ++index) {
    const Phase phase = gemm.phase(index);
    const Floats packed(panels.count() * phase.taps() * gemm.channels * panels.width, false);
    pack_filter(gemm, phase, panels, operands.type, operands.filter, packed.data());
    const Work work(gemm, operands, panels, phase, packed.data());
    share_items(work.items(), [&] { return Worker(work); });
  }
}

}  // namespace cortado::conv::cpu
