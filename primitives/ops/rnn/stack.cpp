#include "ops/rnn/stack.hpp"

#include <algorithm>

#include "cortado/matmul.hpp"
#include "cortado/pointwise.hpp"
#include "plan/choice.hpp"

namespace cortado::rnn {
namespace {

// The view at one place along an axis, without that axis. An absent tensor stays absent.
Tensor pick(const Tensor& tensor, int axis, int64_t place) {
  if (!tensor) return tensor;
  Tensor view = tensor.slice(axis, place, 1);
  view.sizes.erase(view.sizes.begin() + axis);
  view.strides.erase(view.strides.begin() + axis);
  return view;
}

// The parts of a stack's tensors that one sweep uses.
struct Part {
  Shape s;
  int layer, direction;

  Tensor own(const Tensor& tensor) const { return pick(pick(tensor, 0, layer), 0, direction); }
  // [T, N, count H], of `saved` or `dgates`.
  Tensor slots(const Tensor& tensor, int first, int count) const {
    return pick(pick(tensor, 0, layer), 2, direction).slice(2, first * s.units, count * s.units);
  }
  Tensor a(const Tensor& tensor) const { return slots(tensor, 0, s.slots.gates); }
  Tensor b(const Tensor& tensor) const { return slots(tensor, s.slots.recurrent, s.slots.gates); }
  Tensor input(const Tensor& first, const Tensor& inner) const {
    return layer == 0 ? first : pick(inner, 0, layer - 1);
  }
  Tensor input_weights(const Tensor& first, const Tensor& inner) const {
    return pick(input(first, inner), 0, direction);
  }
  Tensor output(const Tensor& last, const Tensor& inner) const {
    return (layer == s.layers - 1 ? last : pick(inner, 0, layer))
        .slice(2, direction * s.units, s.units);
  }
};

// The tensor's axes are the last of time, row and column.
View view_of(const Arguments& arguments, const Tensor& tensor) {
  Dims steps = tensor.strides;
  steps.insert(steps.begin(), 3 - steps.size(), 0);
  return {arguments.data(tensor), steps[0], steps[1], steps[2]};
}

Candidate best_for(const Problem& problem, const Device& device, size_t workspace_limit) {
  Option best = choose(problem, device, {.workspace_limit = workspace_limit});
  return {.seconds = best.choice.seconds,
          .workspace_bytes = best.choice.workspace_bytes,
          .build = std::move(best.build)};
}

// Stages that run one after another, and share one workspace.
class Sequence {
 public:
  Sequence(const Device& device, size_t workspace_limit)
      : device_(device), workspace_limit_(workspace_limit) {}

  void add(Candidate stage) { stages_.push_back(std::move(stage)); }
  void add(const Problem& problem) { add(best_for(problem, device_, workspace_limit_)); }

  Candidate joined() const {
    Candidate whole;
    for (const Candidate& stage : stages_) {
      whole.config += whole.config.empty() ? stage.config : "";
      whole.seconds += stage.seconds;
      whole.workspace_bytes = std::max(whole.workspace_bytes, stage.workspace_bytes);
    }
    whole.build = [stages = stages_]() -> Kernel {
      std::vector<Kernel> kernels;
      kernels.reserve(stages.size());
      for (const Candidate& stage : stages) kernels.push_back(stage.build());
      return [kernels](const Arguments& arguments) {
        for (const Kernel& kernel : kernels) kernel(arguments);
      };
    };
    return whole;
  }

