// Recurrent layers: fields and checks.
#include "ops/rnn/engines.hpp"
#include "ops/rnn/shape.hpp"
#include "plan/checks.hpp"
#include "plan/operation.hpp"
#include "runtime/build_config.hpp"

namespace cortado {
namespace {

using rnn::Shape;
constexpr DataType kF32 = DataType::f32;
// Each layer is planned on its own, so a wild count would exhaust the host before any size check.
constexpr int64_t kMostLayers = 1024;

void shared_fields(Rnn& p, Fields& f, Access kept) {
  f.setting("cell", p.cell, {"tanh", "relu", "lstm", "caffe_lstm", "gru"});
  f.input("x", p.x);
  f.input("w", p.w);
  f.input("u", p.u);
  f.input("w_inner", p.w_inner);
  f.input("lengths", p.lengths);
  f.input("cont", p.cont);
  f.tensor("inner", p.inner, kept);
  f.tensor("saved", p.saved, kept);
  f.setting("math", p.math);
}

void forward_fields(RnnForward& p, Fields& f) {
  shared_fields(p.rnn, f, Access::write);
  f.input("bias", p.bias);
  f.input("u_bias", p.u_bias);
  f.input("addend", p.addend);
  f.input("h0", p.h0);
  f.input("c0", p.c0);
  f.output("y", p.y);
  f.output("hn", p.hn);
  f.in_place("hn", "h0");
  f.in_place("cn", "c0");
  f.output("cn", p.cn);
}

void backward_fields(RnnBackward& p, Fields& f) {
  shared_fields(p.rnn, f, Access::read);
  f.input("dy", p.dy);
  f.input("dhn", p.dhn);
  f.input("dcn", p.dcn);
  f.output("dh0", p.dh0);
  f.output("dc0", p.dc0);
  f.output("dgates", p.dgates);
  f.output("dinner", p.dinner);
  f.output("dx", p.dx);
  f.output("dw", p.dw, p.beta);
  f.output("du", p.du, p.beta);
  f.output("dw_inner", p.dw_inner, p.beta);
  f.output("dbias", p.dbias, p.beta);
  f.output("du_bias", p.du_bias, p.beta);
  f.setting("beta", p.beta);
}

void require_sequences(const Tensor& x) {
  require_floating("x", x);
  require(x.rank() == 3, "x is {}, but must be steps x sequences x inputs", to_string(x.sizes));
}

void require_packed(const char* name, const Tensor& tensor, DataType type, const Dims& sizes) {
  require_tensor(name, tensor, type, sizes);
  require(tensor.is_packed(), "{} is {}, but must be packed", name, to_string(tensor));
}

// An optional f32 tensor and a needed one that only an LSTM has.
void require_c(const Shape& s, const char* from_name, const Tensor& from, const char* to_name,
               const Tensor& to) {
  require(s.slots.has_c || (!from && !to), "only an LSTM has {} and {}; remove them", from_name,
          to_name);
  require_optional(from_name, from, kF32, s.state());
  if (s.slots.has_c) require_tensor(to_name, to, kF32, s.state());
}

Shape validate_shared(const Rnn& p) {
  require_sequences(p.x);
  require_floating("u", p.u);
  require(p.u.rank() == 4 && p.u.sizes[0] > 0 && (p.u.sizes[1] == 1 || p.u.sizes[1] == 2),
          "u is {}, but must be layers x 1 or 2 directions x gate rows x units",
          to_string(p.u.sizes));
  const Shape s(p);
  require(s.layers <= kMostLayers, "there are {} layers; the most is {}", s.layers, kMostLayers);
  require(s.steps < INT32_MAX && s.batch < INT32_MAX && s.units < INT32_MAX / 8,
          "x is {} and u is {}, but there can be 2^31 steps or sequences, and 2^28 units, at most",
          to_string(p.x.sizes), to_string(p.u.sizes));
  const DataType type = p.x.type;
  require_tensor("u", p.u, type, s.u());
  require_tensor("w", p.w, type, s.w());
  require_optional("lengths", p.lengths, p.lengths.type == kF32 ? kF32 : DataType::i32, {s.batch});
  require_optional("cont", p.cont, kF32, {s.steps, s.batch});
  require_packed("saved", p.saved, type, s.saved());
  if (s.layers > 1 || p.w_inner) require_tensor("w_inner", p.w_inner, type, s.w_inner());
  if (s.layers > 1 || p.inner) require_packed("inner", p.inner, type, s.inner());
  return s;
}

void validate_forward(const RnnForward& p) {
  const Shape s = validate_shared(p.rnn);
  require_optional("bias", p.bias, kF32, s.bias());
  require_optional("u_bias", p.u_bias, kF32, s.bias());
  require_optional("addend", p.addend, kF32, {s.batch, s.directions, s.gate_rows()});
  require_optional("h0", p.h0, kF32, s.state());
  require_tensor("y", p.y, p.rnn.x.type, s.y());
  require_tensor("hn", p.hn, kF32, s.state());
  require_c(s, "c0", p.c0, "cn", p.cn);
}

void validate_backward(const RnnBackward& p) {
  const Shape s = validate_shared(p.rnn);
  const DataType type = p.rnn.x.type;
  require_tensor("dy", p.dy, type, s.y());
  require_optional("dhn", p.dhn, kF32, s.state());
  require_tensor("dh0", p.dh0, kF32, s.state());
  require_c(s, "dcn", p.dcn, "dc0", p.dc0);
  require_packed("dgates", p.dgates, type, s.dgates());
  if (s.layers > 1 || p.dinner) require_packed("dinner", p.dinner, type, s.inner());
  require_optional("dx", p.dx, type, p.rnn.x.sizes);
  require_optional("dw", p.dw, kF32, s.w());
  require_optional("du", p.du, kF32, s.u());
  require_optional("dw_inner", p.dw_inner, kF32, s.w_inner());
  require_optional("dbias", p.dbias, kF32, s.bias());
  require_optional("du_bias", p.du_bias, kF32, s.bias());
}

// Of multiplying by each of these weights at each step of each sequence.
double product_flops(const Rnn& p, std::initializer_list<Tensor> weights) {
  double count = 0;
  for (const Tensor& w : weights) count += w ? static_cast<double>(w.count()) : 0;
  return 2 * count * static_cast<double>(p.x.sizes[0] * p.x.sizes[1]);
}

double forward_flops(const RnnForward& p) {
  return product_flops(p.rnn, {p.rnn.w, p.rnn.u, p.rnn.w_inner});
}

double backward_flops(const RnnBackward& p) {
  return product_flops(p.rnn,
                       {p.dx ? p.rnn.w : Tensor{}, p.rnn.u, p.rnn.w_inner, p.dw, p.du, p.dw_inner});
}

template <class P>
double flop_rate(const P& p, const Device& device) {
  return matrix_flop_rate(device, p.rnn.x.type, p.rnn.math);
}

}  // namespace

RnnForward make_rnn_forward(Cell cell, const Tensor& x, int64_t units, int64_t layers,
                            int64_t directions) {
  require_sequences(x);
  const Shape s(cell, x.sizes, layers, directions, units);
  const auto like_x = [&](const Dims& sizes) { return Tensor::packed(x.type, sizes); };
  return {.rnn = {.cell = cell,
                  .x = x,
                  .w = like_x(s.w()),
                  .u = like_x(s.u()),
                  .w_inner = layers > 1 ? like_x(s.w_inner()) : Tensor{},
                  .inner = layers > 1 ? like_x(s.inner()) : Tensor{},
                  .saved = like_x(s.saved())},
          .bias = Tensor::packed(kF32, s.bias()),
          .y = like_x(s.y()),
          .hn = Tensor::packed(kF32, s.state()),
          .cn = s.slots.has_c ? Tensor::packed(kF32, s.state()) : Tensor{}};
}

RnnBackward make_rnn_backward(const RnnForward& forward) {
  Problem(forward).validate();
  const Rnn& p = forward.rnn;
  const auto gradient = [](const Tensor& of, DataType type = kF32) {
    return of ? Tensor::packed(type, of.sizes) : Tensor{};
  };
  return {.rnn = p,
          .dy = gradient(forward.y, p.x.type),
          .dh0 = gradient(forward.hn),
          .dc0 = gradient(forward.cn),
          .dgates = Tensor::packed(p.x.type, Shape(p).dgates()),
          .dinner = gradient(p.inner, p.x.type),
          .dx = gradient(p.x, p.x.type),
          .dw = gradient(p.w),
          .du = gradient(p.u),
          .dw_inner = gradient(p.w_inner),
          .dbias = gradient(forward.bias),
          .du_bias = gradient(forward.u_bias)};
}

const Operation& RnnForward::operation() {
  static const Operation op =
      define<RnnForward>({.name = "rnn_fwd",
                          .fields = forward_fields,
                          .validate = validate_forward,
                          .flops = forward_flops,
                          .flop_rate = flop_rate<RnnForward>,
                          .reference = rnn::forward_reference,
                          .engines = {
                              {"cpu", DeviceKind::cpu, rnn::cpu_forward},
#if CORTADO_WITH_CUDA
                              {"persistent", DeviceKind::cuda, rnn::persistent_forward},
                              {"general", DeviceKind::cuda, rnn::general_forward},
#endif
                          }});
  return op;
}

const Operation& RnnBackward::operation() {
  static const Operation op =
      define<RnnBackward>({.name = "rnn_bwd",
                           .fields = backward_fields,
                           .validate = validate_backward,
                           .flops = backward_flops,
                           .flop_rate = flop_rate<RnnBackward>,
                           .reference = rnn::backward_reference,
                           .engines = {
                               {"cpu", DeviceKind::cpu, rnn::cpu_backward},
#if CORTADO_WITH_CUDA
                               {"persistent", DeviceKind::cuda, rnn::persistent_backward},
                               {"general", DeviceKind::cuda, rnn::general_backward},
#endif
                           }});
  return op;
}

}  // namespace cortado
