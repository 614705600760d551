// The sizes of a stack of recurrent layers.
#pragma once

#include "ops/rnn/cell.hpp"

namespace cortado::rnn {

struct Shape {
  Slots slots;
  int64_t steps, batch, inputs, layers, directions, units;

  Shape(Cell cell, const Dims& x, int64_t layers, int64_t directions, int64_t units)
      : slots(cell),
        steps(x[0]),
        batch(x[1]),
        inputs(x[2]),
        layers(layers),
        directions(directions),
        units(units) {}
  explicit Shape(const Rnn& p)
      : Shape(p.cell, p.x.sizes, p.u.sizes[0], p.u.sizes[1], p.u.sizes[3]) {}

  int64_t gate_rows() const { return slots.gates * units; }

  Dims w() const { return {directions, gate_rows(), inputs}; }
  Dims u() const { return {layers, directions, gate_rows(), units}; }
  Dims w_inner() const { return {layers - 1, directions, gate_rows(), directions * units}; }
  Dims bias() const { return {layers, directions, gate_rows()}; }
  Dims state() const { return {layers, directions, batch, units}; }
  Dims y() const { return {steps, batch, directions * units}; }
  Dims inner() const { return {layers - 1, steps, batch, directions * units}; }
  Dims saved() const { return {layers, steps, batch, directions, slots.saved() * units}; }
  Dims dgates() const { return {layers, steps, batch, directions, slots.sums() * units}; }
};

}  // namespace cortado::rnn
