// Recurrent layers in double precision, one sequence and one direction at a time.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "ops/rnn/engines.hpp"
#include "ops/rnn/shape.hpp"

namespace cortado::rnn {
namespace {

using Doubles = std::vector<double>;
using Row = std::span<double>;

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

// One sequence going through one layer in one direction.
struct Walk {
  const Rnn& p;
  Values& values;
  Shape s;
  int64_t layer, direction, sequence;

  // The last axis of a tensor, at these places along the others. Empty for an absent tensor.
  Row row(const Tensor& tensor, const Dims& place) const {
    if (!tensor) return {};
    int64_t index = 0;
    for (size_t axis = 0; axis < place.size(); ++axis) {
      index = index * tensor.sizes[axis] + place[axis];
    }
    return Row(values[tensor]).subspan(index * tensor.sizes.back(), tensor.sizes.back());
  }
  Row state(const Tensor& tensor) const { return row(tensor, {layer, direction, sequence}); }
  Doubles first_state(const Tensor& tensor) const {
    Doubles copy(s.units);
    std::ranges::copy(state(tensor), copy.begin());
    return copy;
  }
  Row slots(const Tensor& tensor, int64_t t) const {
    return row(tensor, {layer, t, sequence, direction});
  }
  Row input(const Tensor& first, const Tensor& inner, int64_t t) const {
    return layer == 0 ? row(first, {t, sequence}) : row(inner, {layer - 1, t, sequence});
  }
  Row output(const Tensor& last, const Tensor& inner, int64_t t) const {
    return (layer == s.layers - 1 ? row(last, {t, sequence}) : row(inner, {layer, t, sequence}))
        .subspan(direction * s.units, s.units);
  }
  Row input_weights(const Tensor& first, const Tensor& inner, int64_t gate_row) const {
    return layer == 0 ? row(first, {direction, gate_row})
                      : row(inner, {layer - 1, direction, gate_row});
  }

