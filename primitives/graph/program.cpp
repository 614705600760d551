#include "graph/program.hpp"

#include <algorithm>
#include <ranges>

#include "cortado/require.hpp"
#include "graph/credits.hpp"
#include "plan/choice.hpp"
#include "runtime/overlap.hpp"

namespace cortado {
namespace {

// Cost models of different operations disagree by this much, so a fusion gets the benefit of it.
constexpr double kEstimateNoise = 1.1;

template <class Range, class Value>
bool contains(const Range& range, const Value& value) {
  return std::ranges::find(range, value) != range.end();
}

void add_once(std::vector<std::string>& list, const std::string& item) {
  if (!contains(list, item)) list.push_back(item);
}

bool conflicts_with_any(const Node& node, const Nodes& others) {
  return std::ranges::any_of(others, [&](const Node* other) { return conflict(node, *other); });
}

template <class Range>
Nodes in_order(const Range& range) {
  Nodes nodes(range.begin(), range.end());
  std::ranges::sort(nodes, {}, &Node::position);
  return nodes;
}

}  // namespace

bool conflict(const Node& a, const Node& b) {
  for (const Operand& first : a.operands) {
    for (const Operand& second : b.operands) {
      const bool written = first.access != Access::read || second.access != Access::read;
      if (written && may_overlap(first.tensor, second.tensor)) return true;
    }
  }
  return false;
}

Node node_for(const Node& whole, Problem problem) {
  Node node(std::move(problem));
  node.labels = whole.labels;
  node.part = whole.part;
  return node;
}

void credit(Node& to, const Node& from, const std::string& what) {
  for (const std::string& label : from.labels) add_once(to.labels, label);
  for (const std::string& earlier : from.fusions) add_once(to.fusions, earlier);
  add_once(to.fusions, what);
}

Program::Program(const Graph& graph, Device device, const GraphOptions& options)
    : graph_(graph), device_(std::move(device)), options_(options) {
  Nodes nodes;
  for (const Graph::Entry& recorded : graph.nodes()) {
    Node node(recorded.problem);
    node.labels = {recorded.label};
    node.part = recorded.part;
    for (const auto& [name, tensor, access] : node.operands) {
      if (access == Access::write || is_external(tensor) || tensor.count() == 0) continue;
      if (!uses(tensor).writers.empty()) continue;
      fail("{}{}{} reads {}, {}, which nothing has written; declare it external or write it first",
           recorded.label, recorded.label.empty() ? "" : ": ", node.problem.name(), name,
           to_string(tensor));
    }
    nodes.push_back(&adopt(std::move(node)));
  }
  put_before(order_.end(), nodes);
  mark_frozen_nodes();
}

Program::Program(const Program& other)
    : graph_(other.graph_),
      device_(other.device_),
      options_(other.options_),
      made_external_(other.made_external_) {
  Nodes nodes = other.nodes();
  for (Node*& node : nodes) node = &adopt(*node);
  put_before(order_.end(), nodes);
}

const Program::Uses& Program::uses(const Tensor& tensor) const {
  static const Uses kNone;
  const auto found = uses_.find(tensor.buffer);
  return found == uses_.end() ? kNone : found->second;
}

bool Program::is_frozen(const Tensor& tensor) const {
  const auto& all = uses(tensor).writers;
  if (is_external(tensor)) return graph_.is_frozen(tensor) && all.empty();
  return all.size() == 1 && (*all.begin())->frozen;
}

bool Program::is_frozen(const Node& node, const std::unordered_set<uint64_t>& also) const {
  bool reads = false;
  for (const auto& [name, tensor, access] : node.operands) {
    reads |= access == Access::read;
    if (access == Access::read ? !is_frozen(tensor) && !also.contains(tensor.buffer)
                               : access == Access::update || !is_private(tensor)) {
      return false;
    }
  }
  return reads && node.as<Call>() == nullptr;
}

void Program::mark_frozen_nodes() {
  for (Node* node : order_) node->frozen = false;
  for (Node* node : order_) {
    node->frozen =
        is_frozen(*node) && std::ranges::all_of(node->operands, [&](const Operand& operand) {
          return operand.access == Access::read || uses(operand.tensor).writers.size() == 1;
        });
  }
}

Nodes Program::readers(const Tensor& tensor) const { return in_order(uses(tensor).readers); }
Nodes Program::writers(const Tensor& tensor) const { return in_order(uses(tensor).writers); }

Node* Program::writer(const Tensor& tensor) const {
  if (!tensor || is_external(tensor)) return nullptr;
  const auto& all = uses(tensor).writers;
  if (all.size() != 1) return nullptr;
  Node* only = *all.begin();
  for (const Operand& operand : only->operands) {
    if (operand.tensor == tensor && operand.access == Access::write) return only;
  }
  return nullptr;
}

bool Program::read_only_by(const Tensor& tensor, const Nodes& nodes) const {
  if (!is_private(tensor)) return false;
  for (Node* reader : uses(tensor).readers) {
    if (!contains(nodes, reader)) return false;
    for (const Operand& operand : reader->operands) {
      if (operand.tensor.buffer == tensor.buffer && operand.tensor != tensor) return false;
    }
  }
  return true;
}

Node* Program::only_reader(const Tensor& tensor) const {
  if (writer(tensor) == nullptr) return nullptr;
  const auto& all = uses(tensor).readers;
  return all.size() == 1 && read_only_by(tensor, {*all.begin()}) ? *all.begin() : nullptr;
}

bool Program::can_meet(const Node& a, const Node& b) const {
  // Far enough for a layer's whole backward pass. It keeps planning in step with the net's size.
  constexpr int kFarthest = 48;
  const auto [first, last] =
      std::minmax({&a, &b}, [](auto x, auto y) { return x->position < y->position; });
  if (first == last || a.part != b.part) return false;
  Nodes between;
  for (auto place = std::next(first->place); *place != last; ++place) {
    if (std::ssize(between) == kFarthest) return false;
    between.push_back(*place);
  }
  Nodes after;
  for (Node* node : between) {
    if (conflict(*node, *first) || conflicts_with_any(*node, after)) after.push_back(node);
  }
  return !conflicts_with_any(*last, after);
}

bool Program::inputs_last_until(const Node& node, const Node& later) const {
  for (const auto& [name, tensor, access] : node.operands) {
    if (access != Access::read) continue;
    // Between two parts the caller may change its own memory.
    if (is_external(tensor) && !graph_.is_kept(tensor) && later.part != node.part) return false;
    for (const Node* writer : uses(tensor).writers) {
      if (writer->position < node.position || writer->position > later.position) continue;
      for (const Operand& operand : writer->operands) {
        if (operand.access != Access::read && may_overlap(operand.tensor, tensor)) return false;
      }
    }
  }
  return true;
}

std::optional<double> Program::seconds(const Problem& problem, const Labels& labels) const {
  try {
    const Choice choice = estimate(problem, labels);
    return choice.declined.empty() ? std::optional(choice.seconds) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

const std::string& Program::preferred_engine(const Labels& labels) const {
  for (const std::string& label : labels) {
    if (options_.engines.contains(label)) return options_.engines.at(label);
  }
  return options_.plan.engine;
}

PlanOptions Program::plan_options(const Problem& problem, const Labels& labels) const {
  PlanOptions plan = options_.plan;
  plan.engine = preferred_engine(labels);
  if (!plan.engine.empty()) {
    const std::vector<Choice> choices = list_choices(problem, device_, plan);
    if (choices.empty() || !choices[0].declined.empty()) plan.engine.clear();
  }
  return plan;
}

Choice Program::estimate(const Problem& problem, const Labels& labels) const {
  const std::vector<Choice> choices = list_choices(problem, device_, plan_options(problem, labels));
  if (choices.empty() || choices[0].declined == kOnlyByName) {
    return {.declined = "it has no engine for this device"};
  }
  return choices[0];
}

const Choice& Program::estimate(Node& node) const {
  if (!node.estimate) node.estimate = estimate(node.problem, node.labels);
  return *node.estimate;
}

bool Program::note_if_frozen(const Node& node, std::unordered_set<uint64_t>& results) const {
  if (!is_frozen(node, results)) return false;
  for (const Operand& operand : node.operands) {
    if (operand.access != Access::read) results.insert(operand.tensor.buffer);
  }
  return true;
}

std::string Program::objection(const Nodes& nodes, const std::vector<Problem>& problems) const {
  Labels labels;
  for (const Node* node : nodes)
    labels.insert(labels.end(), node->labels.begin(), node->labels.end());
  const std::string& preferred = preferred_engine(labels);
  const auto is_preferred = [&](const Choice& choice) {
    return preferred == choice.engine || preferred == choice.name();
  };
  double apart = 0;
  bool preferred_apart = false;
  for (Node* node : nodes) {
    if (node->part != nodes[0]->part) return "they are in different parts";
    if (!node->frozen) apart += estimate(*node).seconds;
    preferred_apart |= is_preferred(estimate(*node));
  }
  double fused = 0;
  bool preferred_fused = false;
  std::unordered_set<uint64_t> frozen;
  for (const Problem& problem : problems) {
    try {
      const Choice choice = estimate(problem, labels);
      if (!choice.declined.empty()) return choice.declined;
      if (!note_if_frozen(Node(problem), frozen)) fused += choice.seconds;
      preferred_fused |= is_preferred(choice);
    } catch (const Error& error) {
      return error.what();  // valid parts can make an invalid whole: too many inputs, say
    }
  }
  if (preferred_apart && !preferred_fused) return preferred + " cannot run the whole";
  if (fused <= kEstimateNoise * apart) return "";
  return fmt::format("it would take {:.1f} us, against {:.1f} us apart", fused * 1e6, apart * 1e6);
}

std::optional<Program::Span> Program::make_room(const Nodes& nodes,
                                                const std::vector<Problem>& problems,
                                                const std::string& what) const {
  const auto refuse = [&](const std::string& why) {
    add_once(nodes[0]->refusals, what + ": " + why);
    return std::nullopt;
  };
  // Of the other nodes in the span, those that must follow a replaced one go after the new nodes,
  // and the rest before.
  const Nodes sorted = in_order(nodes);
  const auto first = sorted.front()->place;
  const auto end = std::next(sorted.back()->place);
  Nodes passed;
  Nodes before;
  Nodes after;
  for (Node* node : std::ranges::subrange(first, end)) {
    if (contains(nodes, node)) {
      if (conflicts_with_any(*node, after)) return refuse("other work must run between them");
      passed.push_back(node);
    } else {
      const bool follows = conflicts_with_any(*node, passed) || conflicts_with_any(*node, after);
      (follows ? after : before).push_back(node);
    }
  }
  if (const std::string why = objection(nodes, problems); !why.empty()) return refuse(why);
  return Span{first, end, before, after};
}

bool Program::replace(const Nodes& nodes, const std::vector<Problem>& problems,
                      const std::string& what) {
  std::optional<Span> room = make_room(nodes, problems, what);
  if (!room) return false;
  auto& [first, end, before, after] = *room;
  std::unordered_set<uint64_t> frozen;
  std::vector<Node> fresh(problems.begin(), problems.end());
  const std::vector<Nodes> credits = share_credit(nodes, fresh);
  for (size_t i = 0; i < fresh.size(); ++i) {
    Node& fused = fresh[i];
    fused.frozen = note_if_frozen(fused, frozen);
    fused.part = nodes[0]->part;
    for (const Node* node : credits[i]) {
      for (const std::string& label : node->labels) add_once(fused.labels, label);
      for (const std::string& earlier : node->fusions) add_once(fused.fusions, earlier);
    }
    add_once(fused.fusions, what);
    before.push_back(&adopt(std::move(fused)));
  }
  for (Node* node : nodes) {
    index(*node, false);
    node->position = -1;
  }
  before.insert(before.end(), after.begin(), after.end());
  put_before(order_.erase(first, end), before);
  return true;
}

void Program::edit(Node& node, const Problem& problem) {
  index(node, false);
  node.problem = problem;
  node.operands = problem.operands();
  node.estimate.reset();
  index(node, true);
}

void Program::put_in_order(Node& first, Node& second) {
  if (first.position < second.position) return;
  Nodes moved = {&second};
  for (Node* node : std::ranges::subrange(std::next(second.place), first.place)) {
    if (conflicts_with_any(*node, moved)) moved.push_back(node);
  }
  for (const Node* node : moved) order_.erase(node->place);
  put_before(std::next(first.place), moved);
}

void Program::erase(Node& node) {
  index(node, false);
  order_.erase(node.place);
  node.position = -1;
}

Node& Program::insert(const Node* next, Node node) {
  Node& added = adopt(std::move(node));
  put_before(next == nullptr ? order_.end() : next->place, {&added});
  return added;
}

void Program::drop_dead_nodes() {
  std::unordered_set<uint64_t> needed;
  for (Node* each : Nodes(order_.rbegin(), order_.rend())) {
    Node& node = *each;
    bool writes = false;
    bool wanted = false;
    for (const auto& [name, tensor, access] : node.operands) {
      if (access == Access::read) continue;
      writes = true;
      wanted |= !is_private(tensor) || needed.contains(tensor.buffer);
    }
    if (writes && !wanted) {  // a Call with no outputs is there for its side effects
      erase(node);
      continue;
    }
    for (const Operand& operand : node.operands) {
      if (operand.access != Access::write) needed.insert(operand.tensor.buffer);
    }
  }
}

Node& Program::adopt(Node node) {
  Node& stored = *storage_.emplace_back(std::make_unique<Node>(std::move(node)));
  index(stored, true);
  return stored;
}

void Program::index(Node& node, bool present) {
  const auto note = [&](std::unordered_set<Node*>& set) {
    if (present) {
      set.insert(&node);
    } else {
      set.erase(&node);
    }
  };
  for (const Operand& operand : node.operands) {
    Uses& uses = uses_[operand.tensor.buffer];
    if (operand.access != Access::write) note(uses.readers);
    if (operand.access != Access::read) note(uses.writers);
  }
}

// Spreads the new positions over the gap, which takes in its neighbours until it is roomy enough.
// Asking more room of a longer run keeps such renumbering rare.
void Program::put_before(Place next, const Nodes& nodes) {
  for (Node* node : nodes) node->place = order_.insert(next, node);
  auto first = nodes.empty() ? next : nodes[0]->place;
  for (int64_t count = std::ssize(nodes);;) {
    int64_t position = first == order_.begin() ? 0 : (*std::prev(first))->position;
    const int64_t end = next == order_.end() ? INT64_MAX : (*next)->position;
    if (const int64_t step = (end - position) / (count + 1); step > count) {
      for (Node* node : std::ranges::subrange(first, next)) node->position = position += step;
      return;
    }
    if (first != order_.begin()) --first, ++count;
    if (next != order_.end()) ++next, ++count;
  }
}

}  // namespace cortado