 private:
  const Device& device_;
  size_t workspace_limit_;
  std::vector<Candidate> stages_;
};

// Calls visit() with two [T, N, columns] tensors as matrices of T N rows, or if their strides do
// not allow that, with each step's rows.
template <class F>
void for_matrices(const Tensor& a, const Tensor& b, const F& visit) {
  const auto whole = [](const Tensor& t) {
    return t.reshape({t.sizes[0] * t.sizes[1], t.sizes[2]});
  };
  if (whole(a) && whole(b)) return visit(*whole(a), *whole(b));
  for (int64_t t = 0; t < a.sizes[0]; ++t) visit(pick(a, 0, t), pick(b, 0, t));
}

// y = x w + beta y
void project(Sequence& to, const Tensor& x, const Tensor& w, const Tensor& y, Math math,
             float beta) {
  for_matrices(x, y, [&](const Tensor& a, const Tensor& c) {
    to.add(Matmul{.a = a, .b = w, .c = c, .math = math, .beta = beta});
  });
}

void add_parameter_gradients(Sequence& to, const RnnBackward& p, const Tensor& dsums,
                             const Tensor& input, const Tensor& dweights, const Tensor& dbias) {
  float beta = p.beta;
  if (dweights) {
    for_matrices(dsums, input, [&](const Tensor& a, const Tensor& b) {
      to.add(Matmul{.a = a.transpose(0, 1),
                    .b = b,
                    .c = dweights,
                    .math = p.rnn.math,
                    .beta = std::exchange(beta, 1)});
    });
  }
  if (dbias) to.add(Reduce{.y = dbias.along(2, 3), .formula = dsums, .beta = p.beta});
}

// One step's rows of a [T, N, columns] tensor, under a name that each step binds anew.
struct StepRows {
  Tensor all, one;

