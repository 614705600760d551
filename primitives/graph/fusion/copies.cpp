// Rules for plain copies, which is what a concatenation is made of.
#include <algorithm>

#include "graph/fusion/fusion.hpp"
#include "graph/views.hpp"
#include "plan/operation.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

// The same elements as `view`, which shows a part of `from`'s buffer, once `from` lives at `to`.
std::optional<Tensor> moved_view(const Tensor& view, const Tensor& from, const Tensor& to) {
  if (view == from) return to;
  if (from.is_dense() && from.strides == to.strides && view.type == from.type &&
      view.offset >= from.offset && view.offset + view.extent() <= from.offset + from.count()) {
    Tensor shifted = to;  // the whole moves as one piece, so any view of it can follow
    shifted.sizes = view.sizes;
    shifted.strides = view.strides;
    shifted.offset += view.offset - from.offset;
    return shifted;
  }
  if (view.type != from.type || view.strides != from.strides || view.offset < from.offset) {
    return std::nullopt;
  }
  // A slice: find where it starts along each axis, from the outermost in.
  Tensor moved = to;
  int64_t rest = view.offset - from.offset;
  for (const int axis : axes_by_stride(from)) {
    const int64_t first = from.sizes[axis] > 1 ? rest / from.strides[axis] : 0;
    rest -= first * from.strides[axis];
    if (first + view.sizes[axis] > from.sizes[axis]) return std::nullopt;
    moved = moved.slice(axis, first, view.sizes[axis]);
  }
  return rest == 0 ? std::optional(moved) : std::nullopt;
}

bool touches(const Node& node, const Tensor& tensor) {
  return std::ranges::any_of(node.operands,
                             [&](const Operand& o) { return o.tensor.buffer == tensor.buffer; });
}

// The two views as one, if `second` goes on where `first` ends along this axis.
std::optional<Tensor> continued(Tensor first, Tensor second, int axis) {
  const int64_t length = first.sizes[axis] + second.sizes[axis];
  second.offset -= first.sizes[axis] * first.strides[axis];
  first.sizes[axis] = second.sizes[axis] = length;
  return first == second && !overlaps_itself(first) ? std::optional(first) : std::nullopt;
}

// The node's assignment, if it is a copy and no conversion.
const Assignment* plain_copy(const Node* node) {
  const Assignment* copy = single_assignment(node);
  return copy != nullptr && same_type_and_sizes(leaf(copy->formula), copy->y) ? copy : nullptr;
}

// Two copies of neighbouring slices to neighbouring slices are one. So a concatenation that starts
// with all of an earlier one copies that whole, and write_copy_in_place() then nests the two.
bool join_next_copy(Program& program, Node& node) {
  Node* next = program.after(node);
  const Assignment *first = plain_copy(&node), *second = plain_copy(next);
  if (first == nullptr || second == nullptr || next->part != node.part ||
      first->y.rank() != second->y.rank() || conflict(node, *next)) {
    return false;
  }
  for (int axis = 0; axis < first->y.rank(); ++axis) {
    const auto from = continued(leaf(first->formula), leaf(second->formula), axis);
    const auto to = continued(first->y, second->y, axis);
    if (!from || !to) continue;
    program.edit(*next, assign(*to, *from));
    program.erase(node);
    return true;
  }
  return false;
}

// What x is a concatenation of by the time of `reader`, down to parts that are none. Each holds one
// value all along. Just x, if it is none itself.
std::vector<Tensor> channel_parts(const Program& program, const Tensor& x, const Node& reader) {
  std::vector<Tensor> parts;
  int64_t channels = 0;
  for (const Node* copier : program.is_external(x) ? Nodes() : program.writers(x)) {
    const Assignment* copy = plain_copy(copier);
    if (copy == nullptr || copy->y.rank() != x.rank() || copier->position > reader.position ||
        channels + copy->y.sizes[1] > x.sizes[1] ||
        copy->y != x.slice(1, channels, copy->y.sizes[1])) {
      return {x};
    }
    const Tensor& part = leaf(copy->formula);
    if (program.is_external(part) || part.count() == 0 ||
        program.writers(part).back()->position >= copier->position)
      return {x};
    std::ranges::copy(channel_parts(program, part, *copier), std::back_inserter(parts));
    channels += part.sizes[1];
  }
  return channels == x.sizes[1] ? parts : std::vector{x};
}

