// The im2col baseline: Caffe's method, kept to show what the other engines save. For each image and
// group it writes the column matrix to the workspace and calls a matrix product.
#include <algorithm>
#include <numeric>

#include "cortado/matmul.hpp"
#include "ops/conv/engines.hpp"
#include "ops/conv/im2col/lowering.hpp"
#include "plan/choice.hpp"
#include "runtime/build_config.hpp"

namespace cortado::conv {
namespace {

// A matrix inside an operand, which moves on from one image and group to the next.
struct Window {
  Window() = default;
  Window(const Tensor& operand, Dims sizes, Dims strides, int64_t image_stride,
         int64_t group_stride)
      : whole(operand),
        matrix(Tensor::strided(operand.type, std::move(sizes), std::move(strides))),
        image_step(image_stride),
        group_step(group_stride) {
    const int64_t bytes = std::gcd(image_step, group_step) * size_of(operand.type);
    matrix.buffer_alignment = std::gcd<int64_t>(operand.alignment(), bytes);
  }

  void bind(Bindings& bindings, const Arguments& arguments, int64_t image, int64_t group) const {
    if (!whole) return;
    bindings.bind(matrix, element_at(whole.type, arguments.data(whole),
                                     image * image_step + group * group_step));
  }

  Tensor whole;
  Tensor matrix;
  int64_t image_step = 0;
  int64_t group_step = 0;
};

// One group of one image as [pixel, channel], if its pixels are evenly spaced.
std::optional<Window> image_window(const Tensor& image, const ConvShape& shape) {
  if (!image) return Window();
  const auto flat = image.reshape({shape.n, shape.k, shape.output_pixels()});
  if (!flat) return std::nullopt;
  const ConvStrides strides = conv_strides(image, shape);
  return Window(image, {shape.output_pixels(), shape.group_k()},
                {flat->strides[2], flat->strides[1]}, strides.outer,
                shape.groups > 1 ? shape.group_k() * strides.channel : 0);
}

// One group of the filter as [k, tap and channel], if those are evenly spaced in this order.
std::optional<Window> filter_window(const Tensor& w, const ConvShape& shape, bool channels_last) {
  std::vector<int> order(w.rank());
  std::iota(order.begin(), order.end(), 0);
  if (channels_last) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  const int64_t depth = shape.group_c() * shape.taps();
  const auto flat = w.permute(order).reshape({shape.k, depth});
  if (!flat) return std::nullopt;
  return Window(w, {shape.group_k(), depth}, flat->strides, 0,
                shape.groups > 1 ? shape.group_k() * flat->strides[0] : 0);
}

struct Method {
  ConvTask task;
  Lowering lowering;
  Window w;
  Window y;
  Window bias;  // these two only in the forward pass
  Window addend;
  Tensor columns;  // [tap and channel, pixel]

  // The weight gradient's first image blends with beta, and the others add to it.
  Matmul product(bool first_image) const {
    switch (task.pass) {
      case ConvPass::fprop:
        return {columns.transpose(0, 1),
                w.matrix.transpose(0, 1),
                y.matrix,
                task.math,
                task.alpha,
                task.beta,
                bias.matrix,
                addend.matrix,
                task.activation};
      case ConvPass::dgrad:
        return {w.matrix.transpose(0, 1), y.matrix.transpose(0, 1), columns, task.math};
      default:
        return {
            y.matrix.transpose(0, 1),   columns.transpose(0, 1), w.matrix, task.math, task.alpha,
            first_image ? task.beta : 1};
    }
  }

  size_t column_bytes() const { return round_up(columns.bytes(), 256); }

