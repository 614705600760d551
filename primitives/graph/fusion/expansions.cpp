// Finds a widening 1x1 convolution with its batch norm, and rewrites both passes so that the wide
// tensor between them is never stored. ops/norm/expansion.hpp has the formulas.
#include <algorithm>

#include "cortado/norm.hpp"
#include "cortado/pool.hpp"
#include "graph/fusion/fusion.hpp"
#include "ops/conv/fused.hpp"
#include "ops/norm/expansion.hpp"
#include "plan/engine.hpp"

namespace cortado {
namespace {

// About what the work on W's size adds, both ways.
constexpr double kAddedSeconds = 45 * kLaunchSeconds;

// The nodes around x, and their problems.
struct Expansion {
  Nodes forward_nodes;
  Nodes backward_nodes;
  const ConvForward* conv = nullptr;
  const Moments* moments = nullptr;
  const BatchNormForward* norm = nullptr;
  const BatchNormSums* sums = nullptr;
  const BatchNormBackward* backward = nullptr;
  const ConvBackwardFilter* wgrad = nullptr;
  const ConvBackwardData* dgrad = nullptr;
};

// Takes the one node of this operation from among `nodes`.
template <class P>
bool take(Nodes& nodes, const P*& problem, Nodes& taken) {
  const auto found = std::ranges::find_if(nodes, [](const Node* node) { return node->as<P>(); });
  if (found == nodes.end()) return false;
  problem = (*found)->template as<P>();
  taken.push_back(*found);
  nodes.erase(found);
  return true;
}

bool is_plain_1x1(const ConvForward& conv) {
  return is_matrix_product(ConvTask(conv)) && !conv.bias && !conv.addend &&
         conv.activation == Activation::none;
}

// S is quick to find while a's mean is not far beyond its spread, as is usual in what batch norm
// made.
bool is_normalized(const Program& program, const Tensor& a) {
  const Node* producer = program.writer(a);
  if (producer == nullptr) return false;
  if (const auto* pool = producer->as<PoolForward>()) return is_normalized(program, pool->x);
  const auto* norm = producer->as<BatchNormForward>();
  const Node* statistics = norm == nullptr || norm->addend ? nullptr : program.writer(norm->mean);
  return statistics != nullptr && statistics->as<Moments>() != nullptr;
}

// The FP32 sums behind S are enough for 16-bit operands and for TF32, but not for exact f32.
bool rounds_operands(const ConvForward& conv, const Device& device) {
  return conv.x.type != DataType::f32 || (conv.math == Math::tf32 && device.architecture >= 80);
}

bool saves_time(const ConvForward& conv, const Device& device) {
  const double elements = 6.0 * conv.y.count() - 5.0 * conv.x.count();
  return elements * size_of(conv.x.type) / device.bytes_per_second > kAddedSeconds;
}

std::optional<Expansion> find_expansion(const Program& program, Node& node) {
  Expansion e{.forward_nodes = {&node}, .conv = node.as<ConvForward>()};
  if (e.conv == nullptr || !is_plain_1x1(*e.conv) || e.conv->y.sizes[1] < 2 * e.conv->x.sizes[1] ||
      !rounds_operands(*e.conv, program.device()) || !saves_time(*e.conv, program.device()) ||
      !is_normalized(program, e.conv->x)) {
    return std::nullopt;
  }
  const Tensor& x = e.conv->y;
  Nodes users = program.readers(x);
  if (program.writer(x) != &node || !program.read_only_by(x, users) ||
      !take(users, e.moments, e.forward_nodes) || !take(users, e.norm, e.forward_nodes) ||
      !take(users, e.sums, e.backward_nodes) || !take(users, e.backward, e.backward_nodes) ||
      !users.empty()) {
    return std::nullopt;
  }
  const Tensor& dx = e.backward->dx;
  users = program.readers(dx);
  if (program.writer(dx) == nullptr || !program.read_only_by(dx, users) ||
      !take(users, e.dgrad, e.backward_nodes) || !take(users, e.wgrad, e.backward_nodes) ||
      !users.empty()) {
    return std::nullopt;
  }
  const auto of_this_batch = [&](const auto& step) {
    return step.x == x && step.mean == e.moments->mean && step.variance == e.moments->variance &&
           step.epsilon == e.norm->epsilon && !step.mask;
  };
  const auto of_this_filter = [&](const auto& pass) {
    return pass.dy == dx && pass.geometry == e.conv->geometry && pass.alpha == 1 &&
           pass.math == e.conv->math;
  };
  const bool consistent =
      of_this_batch(*e.norm) && of_this_batch(*e.sums) && of_this_batch(*e.backward) &&
      e.norm->addend != x && e.sums->dy != x && !e.sums->g && e.backward->dy == e.sums->dy &&
      e.backward->dscale == e.sums->dscale && e.backward->dshift == e.sums->dshift &&
      e.backward->scale == e.norm->scale && of_this_filter(*e.wgrad) && of_this_filter(*e.dgrad) &&
      e.wgrad->x == e.conv->x && e.dgrad->w == e.conv->w && !e.dgrad->bias && e.dgrad->addend != dx;
  return consistent ? std::optional(e) : std::nullopt;
}

Tensor floats(const Dims& sizes) { return Tensor::packed(DataType::f32, sizes); }
Tensor matrix(const Tensor& filter) { return *filter.reshape({filter.sizes[0], filter.sizes[1]}); }

class Rewriter {
 public:
  Rewriter(const Program& program, const Expansion& expansion) : program_(program), e_(expansion) {}

