#include "cortado/rnn.hpp"

#include <cmath>

#include "runtime/build_config.hpp"
#include "support/sampler.hpp"

namespace cortado::test {
namespace {

using enum DataType;
using verify::integers;
using verify::listed;
using verify::uniform;

constexpr std::initializer_list<Cell> kCells = {Cell::tanh, Cell::relu, Cell::lstm,
                                                Cell::caffe_lstm, Cell::gru};

// Adds every optional tensor.
RnnForward with_everything(RnnForward p) {
  const Dims& x = p.rnn.x.sizes;
  p.rnn.lengths = Tensor::packed(i32, {x[1]});
  p.rnn.cont = Tensor::packed(f32, {x[0], x[1]});
  p.u_bias = Tensor::like(p.bias);
  p.addend = Tensor::packed(f32, {x[1], p.bias.sizes[1], p.bias.sizes[2]});
  p.h0 = Tensor::like(p.hn);
  if (p.cn) p.c0 = Tensor::like(p.cn);
  return p;
}

class Recurrent : public OnEachDevice {
 protected:
  // Weights are small enough that an error does not grow from step to step. The 16-bit tolerances
  // allow for the few roundings that lie between a step's input and its output.
  void expect_matches(const Problem& problem, const Rnn& p) const {
    verify::Case test_case{problem};
    test_case.tolerance = p.x.type == bf16 ? 0x1p-6 : p.x.type == f16 ? 0x1p-9 : 1e-5;
    const auto fill = [&](const char* name, const Tensor& tensor, const verify::Filler& filler) {
      if (tensor) test_case.fillers[name] = filler;
    };
    for (const auto& [name, w] : {std::pair{"w", p.w}, {"u", p.u}, {"w_inner", p.w_inner}}) {
      const double spread = w ? 1 / std::sqrt(std::max<double>(w.sizes.back(), 2)) : 0;
      fill(name, w, uniform(-spread, spread));
    }
    fill("lengths", p.lengths, integers(-1, static_cast<int>(p.x.sizes[0]) + 1));
    fill("cont", p.cont, listed({1, 1, 0, 1, 0.5, 1, 1}));
    if (problem.as<RnnBackward>() != nullptr) {
      fill("saved", p.saved, uniform(p.cell == Cell::relu ? -1 : 0, 1));
    }
    expect_matches_reference(test_case);
  }
  void expect_both_passes_match(const RnnForward& p) const {
    expect_matches(p, p.rnn);
    expect_matches(make_rnn_backward(p), p.rnn);
  }
};
CORTADO_ON_EACH_DEVICE(Recurrent);

TEST_P(Recurrent, MatchesReferenceInAnyLayout) {
  Sampler s(1);
  const auto scramble = [&](std::initializer_list<Tensor*> needed,
                            std::initializer_list<Tensor*> optional) {
    for (const auto& tensors : {needed, optional}) {
      for (Tensor* t : tensors) *t = *t && s.one_in(2) ? s.any_layout(t->type, t->sizes) : *t;
    }
    for (Tensor* tensor : optional) *tensor = s.maybe(*tensor);
  };
  for (int i = 0; i < (device().is_cuda() ? 20 : 60); ++i) {
    const Tensor x = Tensor::packed(s.floating(), {s.between(1, 5), s.pick({1, 3, 19}), 6});
    RnnForward p = with_everything(make_rnn_forward(kCells.begin()[i % 5], x, s.pick({1, 7, 20}),
                                                    s.between(1, 3), s.between(1, 2)));
    Rnn& r = p.rnn;
    r.lengths.type = s.pick({i32, f32});
    scramble({&r.x, &r.w, &r.u, &r.w_inner, &p.y, &p.hn, &p.cn},
             {&r.lengths, &r.cont, &p.bias, &p.u_bias, &p.addend, &p.h0, &p.c0});
    expect_matches(p, r);

    RnnBackward b = make_rnn_backward(p);
    b.dhn = Tensor::like(b.dh0);
    if (b.dc0) b.dcn = Tensor::like(b.dc0);
    b.beta = s.pick({0.0F, 0.5F});
    scramble({&b.dy, &b.dh0, &b.dc0},
             {&b.dhn, &b.dcn, &b.dx, &b.dw, &b.du, &b.dw_inner, &b.dbias, &b.du_bias});
    expect_matches(b, r);
  }
}

// On a GPU these need more loads than are in flight at once, and more teams than one launch has.
TEST_P(Recurrent, MatchesReferenceWhenWide) {
  const bool gpu = device().is_cuda();
  expect_both_passes_match(with_everything(
      make_rnn_forward(Cell::lstm, Tensor::packed(f16, {3, gpu ? 33 : 2, 8}), gpu ? 1040 : 260)));
  expect_both_passes_match(with_everything(
      make_rnn_forward(Cell::gru, Tensor::packed(bf16, {12, gpu ? 70 : 9, 8}), 130, 1, 2)));
}

TEST_P(Recurrent, CarriesStatesInPlace) {
  RnnForward p = make_rnn_forward(Cell::lstm, Tensor::packed(f16, {4, 3, 5}), 24, 2, 2);
  p.h0 = p.hn;
  p.c0 = p.cn;
  expect_matches(p, p.rnn);
}

TEST_P(Recurrent, TakesNoStepsOrNoSequences) {
  for (const Dims& sizes : {Dims{0, 2, 3}, Dims{2, 0, 3}}) {
    expect_both_passes_match(
        with_everything(make_rnn_forward(Cell::lstm, Tensor::packed(f32, sizes), 4)));
  }
}

// With all weights 1, a ReLU cell keeps a running sum.
TEST_P(Recurrent, StopsAtLengthsAndResetsAtCont) {
  RnnForward p = make_rnn_forward(Cell::relu, Tensor::packed(f16, {5, 1, 1}), 1, 1, 2);
  p.bias = {};
  p.rnn.lengths = Tensor::packed(i32, {1});
  p.rnn.cont = Tensor::packed(f32, {5, 1});
  const verify::Case sums{p,
                          {{"*", listed({1})},
                           {"x", listed({1, 2, 4, 8, 16})},
                           {"lengths", listed({4})},
                           {"cont", listed({1, 1, 0, 1, 0})}}};
  expect_values(sums, device(), "y", {1, 3, 3, 2, 4, 12, 12, 8, 0, 0});
  expect_values(sums, device(), "hn", {12, 3});
}

TEST(RecurrentReference, HasTheNumericGradients) {
  for (const Cell cell : kCells) {
    const RnnForward p =
        with_everything(make_rnn_forward(cell, Tensor::packed(f32, {3, 2, 2}), 2, 2, 2));
    const RnnBackward b = make_rnn_backward(p);
    const Rnn& r = p.rnn;
    const std::vector<std::pair<Tensor, std::vector<double>>> given = {
        {r.lengths, {3, 2}}, {r.cont, {1, 0.5, 1, 1, 0, 1}}};
    for (const auto& [x, dx] : {std::pair{r.x, b.dx},
                                {r.w, b.dw},
                                {r.u, b.du},
                                {r.w_inner, b.dw_inner},
                                {p.bias, b.dbias},
                                {p.u_bias, b.du_bias},
                                {p.h0, b.dh0},
                                {p.c0, b.dc0}}) {
      if (x) expect_numeric_gradient({{p}, {b}, x, p.y, b.dy, dx, given});
    }
  }
}

TEST(RecurrentChecks, NameTheFault) {
  const RnnForward good = make_rnn_forward(Cell::lstm, Tensor::packed(f32, {3, 2, 5}), 4, 2);
  const auto expect_refused = [&](const char* words, const auto& spoil) {
    RnnForward p = good;
    spoil(p);
    expect_invalid(p, words);
  };
  expect_refused("u", [](RnnForward& p) { p.rnn.cell = Cell::gru; });
  expect_refused("w_inner", [](RnnForward& p) { p.rnn.w_inner = {}; });
  expect_refused("the most is 1024", [](RnnForward& p) { p.rnn.u.sizes[0] = 4000000000; });
  expect_refused("cn", [](RnnForward& p) { p.cn = {}; });
  expect_refused("packed", [](RnnForward& p) { p.rnn.saved.strides[0] *= 2; });
  expect_refused("steps x sequences", [](RnnForward& p) { p.rnn.x = Tensor::packed(f32, {3}); });
}

#if CORTADO_WITH_CUDA
TEST(RecurrentPlanning, KeepsWeightsResidentWhereTheyFit) {
  const auto engine = [](DataType type, int64_t units) {
    const RnnForward p = make_rnn_forward(Cell::lstm, Tensor::packed(type, {100, 64, 8}), units);
    return Plan(p, Device::described("h100")).choice().engine;
  };
  EXPECT_EQ(engine(f16, 1000), "persistent");
  EXPECT_EQ(engine(f16, 4096), "general");
  EXPECT_EQ(engine(f32, 256), "general");
}
#endif

}  // namespace
}  // namespace cortado::test
