// Stacks of recurrent cells.
//
// There are T steps, N sequences, I inputs, L layers (up to 1024), D directions and H units. A cell
// has G gates, whose rows follow one another in the weights. With a = w x + bias + addend and b = u
// h + u_bias, a step is:
//
//   tanh, relu   G = 1            h = tanh(a + b), or max(a + b, 0)
//   lstm         G = 4: i f g o   c = sigmoid(f) c + sigmoid(i) tanh(g);  h = sigmoid(o) tanh(c),
//                                 where each gate is its part of a + b
//   gru          G = 3: r z n     n = tanh(a_n + sigmoid(a_r + b_r) b_n)
//                                 h = n + sigmoid(a_z + b_z) (h - n)
//
// Tensors have the floating type of x unless f32 is said, and any strides unless packed is said.
// States pass from step to step in FP32. Outputs are overwritten.
#pragma once

#include "cortado/problem.hpp"

namespace cortado {

enum class Cell {
  tanh,
  relu,
  lstm,
  caffe_lstm,  // an LSTM whose gates are in the order i f o g
  gru,
};

// What both passes read.
struct Rnn {
  Cell cell = Cell::lstm;
  Tensor x;        // [T, N, I]
  Tensor w;        // [D, G H, I], for the first layer. The second direction runs backwards
  Tensor u;        // [L, D, G H, H]
  Tensor w_inner;  // [L - 1, D, G H, D H], for the later layers; only if there are some
  // Optional: i32 or f32 [N]. From its length on, a sequence keeps its state and y is 0. There x
  // must still be finite.
  Tensor lengths;
  // Optional: f32 [T, N]. It multiplies the states that pass between steps t - 1 and t, in either
  // direction, so 0 starts a new sequence.
  Tensor cont;
  Math math = Math::exact;

  // The forward pass works in these two, and the backward pass reads them.
  Tensor inner;  // packed [L - 1, T, N, D H]: the outputs of all layers but the last, if any
  // Packed [L, T, N, D, S H]: the activated gates (for a GRU then b), and the h (for an LSTM then
  // the c) that entered the step. S is 2, 6 for an LSTM, and 7 for a GRU.
  Tensor saved;
};

struct RnnForward {
  Rnn rnn;
  Tensor bias, u_bias;  // optional: f32 [L, D, G H]
  Tensor addend;        // optional: f32 [N, D, G H], for each step of the first layer
  Tensor h0, c0;        // optional: f32 [L, D, N, H]. Only an LSTM has a c
  Tensor y;             // [T, N, D H]
  Tensor hn, cn;        // f32 [L, D, N, H]: the final states. They may be h0 and c0

  static const Operation& operation();
};

// Each tensor is the gradient of its namesake, and has its sizes.
struct RnnBackward {
  Rnn rnn;
  Tensor dy;
  Tensor dhn, dcn;  // optional: f32
  Tensor dh0, dc0;  // f32
  // Packed [L, T, N, D, G H]: the gradient of a. For a GRU it is twice as wide, and b's follows.
  Tensor dgates;
  Tensor dinner;  // packed, if there is an `inner`
  Tensor dx;      // optional
  // Optional: f32. Each becomes its gradient plus beta times its old value.
  Tensor dw, du, dw_inner, dbias, du_bias;
  float beta = 0;

  static const Operation& operation();
};

// A problem over x with new packed tensors for all that is not optional, and for `bias`.
RnnForward make_rnn_forward(Cell cell, const Tensor& x, int64_t units, int64_t layers = 1,
                            int64_t directions = 1);
// Its backward pass, with new packed tensors for the gradients of y, x and the parameters it has.
RnnBackward make_rnn_backward(const RnnForward& forward);

}  // namespace cortado
