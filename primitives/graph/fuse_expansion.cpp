// A 1x1 convolution that widens its input, followed by batch norm: the end of a bottleneck block.
// Its output x is the largest tensor of the block and crosses the memory bus six times, yet it need
// not exist. With a row for each of the m pixels, x = a W', and all that batch norm wants from x
// follows from the narrow input's mean u and covariance S. Below, r = 1 / sqrt(variance + epsilon),
// s = scale * r, and per-channel factors multiply the rows of W.
//
//   forward   mean = W u       variance = rowsum(W * (W S))
//             y = conv(a, s W) + shift - (s W) u
//   backward  P = g' a - dshift u'      dscale = r rowsum(W * P)      b = s r dscale
//             dW = s P - b (W S)        da = (g - dshift / m) (s W) - (a - u) (W' b W) / m
//
// That leaves a few passes over a, and some twenty launches on matrices of W's size.
#include <algorithm>

#include "conv/fused.hpp"
#include "core/engine.hpp"
#include "cortado/matmul.hpp"
#include "cortado/norm.hpp"
#include "cortado/pool.hpp"
#include "graph/fusion.hpp"

namespace cortado {
namespace {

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

// S is a difference of FP32 sums, which is accurate only while a's mean is not far beyond its
// spread. That is known of what batch norm made, and enough for 16-bit results.
bool is_normalized(const Program& program, const Tensor& a) {
  const Node* producer = program.writer(a);
  if (producer == nullptr || a.type == DataType::f32) return false;
  if (const auto* pool = producer->as<PoolForward>()) return is_normalized(program, pool->x);
  const auto* norm = producer->as<BatchNormForward>();
  const Node* statistics = norm == nullptr || norm->addend ? nullptr : program.writer(norm->mean);
  return statistics != nullptr && statistics->as<Moments>() != nullptr;
}

bool saves_time(const ConvForward& conv, const Device& device) {
  const double elements = 6.0 * conv.y.count() - 5.0 * conv.x.count();
  return elements * size_of(conv.x.type) / device.bytes_per_second > kAddedSeconds;
}

std::optional<Expansion> find_expansion(const Program& program, Node& node) {
  Expansion e{.forward_nodes = {&node}, .conv = node.as<ConvForward>()};
  if (e.conv == nullptr || !is_plain_1x1(*e.conv) || e.conv->y.sizes[1] < 2 * e.conv->x.sizes[1] ||
      !saves_time(*e.conv, program.device()) || !is_normalized(program, e.conv->x)) {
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
    return pass.dy == dx && pass.geometry == e.conv->geometry && pass.alpha == 1;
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
Tensor column(const Tensor& vector) { return vector.along(0, 2); }
Tensor row(const Tensor& vector) { return vector.along(1, 2); }
Tensor matrix(const Tensor& filter) { return *filter.reshape({filter.sizes[0], filter.sizes[1]}); }

// Writes out the formulas at the top of this file.
class Rewriter {
 public:
  explicit Rewriter(const Expansion& expansion) : e_(expansion) {}

  std::vector<Problem> forward() const {
    const Tensor products = filter(DataType::f32, narrow_);
    const Tensor w_floats = floats({wide_, narrow_});
    const Tensor variance = floats({wide_});
    const Tensor bias = floats({wide_});
    const Tensor covariance = floats({narrow_, narrow_});
    const Expression spread = formula::max(column(variance), 0);
    // From the filter as it was rounded, so that y's mean is exactly the shift.
    const Expression offsets = -(matrix(scaled_w_) * row(u_));
    // What the convolution does not wait for comes early, so that it can run beside the rest.
    return {
        assign(w_floats, w_),
        Reduce{u_.along(1, a_.rank()), a_, Reduction::sum, share_},
        Reduce{column(e_.moments->mean), w_ * row(u_)},
        ConvBackwardFilter{.x = a_, .dy = a_, .dw = products, .alpha = share_},
        assign(covariance, matrix(products) - column(u_) * row(u_)),
        Matmul{w_floats, covariance, ws_},
        Reduce{column(variance), w_ * ws_},
        assign(column(e_.moments->variance), spread),
        assign(matrix(scaled_w_), w_ * s(spread)),
        Reduce{column(bias), e_.norm->shift
                                 ? offsets + column(e_.norm->shift) / static_cast<float>(narrow_)
                                 : offsets},
        ConvForward{.x = a_,
                    .w = scaled_w_,
                    .y = e_.norm->y,
                    .bias = bias,
                    .addend = e_.norm->addend,
                    .activation = e_.norm->activation},
    };
  }

  // `known_sum` is the sum of each channel of g, if an earlier node takes it.
  std::vector<Problem> backward(const Tensor& known_sum) const {
    const Tensor& g = e_.sums->dy;
    const Tensor sum = known_sum ? known_sum : floats({wide_});
    const Tensor products = filter(DataType::f32, wide_);
    const Tensor bw = Tensor::packed(a_.type, {wide_, narrow_});
    const Tensor mixing = filter(a_.type, narrow_);
    const Tensor offsets = floats({narrow_});
    const Tensor correction = Tensor::like(a_);
    const Expression p = matrix(products) - column(sum) * row(u_);
    const Tensor variance = column(e_.moments->variance);
    const Expression b = s(variance) * r(variance) * column(e_.sums->dscale);
    const Expression dw = s(variance) * p - b * ws_;
    const Tensor old_dw = matrix(e_.wgrad->dw);
    ConvBackwardData dgrad = *e_.dgrad;
    dgrad.dy = g;
    dgrad.w = scaled_w_;
    dgrad.addend = correction;

    std::vector<Problem> steps = {
        ConvBackwardFilter{.x = a_, .dy = g, .dw = products},
        Reduce{column(e_.sums->dscale), r(variance) * w_ * p},
        Pointwise{
            {{old_dw, e_.wgrad->beta == 0 ? dw : dw + e_.wgrad->beta * old_dw}, {bw, b * w_}}},
        Matmul{.a = w_.transpose(0, 1), .b = bw, .c = matrix(mixing), .alpha = -share_},
        Reduce{row(offsets), column(sum) * matrix(scaled_w_), Reduction::sum, -share_},
        Reduce{row(offsets), matrix(mixing) * column(u_), Reduction::sum, -1, 1},
        ConvBackwardData{
            .dy = a_, .w = mixing, .dx = correction, .bias = offsets, .addend = e_.dgrad->addend},
        dgrad,
        assign(e_.sums->dshift, sum),
    };
    if (!known_sum) steps.insert(steps.begin(), Reduce{sum.along(1, g.rank()), g});
    return steps;
  }

 private:
  Tensor filter(DataType type, int64_t filters) const {
    Dims sizes = e_.conv->w.sizes;
    sizes[0] = filters;
    return Tensor::channels_last(type, sizes);
  }
  Expression r(const Expression& variance) const {
    return formula::rsqrt(variance + e_.norm->epsilon);
  }
  Expression s(const Expression& variance) const {
    return e_.norm->scale ? r(variance) * column(e_.norm->scale) : r(variance);
  }

  const Expansion& e_;
  const Tensor a_ = e_.conv->x;
  const Tensor w_ = matrix(e_.conv->w);
  const int64_t wide_ = w_.sizes[0];
  const int64_t narrow_ = w_.sizes[1];
  const float share_ =
      static_cast<float>(static_cast<double>(narrow_) / static_cast<double>(a_.count()));
  // What the forward pass leaves for the backward one.
  const Tensor u_ = floats({narrow_});
  const Tensor ws_ = floats({wide_, narrow_});
  const Tensor scaled_w_ = filter(a_.type, wide_);
};

// A block with a projection sends one g to two batch norms, which can share its sum.
Tensor earlier_sum(const Program& program, const Expansion& e) {
  const Tensor& g = e.sums->dy;
  const Node* node = find_channel_sum(program, g, g);
  if (node == nullptr || node->position > e.backward_nodes[0]->position) return {};
  const Reduce& reduce = *node->as<Reduce>();
  return reduce.alpha == 1 && program.writer(reduce.y) == node ? per_channel(reduce.y, g)
                                                               : Tensor{};
}

}  // namespace

bool skip_expanded_output(Program& program, Node& node) {
  const std::optional<Expansion> e = find_expansion(program, node);
  if (!e) return false;
  const std::string what = "batch norm into the widening convolution";
  const Rewriter rewriter(*e);
  const std::vector<Problem> forward = rewriter.forward();
  return program.can_replace(e->forward_nodes, forward, what) &&
         program.replace(e->backward_nodes, rewriter.backward(earlier_sum(program, *e)), what) &&
         program.replace(e->forward_nodes, forward, what);
}

}  // namespace cortado