  int64_t time(int64_t step) const { return direction == 0 ? step : s.steps - 1 - step; }
  bool is_inside(int64_t t) const {
    return t < s.steps && (!p.lengths || static_cast<double>(t) < values[p.lengths][sequence]);
  }
  // Applies `cont` to the states that enter time t.
  void link(int64_t t, Doubles& h, Doubles& c) const {
    if (!p.cont || !is_inside(t + direction)) return;
    for (Doubles* state : {&h, &c}) {
      for (double& value : *state) value *= row(p.cont, {t + direction})[sequence];
    }
  }
  // The places of an LSTM's last two gates.
  int64_t g() const { return (p.cell == Cell::lstm ? 2 : 3) * s.units; }
  int64_t o() const { return (p.cell == Cell::lstm ? 3 : 2) * s.units; }
};

template <class F>
void for_each_walk(const Rnn& p, Values& values, int64_t layer, const F& visit) {
  const Shape s(p);
  for (int64_t direction = 0; direction < s.directions; ++direction) {
    for (int64_t n = 0; n < s.batch; ++n) visit(Walk{p, values, s, layer, direction, n});
  }
}

double dot(Row a, const double* b) { return std::inner_product(a.begin(), a.end(), b, 0.0); }

void add_multiple(Row to, double factor, Row from) {
  for (size_t i = 0; i < to.size(); ++i) to[i] += factor * from[i];
}

void step_forward(const Walk& walk, const Doubles& a, const Doubles& b, Row saved, Doubles& h,
                  Doubles& c) {
  const int64_t units = walk.s.units;
  const Cell cell = walk.p.cell;
  for (int64_t j = 0; j < units; ++j) {
    const auto gate = [&](int64_t place) { return a[place + j] + b[place + j]; };
    if (cell == Cell::tanh || cell == Cell::relu) {
      saved[j] = h[j] = cell == Cell::tanh ? std::tanh(gate(0)) : std::max(gate(0), 0.0);
      continue;
    }
    const double first = saved[j] = logistic(gate(0));
    const double second = saved[units + j] = logistic(gate(units));
    if (cell == Cell::gru) {
      const int64_t n = 2 * units + j;
      saved[n] = std::tanh(a[n] + first * b[n]);
      h[j] = (1 - second) * saved[n] + second * h[j];
    } else {
      const double g = saved[walk.g() + j] = std::tanh(gate(walk.g()));
      const double o = saved[walk.o() + j] = logistic(gate(walk.o()));
      c[j] = second * c[j] + first * g;
      h[j] = o * std::tanh(c[j]);
    }
  }
  if (cell == Cell::gru) std::ranges::copy(b, saved.begin() + 3 * units);
}

void walk_forward(const RnnForward& p, const Walk& walk) {
  const Shape& s = walk.s;
  Doubles h = walk.first_state(p.h0), c = walk.first_state(p.c0);
  const Row bias = walk.row(p.bias, {walk.layer, walk.direction});
  const Row u_bias = walk.row(p.u_bias, {walk.layer, walk.direction});
  const Row addend = walk.layer == 0 ? walk.row(p.addend, {walk.sequence, walk.direction}) : Row();
  for (int64_t step = 0; step < s.steps; ++step) {
    const int64_t t = walk.time(step);
    const Row saved = walk.slots(p.rnn.saved, t), y = walk.output(p.y, p.rnn.inner, t);
    std::ranges::fill(saved, 0);
    std::ranges::fill(y, 0);
    walk.link(t, h, c);
    std::ranges::copy(h, saved.begin() + s.slots.h() * s.units);
    if (s.slots.has_c) std::ranges::copy(c, saved.begin() + s.slots.c() * s.units);
    if (!walk.is_inside(t)) continue;
    const Row x = walk.input(p.rnn.x, p.rnn.inner, t);
    Doubles a(s.gate_rows()), b(s.gate_rows());
    for (int64_t i = 0; i < s.gate_rows(); ++i) {
      a[i] = dot(walk.input_weights(p.rnn.w, p.rnn.w_inner, i), x.data()) +
             (bias.empty() ? 0 : bias[i]) + (addend.empty() ? 0 : addend[i]);
      b[i] = dot(walk.row(p.rnn.u, {walk.layer, walk.direction, i}), h.data()) +
             (u_bias.empty() ? 0 : u_bias[i]);
    }
    step_forward(walk, a, b, saved, h, c);
    std::ranges::copy(h, y.begin());
  }
  std::ranges::copy(h, walk.state(p.hn).begin());
  if (p.cn) std::ranges::copy(c, walk.state(p.cn).begin());
}

// Sets da and db, and leaves in dh and dc what reaches the entering states other than through u.
void step_backward(const Walk& walk, Row saved, Row da, Row db, Doubles& dh, Doubles& dc) {
  const int64_t units = walk.s.units;
  const Cell cell = walk.p.cell;
  for (int64_t j = 0; j < units; ++j) {
    const auto slot = [&](int64_t number) { return saved[number * units + j]; };
    const auto slope = [](double gate) { return gate * (1 - gate); };
    const double dy = std::exchange(dh[j], 0);
    if (cell == Cell::tanh) {
      da[j] = dy * (1 - slot(0) * slot(0));
    } else if (cell == Cell::relu) {
      da[j] = slot(0) <= 0 ? 0 : dy;
    } else if (cell == Cell::gru) {
      const double r = slot(0), z = slot(1), n = slot(2);
      da[2 * units + j] = dy * (1 - z) * (1 - n * n);
      db[2 * units + j] = da[2 * units + j] * r;
      da[j] = db[j] = da[2 * units + j] * slot(5) * slope(r);
      da[units + j] = db[units + j] = dy * (slot(6) - n) * slope(z);
      dh[j] = dy * z;
    } else {
      const double i = slot(0), f = slot(1), g = saved[walk.g() + j], o = saved[walk.o() + j];
      const double c = f * slot(5) + i * g;
      dc[j] += dy * o / (std::cosh(c) * std::cosh(c));
      da[j] = dc[j] * g * slope(i);
      da[units + j] = dc[j] * slot(5) * slope(f);
      da[walk.g() + j] = dc[j] * i * (1 - g * g);
      da[walk.o() + j] = dy * std::tanh(c) * slope(o);
      dc[j] *= f;
    }
  }
}

void walk_backward(const RnnBackward& p, const Walk& walk) {
  const Shape& s = walk.s;
  const Dims place = {walk.layer, walk.direction};
  Doubles dh = walk.first_state(p.dhn), dc = walk.first_state(p.dcn);
  for (int64_t step = s.steps - 1; step >= 0; --step) {
    const int64_t t = walk.time(step);
    if (!walk.is_inside(t)) continue;
    const Row saved = walk.slots(p.rnn.saved, t), dgates = walk.slots(p.dgates, t);
    const Row da = dgates.first(s.gate_rows()), db = dgates.last(s.gate_rows());
    add_multiple(dh, 1, walk.output(p.dy, p.dinner, t));
    step_backward(walk, saved, da, db, dh, dc);
    add_multiple(walk.row(p.dbias, place), 1, da);
    add_multiple(walk.row(p.du_bias, place), 1, db);
    const Row x = walk.input(p.rnn.x, p.rnn.inner, t), dx = walk.input(p.dx, p.dinner, t);
    for (int64_t i = 0; i < s.gate_rows(); ++i) {
      const Dims gate_row = {walk.layer, walk.direction, i};
      add_multiple(dh, db[i], walk.row(p.rnn.u, gate_row));
      add_multiple(walk.row(p.du, gate_row), db[i], saved.subspan(s.slots.h() * s.units));
      add_multiple(dx, da[i], walk.input_weights(p.rnn.w, p.rnn.w_inner, i));
      add_multiple(walk.input_weights(p.dw, p.dw_inner, i), da[i], x);
    }
    walk.link(t, dh, dc);
  }
  std::ranges::copy(dh, walk.state(p.dh0).begin());
  if (p.dc0) std::ranges::copy(dc, walk.state(p.dc0).begin());
}

}  // namespace

void forward_reference(const RnnForward& p, Values& values) {
  for (int64_t layer = 0; layer < Shape(p.rnn).layers; ++layer) {
    for_each_walk(p.rnn, values, layer, [&](const Walk& walk) { walk_forward(p, walk); });
  }
}

void backward_reference(const RnnBackward& p, Values& values) {
  for (const Tensor& sums : {p.dgates, p.dinner, p.dx}) std::ranges::fill(values[sums], 0);
  for (const Tensor& blended : {p.dw, p.du, p.dw_inner, p.dbias, p.du_bias}) {
    for (double& value : values[blended]) value = p.beta == 0 ? 0 : p.beta * value;
  }
  for (int64_t layer = Shape(p.rnn).layers - 1; layer >= 0; --layer) {
    for_each_walk(p.rnn, values, layer, [&](const Walk& walk) { walk_backward(p, walk); });
  }
}

}  // namespace cortado::rnn