  explicit StepRows(const Tensor& tensor)
      : all(tensor),
        one(Tensor::strided(all.type, {all.sizes[1], all.sizes[2]},
                            {all.strides[1], all.strides[2]})) {
    const uint64_t bits = all.alignment() | all.strides[0] * size_of(all.type);
    one.buffer_alignment = static_cast<int>(bits & -bits);
  }
  void bind(const Arguments& arguments, int time, Bindings& bindings) const {
    bindings.bind(one, arguments.data<std::byte>(all) + time * all.strides[0] * size_of(all.type));
  }
};

// The product by u of any one step, and the tensors in it that move with the step.
struct StepProduct {
  Matmul product;
  std::vector<StepRows> moving;
};

StepProduct step_product(const RnnForward& p, const Part& part) {
  const StepRows h(part.slots(p.rnn.saved, part.s.slots.h(), 1)), b(part.b(p.rnn.saved));
  return {{.a = h.one,
           .b = part.own(p.rnn.u).transpose(0, 1),
           .c = b.one,
           .math = p.rnn.math,
           .beta = part.s.slots.recurrent == 0 ? 1.0F : 0.0F},
          {h, b}};
}

StepProduct step_product(const RnnBackward& p, const Part& part) {
  const StepRows db(part.b(p.dgates));
  return {
      {.a = db.one, .b = part.own(p.rnn.u), .c = part.own(p.dh0), .math = p.rnn.math, .beta = 1},
      {db}};
}

template <class P>
Candidate sweep_by_steps(const P& p, const Part& part, const Device& device, Gates gates,
                         size_t workspace_limit) {
  const StepProduct step = step_product(p, part);
  Candidate sweep = best_for(step.product, device, workspace_limit);
  sweep.seconds = static_cast<double>(part.s.steps + 1) * (sweep.seconds + kLaunchSeconds);
  sweep.build = [=, build_product = sweep.build]() -> Kernel {
    return [=, product = build_product()](const Arguments& arguments) {
      const Sweep s(p, arguments, part.layer, part.direction);
      const auto multiply = [&](int at) {
        Bindings bindings = arguments.bindings;
        for (const StepRows& rows : step.moving) rows.bind(arguments, s.time(at), bindings);
        product({bindings, arguments.workspace, arguments.stream});
      };
      // The product of step i lies between the gates of steps i - 1 and i, in either pass.
      constexpr bool kForward = std::is_same_v<P, RnnForward>;
      for (int done = 0; done <= s.steps; ++done) {
        const int at = kForward ? done - 1 : s.steps - 1 - done;
        gates(s, at, arguments.stream);
        if (done < s.steps) multiply(kForward ? at + 1 : at);
      }
    };
  };
  return sweep;
}

template <class P>
Offer by_steps(const P& p, const Device& device, Gates gates) {
  const Shape s(p.rnn);
  const auto within = [&](size_t workspace_limit) {
    const auto recurrence = [&](int layer) {
      Sequence sweeps(device, workspace_limit);
      for (int direction = 0; direction < s.directions && s.batch * s.units > 0; ++direction) {
        sweeps.add(sweep_by_steps(p, {s, layer, direction}, device, gates, workspace_limit));
      }
      return sweeps.joined();
    };
    return stack(p, device, recurrence, workspace_limit);
  };
  Offer offered{.candidates = {within(SIZE_MAX)}};
  if (offered.candidates[0].workspace_bytes > 0) {
    offered.candidates[0].config = "split";
    offered.candidates.emplace_back(within(0)).config = "whole";
  }
  return offered;
}

}  // namespace

Sweep::Sweep(const Rnn& p, const Arguments& arguments, int layer, int direction)
    : cell(p.cell),
      type(p.x.type),
      direction(direction),
      integer_lengths(p.lengths.type == DataType::i32) {
  const Part part{Shape(p), layer, direction};
  steps = static_cast<int>(part.s.steps);
  batch = static_cast<int>(part.s.batch);
  units = static_cast<int>(part.s.units);
  if (p.lengths) lengths = view_of(arguments, p.lengths.along(0, 2));
  if (p.cont) cont = view_of(arguments, p.cont.along(0, 3));
  u = view_of(arguments, part.own(p.u));
  saved = view_of(arguments, part.slots(p.saved, 0, part.s.slots.saved()));
}

Sweep::Sweep(const RnnForward& p, const Arguments& arguments, int layer, int direction)
    : Sweep(p.rnn, arguments, layer, direction) {
  const Part part{Shape(p.rnn), layer, direction};
  y = view_of(arguments, part.output(p.y, p.rnn.inner));
  h_from = view_of(arguments, part.own(p.h0));
  c_from = view_of(arguments, part.own(p.c0));
  h_to = view_of(arguments, part.own(p.hn));
  c_to = view_of(arguments, part.own(p.cn));
  bias = view_of(arguments, part.own(p.bias));
  u_bias = view_of(arguments, part.own(p.u_bias));
  if (layer == 0) addend = view_of(arguments, pick(p.addend, 1, direction));
}

Sweep::Sweep(const RnnBackward& p, const Arguments& arguments, int layer, int direction)
    : Sweep(p.rnn, arguments, layer, direction) {
  const Part part{Shape(p.rnn), layer, direction};
  y = view_of(arguments, part.output(p.dy, p.dinner));
  h_from = view_of(arguments, part.own(p.dhn));
  c_from = view_of(arguments, part.own(p.dcn));
  h_to = view_of(arguments, part.own(p.dh0));
  c_to = view_of(arguments, part.own(p.dc0));
  dgates = view_of(arguments, part.slots(p.dgates, 0, part.s.slots.sums()));
}

Candidate stack(const RnnForward& p, const Device& device, const Recurrence& recurrence,
                size_t workspace_limit) {
  const Rnn& r = p.rnn;
  const Shape s(r);
  Sequence stages(device, workspace_limit);
  for (int layer = 0; layer < s.layers; ++layer) {
    for (int direction = 0; direction < s.directions; ++direction) {
      const Part part{s, layer, direction};
      project(stages, part.input(r.x, r.inner), part.input_weights(r.w, r.w_inner).transpose(0, 1),
              part.a(r.saved), r.math, 0);
    }
    stages.add(recurrence(layer));
  }
  return stages.joined();
}

Candidate stack(const RnnBackward& p, const Device& device, const Recurrence& recurrence,
                size_t workspace_limit) {
  const Rnn& r = p.rnn;
  const Shape s(r);
  Sequence stages(device, workspace_limit);
  for (int layer = static_cast<int>(s.layers) - 1; layer >= 0; --layer) {
    stages.add(recurrence(layer));
    for (int direction = 0; direction < s.directions; ++direction) {
      const Part part{s, layer, direction};
      if (const Tensor dx = part.input(p.dx, p.dinner)) {
        project(stages, part.a(p.dgates), part.input_weights(r.w, r.w_inner), dx, r.math,
                direction == 0 ? 0 : 1);
      }
      add_parameter_gradients(stages, p, part.a(p.dgates), part.input(r.x, r.inner),
                              part.input_weights(p.dw, p.dw_inner), part.own(p.dbias));
      add_parameter_gradients(stages, p, part.b(p.dgates), part.slots(r.saved, s.slots.h(), 1),
                              part.own(p.du), part.own(p.du_bias));
    }
  }
  return stages.joined();
}

Offer offer_by_steps(const RnnForward& p, const Device& device, Gates gates) {
  return by_steps(p, device, gates);
}

Offer offer_by_steps(const RnnBackward& p, const Device& device, Gates gates) {
  return by_steps(p, device, gates);
}

}  // namespace cortado::rnn