  void run(const Kernel& first_product, const Kernel& later_product, Lower* lower,
           const Arguments& arguments) const {
    const ConvOperands operands(task, arguments);
    Bindings bindings = {{columns, arguments.workspace}};
    void* rest = static_cast<std::byte*>(arguments.workspace) + column_bytes();
    Lowering at = lowering;
    for (at.image = 0; at.image < task.shape.n; ++at.image) {
      for (int64_t group = 0; group < task.shape.groups; ++group) {
        at.first_channel = group * task.shape.group_c();
        for (const Window* window : {&w, &y, &bias, &addend}) {
          window->bind(bindings, arguments, at.image, group);
        }
        if (task.pass != ConvPass::dgrad)
          lower(at, operands, arguments.workspace, arguments.stream);
        (at.image == 0 ? first_product : later_product)({bindings, rest, arguments.stream});
        if (task.pass == ConvPass::dgrad)
          lower(at, operands, arguments.workspace, arguments.stream);
      }
    }
  }
};

Lower* select_lowering(ConvPass pass, [[maybe_unused]] const Device& device) {
#if CORTADO_WITH_CUDA
  if (device.is_cuda()) return pass == ConvPass::dgrad ? cuda_col2im : cuda_im2col;
#endif
  return pass == ConvPass::dgrad ? cpu_col2im : cpu_im2col;
}

// A baseline must not borrow the tensor-core kernels that it is compared with.
Option plain_product(const Problem& product, const Device& device, size_t workspace_limit) {
  const std::vector<Option> all =
      list_options(product, device, {.workspace_limit = workspace_limit, .deterministic = true});
  return *std::ranges::find_if(all, [](const Option& option) {
    return option.choice.engine != "convolution" && option.choice.engine != "small";
  });
}

}  // namespace

Offer im2col_engine(const ConvTask& task, const Device& device) {
  const ConvShape& shape = task.shape;
  const bool is_fprop = task.pass == ConvPass::fprop;
  if (shape.unshared) return decline("the filter is unshared");
  if (task.x.count() == 0 || task.y.count() == 0) return decline("an operand is empty");
  if (task.pass == ConvPass::wgrad && task.w.type != DataType::f32 && shape.n > 1) {
    return decline("it sums the images in dw, which must be f32 for that");
  }
  const int64_t depth = shape.group_c() * shape.taps();
  if (std::max(1.0 * depth * shape.output_pixels(), 1.0 * shape.group_c() * shape.input_pixels()) >
      INT32_MAX) {
    return decline("an image or its columns would have 2^31 elements or more");
  }
  const bool channels_last = !filter_window(task.w, shape, false);
  const std::optional<Window> w = filter_window(task.w, shape, channels_last);
  const std::optional<Window> y = image_window(task.y, shape);
  const std::optional<Window> addend = image_window(is_fprop ? task.addend : Tensor{}, shape);
  if (!w || !y || !addend) return decline("the filter or the output's pixels do not form a matrix");

  Method method = {
      .task = task,
      .lowering = {.shape = shape,
                   .x = conv_strides(task.x, shape),
                   .addend = conv_strides(task.addend, shape),
                   .tap_rows = channels_last ? shape.group_c() : 1,
                   .channel_rows = channels_last ? 1 : shape.taps()},
      .w = *w,
      .y = *y,
      .addend = task.addend == task.y ? *y : *addend,
      .columns = Tensor::packed(task.pass == ConvPass::dgrad ? DataType::f32 : task.x.type,
                                {depth, shape.output_pixels()})};
  if (is_fprop && task.bias) {
    method.bias = Window(task.bias, {shape.group_k()}, task.bias.strides, 0,
                         shape.groups > 1 ? shape.group_k() * task.bias.strides[0] : 0);
  }
  // Every convolution is offered this engine, and few should pay for starting cuBLASLt.
  Device described = device;
  if (device.is_cuda()) described.index = -1;
  const Choice first = plain_product(method.product(true), described, SIZE_MAX).choice;
  const Choice later = plain_product(method.product(false), described, SIZE_MAX).choice;
  const size_t product_bytes = std::max(first.workspace_bytes, later.workspace_bytes);
  const double lowering_seconds =
      kLaunchSeconds + 2.0 * method.column_bytes() / device.bytes_per_second;
  const auto build = [=]() -> Kernel {
    return [method, lower = select_lowering(task.pass, device),
            first_product = plain_product(method.product(true), device, product_bytes).build(),
            later_product = plain_product(method.product(false), device, product_bytes).build()](
               const Arguments& arguments) {
      method.run(first_product, later_product, lower, arguments);
    };
  };
  return {.candidates = {{.seconds = (lowering_seconds + later.seconds) * shape.n * shape.groups,
                          .workspace_bytes = method.column_bytes() + product_bytes,
                          .build = build}}};
}

}  // namespace cortado::conv