// The node that takes the statistics of x before `next` runs. It is added if there is none.
Moments moments_before(Program& program, const Tensor& x, const Node& next) {
  for (const Node* reader : program.readers(x)) {
    const auto* moments = reader->as<Moments>();
    if (moments != nullptr && moments->x == x && reader->position < next.position &&
        reader->position > program.writers(x).back()->position &&
        program.writer(moments->mean) == reader && program.writer(moments->variance) == reader) {
      return *moments;
    }
  }
  const auto vector = [&] { return Tensor::packed(DataType::f32, {x.sizes[1]}); };
  Moments moments{x, vector(), vector()};
  program.insert(&next, node_for(next, moments));
  return moments;
}

}  // namespace

// A plain copy, as into one slice of a concatenation, goes away if its source is written straight
// to where the copy would put it.
bool write_copy_in_place(Program& program, Node& node) {
  const Assignment* copy = plain_copy(&node);
  if (copy == nullptr) return false;
  const Tensor from = leaf(copy->formula);
  const Tensor to = copy->y;
  if (from.buffer == to.buffer || !program.is_private(from) || program.is_external(to) ||
      overlaps_itself(from)) {
    return false;
  }
  // The destination must hold this one value all along, and the source must be final by now.
  for (const Node* other : program.writers(to)) {
    for (const Operand& operand : other->operands) {
      if (other != &node && operand.access != Access::read && may_overlap(operand.tensor, to))
        return false;
    }
  }
  Nodes users = program.writers(from);
  if (users.empty() || users.back()->position > node.position) return false;
  for (Node* reader : program.readers(from)) {
    if (reader != &node && std::ranges::find(users, reader) == users.end()) users.push_back(reader);
  }

  std::vector<Problem> moved;
  double gain = program.estimate(node).seconds;
  for (Node* user : users) {
    bool possible = user->as<Call>() == nullptr;  // its function has the old tensor's name
    moved.push_back(map_operands(user->problem, [&](const Tensor& tensor, Access /*access*/) {
      if (tensor.buffer != from.buffer) return tensor;
      const std::optional<Tensor> view = moved_view(tensor, from, to);
      possible = possible && view;
      return view.value_or(tensor);
    }));
    if (!possible) return false;
    // No engine minds a mere shift.
    if (to.strides == from.strides && to.alignment() >= from.alignment() && !touches(*user, to))
      continue;
    const std::optional<double> seconds = program.seconds(moved.back(), {});
    if (!seconds) return false;
    gain += program.estimate(*user).seconds - *seconds;
  }
  if (gain < 0) return false;
  for (size_t i = 0; i < users.size(); ++i) program.edit(*users[i], moved[i]);
  users[0]->fusions.push_back("the copy that " + node.labels[0] + " would make");
  program.erase(node);
  return true;
}

bool remove_copy(Program& program, Node& node) {
  return join_next_copy(program, node) || write_copy_in_place(program, node);
}

// The statistics of a concatenation of channels are those of its parts, each taken once.
bool take_moments_of_parts(Program& program, Node& node) {
  if (node.as<Moments>() == nullptr) return false;
  const Moments whole = *node.as<Moments>();
  const std::vector<Tensor> parts = channel_parts(program, whole.x, node);
  if (parts.size() < 2) return false;

  std::vector<Moments> each;
  each.reserve(parts.size());
  for (const Tensor& part : parts) each.push_back(moments_before(program, part, node));
  for (const auto statistic : {&Moments::mean, &Moments::variance}) {
    int64_t first = 0;
    for (const Moments& part : each) {
      const int64_t count = part.mean.count();
      const Tensor place = (whole.*statistic).slice(0, first, count);
      program.insert(&node, node_for(node, assign(place, part.*statistic)));
      first += count;
    }
  }
  program.erase(node);
  return true;
}

}  // namespace cortado