  std::vector<Problem> forward() const {
    const Tensor products = filter(DataType::f32, narrow_);
    const Tensor bias = floats({wide_});
    const ConvBackwardFilter square{
        .x = a_, .dy = a_, .dw = products, .math = math_, .alpha = share_};
    const ExpansionForward statistics{
        state_, a_, matrix(products), e_.norm->shift, e_.moments->mean, bias, math_};
    std::vector<Problem> steps = {Reduce{state_.u.along(1, a_.rank()), a_, Reduction::sum, share_},
                                  square};
    // In TF32, u and the products must come from one rounding of a.
    if (a_.type == DataType::f32 && has_engine(statistics))
      steps = {FusedConvBackwardFilter{square, state_.u}};
    append(steps, statistics);
    steps.emplace_back(ConvForward{.x = a_,
                                   .w = scaled_w_,
                                   .y = e_.norm->y,
                                   .math = math_,
                                   .bias = bias,
                                   .addend = e_.norm->addend,
                                   .activation = e_.norm->activation});
    return steps;
  }

  std::vector<Problem> backward() const {
    const Tensor& g = e_.sums->dy;
    const Tensor sum = floats({wide_});
    const Tensor products = filter(DataType::f32, wide_);
    const Tensor mixing = filter(a_.type, narrow_);
    const Tensor offsets = floats({narrow_});
    ConvBackwardData dgrad = *e_.dgrad;
    dgrad.dy = g;
    dgrad.w = scaled_w_;
    dgrad.addend = Tensor::like(a_);

    std::vector<Problem> steps = {
        Reduce{sum.along(1, g.rank()), g},
        ConvBackwardFilter{.x = a_, .dy = g, .dw = products, .math = math_}};
    append(steps, ExpansionBackward{state_, matrix(products), sum, share_, e_.sums->dscale,
                                    e_.sums->dshift, matrix(e_.wgrad->dw), e_.wgrad->beta,
                                    matrix(mixing), offsets});
    steps.emplace_back(ConvBackwardData{.dy = a_,
                                        .w = mixing,
                                        .dx = dgrad.addend,
                                        .math = math_,
                                        .bias = offsets,
                                        .addend = e_.dgrad->addend});
    steps.emplace_back(dgrad);
    return steps;
  }

 private:
  Tensor filter(DataType type, int64_t filters) const {
    Dims sizes = e_.conv->w.sizes;
    sizes[0] = filters;
    return Tensor::channels_last(type, sizes);
  }

  bool has_engine(const Problem& problem) const {
    return program_.estimate(problem).declined.empty();
  }

  template <class P>
  void append(std::vector<Problem>& steps, const P& whole) const {
    if (has_engine(whole)) return steps.push_back(whole);
    for (const Problem& part : whole.parts()) steps.push_back(part);
  }

  const Program& program_;
  const Expansion& e_;
  const Tensor a_ = e_.conv->x;
  const Math math_ = e_.conv->math;
  const int64_t wide_ = e_.conv->w.sizes[0];
  const int64_t narrow_ = e_.conv->w.sizes[1];
  const float share_ =
      static_cast<float>(static_cast<double>(narrow_) / static_cast<double>(a_.count()));
  const Tensor scaled_w_ = filter(a_.type, wide_);
  const ExpansionState state_{.w = matrix(e_.conv->w),
                              .u = floats({narrow_}),
                              .scale = e_.norm->scale,
                              .epsilon = e_.norm->epsilon,
                              .variance = e_.moments->variance,
                              .ws = floats({wide_, narrow_}),
                              .scaled_w = matrix(scaled_w_)};
};

}  // namespace

bool skip_expanded_output(Program& program, Node& node) {
  const std::optional<Expansion> e = find_expansion(program, node);
  if (!e) return false;
  const std::string what = "batch norm into the widening convolution";
  const Rewriter rewriter(program, *e);
  const std::vector<Problem> forward = rewriter.forward();
  return program.can_replace(e->forward_nodes, forward, what) &&
         program.replace(e->backward_nodes, rewriter.backward(), what) &&
         program.replace(e->forward_nodes, forward, what);
}

}  // namespace cortado
