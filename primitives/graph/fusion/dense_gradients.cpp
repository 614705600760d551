// In a dense block every layer normalises a concatenation of all earlier ones, and the gradients of
// those batch norms are only ever sliced and added up. Each is linear in its dy and its x:
//
//   dx = gain * dy - slope * (x - mean) - level        gain, slope and level go by channel
//
// and x is the same for all of them. So none is computed. Where a slice of the total is needed, one
// pass sums gain * dy over the layers, and adds x's part once. That reads each dy once, where batch
// norm's backward pass and the addition take four passes.
#include <algorithm>
#include <map>

#include "graph/fusion/fusion.hpp"
#include "graph/views.hpp"
#include "plan/operation.hpp"

namespace cortado {
namespace {

// As many as a thread has registers for.
constexpr size_t kTermsInOnePass = 10;

// A tensor as the sum of some batch norms' gradients and some other tensors.
struct Total {
  std::vector<BatchNormBackward> norms;  // all with one x and one mean
  std::vector<Tensor> others;
  Nodes nodes;  // that compute it as recorded

  Total slice(int64_t first, int64_t count) const {
    Total part = *this;
    for (Tensor& term : part.others) term = term.slice(1, first, count);
    for (BatchNormBackward& norm : part.norms) {
      const Problem sliced = map_operands(norm, [&](const Tensor& tensor, Access /*access*/) {
        return tensor.slice(tensor.rank() == 1 ? 0 : 1, first, count);
      });
      norm = *sliced.as<BatchNormBackward>();
    }
    return part;
  }

  // The passes that store it in y.
  std::vector<Problem> stored_in(const Tensor& y) const {
    const auto by_channel = [&](const Expression& vector) { return along(vector, 1, y.rank()); };
    const auto vector = [&] { return Tensor::packed(DataType::f32, {y.sizes[1]}); };
    const double share = static_cast<double>(y.sizes[1]) / static_cast<double>(y.count());
    Assignment slope{vector(), 0}, level{vector(), 0};
    std::vector<Expression> terms(others.begin(), others.end());
    for (const BatchNormBackward& norm : norms) {
      slope.formula = slope.formula + gain(norm) * inverse_deviation(norm) * norm.dscale * share;
      level.formula = level.formula + gain(norm) * norm.dshift * share;
      terms.push_back(norm.dy * by_channel(gain(norm)));
    }
    std::vector<Problem> passes = {Pointwise{{slope, level}}};
    Expression sum =
        -((norms[0].x - by_channel(norms[0].mean)) * by_channel(slope.y) + by_channel(level.y));
    for (size_t i = 1; i <= terms.size(); ++i) {
      sum = sum + terms[i - 1];
      if (i < terms.size() && i % kTermsInOnePass != 0) continue;
      const Tensor so_far = i == terms.size() ? y : Tensor::like(y);
      passes.emplace_back(assign(so_far, sum));
      sum = so_far;
    }
    return passes;
  }
};

// Goes through the nodes in order. It erases none: those whose results it has replaced everywhere
// are dead afterwards.
class DenseSums {
 public:
  explicit DenseSums(Program& program) : program_(program) {}

  void visit(Node& node) {
    const Assignment* sum = single_assignment(&node);
    if (sum != nullptr && program_.writer(sum->y) == &node) {
      if (std::optional<Total> total = added(*sum)) return note(node, sum->y, *total);
    }
    if (node.as<Call>() != nullptr) return;
    const auto is_total = [&](const Operand& operand) {
      return totals_.contains(operand.tensor.buffer);
    };
    if (std::ranges::any_of(node.operands, is_total)) {
      program_.edit(node, map_operands(node.problem, [&](const Tensor& tensor, Access /*access*/) {
                      return stored(tensor, node);
                    }));
    }
    const auto* norm = node.as<BatchNormBackward>();
    if (norm != nullptr && !norm->mask && program_.writer(norm->dx) == &node && is_dense(*norm))
      note(node, norm->dx, {{*norm}});
  }

 private:
  // Whether its x is one of several nested concatenations that are all normalised.
  bool is_dense(const BatchNormBackward& norm) const {
    return std::ranges::count_if(program_.readers(norm.x), [&](const Node* reader) {
             const auto* other = reader->as<BatchNormBackward>();
             return other != nullptr && other->x != norm.x && other->x.offset == norm.x.offset;
           }) >= 2;
  }

  void note(Node& node, const Tensor& y, Total total) {
    total.nodes.push_back(&node);
    if (program_.is_private(y)) totals_[y.buffer] = {y, std::move(total)};
  }

  std::optional<Total> total_of(const Tensor& view) const {
    const auto found = totals_.find(view.buffer);
    if (found == totals_.end()) return std::nullopt;
    const std::optional<int64_t> first = first_channel(view, found->second.first);
    return first ? std::optional(found->second.second.slice(*first, view.sizes[1])) : std::nullopt;
  }

  std::optional<Total> added(const Assignment& sum) const {
    if (sum.formula.function() != Function::add) return std::nullopt;
    Total all;
    for (const Expression& argument : sum.formula.arguments()) {
      if (!same_type_and_sizes(leaf(argument), sum.y)) return std::nullopt;
      const Total term = total_of(leaf(argument)).value_or(Total{.others = {leaf(argument)}});
      std::ranges::copy(term.norms, std::back_inserter(all.norms));
      std::ranges::copy(term.others, std::back_inserter(all.others));
      std::ranges::copy(term.nodes, std::back_inserter(all.nodes));
    }
    const auto is_alike = [&](const BatchNormBackward& norm) {
      return norm.x == all.norms[0].x && norm.mean == all.norms[0].mean;
    };
    constexpr size_t kMostTerms = 64;  // a kernel's parameters are limited
    return !all.norms.empty() && all.nodes.size() < 2 * kMostTerms &&
                   std::ranges::all_of(all.norms, is_alike)
               ? std::optional(all)
               : std::nullopt;
  }

  // What `reader` should read in place of the view.
  Tensor stored(const Tensor& view, const Node& reader) {
    const auto made =
        std::ranges::find(stored_[view.buffer], view, &std::pair<Tensor, Tensor>::first);
    if (made != stored_[view.buffer].end()) return made->second;
    const std::optional<Total> total = total_of(view);
    const auto is_unchanged = [&](const Node* node) {
      return node->part == reader.part && program_.inputs_last_until(*node, reader);
    };
    if (!total || !std::ranges::all_of(total->nodes, is_unchanged)) return view;
    Tensor y = Tensor::like(view);
    for (const Problem& pass : total->stored_in(y)) {
      Node added(pass);
      added.labels = total->nodes.back()->labels;
      added.fusions = {"the gradients of a dense block's batch norms"};
      added.part = reader.part;
      program_.insert(&reader, std::move(added));
    }
    stored_[view.buffer].emplace_back(view, y);
    return y;
  }

  Program& program_;
  // By buffer.
  std::map<uint64_t, std::pair<Tensor, Total>> totals_;
  std::map<uint64_t, std::vector<std::pair<Tensor, Tensor>>> stored_;
};

}  // namespace

void sum_dense_gradients(Program& program) {
  DenseSums sums(program);
  for (Node* node : program.nodes()) sums.visit(*node);
  program.drop_dead_nodes();
}

}  // namespace cortado
