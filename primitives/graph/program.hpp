// A graph while it is being compiled: a list of nodes that the passes inspect and rewrite.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "cortado/graph.hpp"

namespace cortado {

using Labels = std::vector<std::string>;

struct Node {
  explicit Node(Problem from) : problem(std::move(from)), operands(problem.operands()) {}

  Problem problem;
  std::vector<Operand> operands;
  Labels labels;
  std::vector<std::string> fusions;   // what was fused into it
  std::vector<std::string> refusals;  // what was not, and why
  int part = 0;
  // Grows along Program::nodes(), with gaps for new nodes; -1 once the node has been replaced.
  int64_t position = 0;
  std::list<Node*>::iterator place;  // the Program's own
  bool recomputed = false;
  // It is expected to become a preparation, and so to cost a run nothing. See passes/frozen.hpp.
  bool frozen = false;
  std::optional<Choice> estimate;  // see Program::estimate()

  template <class P>
  const P* as() const {
    return problem.as<P>();
  }
};

using Nodes = std::vector<Node*>;

// A new node for some of the work of `whole`, with its labels and in its part.
Node node_for(const Node& whole, Problem problem);

// What a buffer must hold for this view of it.
inline size_t buffer_bytes(const Tensor& view) {
  return view.offset * size_of(view.type) + view.bytes();
}

// Notes that `to` now does the work of `from` as well.
void credit(Node& to, const Node& from, const std::string& what);

// True if running the two in the other order, or at once, could change a result.
bool conflict(const Node& a, const Node& b);

class Program {
 public:
  // Throws if a virtual tensor is read before it is written.
  Program(const Graph& graph, Device device, const GraphOptions& options);
  Program(const Program& other);
  Program& operator=(const Program&) = delete;

  const Device& device() const { return device_; }
  const GraphOptions& options() const { return options_; }
  Nodes nodes() const { return {order_.begin(), order_.end()}; }

  // The next node, or null.
  Node* after(const Node& node) const {
    return std::next(node.place) == order_.end() ? nullptr : *std::next(node.place);
  }

  bool is_external(const Tensor& tensor) const {
    return graph_.is_external(tensor) || made_external_.contains(tensor.buffer);
  }
  // From now on the buffer's place is somebody else's business.
  void make_external(uint64_t buffer) { made_external_.insert(buffer); }
  // Neither external nor kept, so nobody can tell whether it was ever stored.
  bool is_private(const Tensor& tensor) const {
    return !is_external(tensor) && !graph_.is_kept(tensor);
  }
  // Whether the tensor is the same at every run: declared so, or written by frozen nodes alone.
  bool is_frozen(const Tensor& tensor) const;
  // Whether the node reads frozen tensors and no others, and writes private ones alone. `also` are
  // buffers to count as frozen.
  bool is_frozen(const Node& node, const std::unordered_set<uint64_t>& also = {}) const;
  // Sets Node::frozen exactly. Between two calls, replace() guesses it.
  void mark_frozen_nodes();

  // The nodes that read or write any part of the tensor's buffer, in order.
  Nodes readers(const Tensor& tensor) const;
  Nodes writers(const Tensor& tensor) const;
  // The node that writes exactly this view, if the buffer is virtual and nothing else writes it.
  Node* writer(const Tensor& tensor) const;
  // True if the tensor is private and only these nodes read its buffer, always through this view.
  bool read_only_by(const Tensor& tensor, const Nodes& nodes) const;
  // The one node for which read_only_by() holds, or null.
  Node* only_reader(const Tensor& tensor) const;

  // Whether the two lie close together, and nothing has to run between them.
  bool can_meet(const Node& a, const Node& b) const;
  // Whether what `node` reads holds the same values still when `later` runs.
  bool inputs_last_until(const Node& node, const Node& later) const;

  // The options to plan a problem with: the graph's, less an engine that cannot run it.
  PlanOptions plan_options(const Problem& problem, const Labels& labels) const;
  // The cost model's pick; `declined` is set if nothing can run the problem.
  Choice estimate(const Problem& problem, const Labels& labels = {}) const;
  const Choice& estimate(Node& node) const;

  // Puts the problems, one after another, in place of the nodes, moving other nodes aside as
  // needed. Changes nothing and returns false if no order allows that, no engine can run them or
  // they would be slower; the first node then notes why. `what` says what is being fused.
  bool replace(const Nodes& nodes, const std::vector<Problem>& problems, const std::string& what);
  bool can_replace(const Nodes& nodes, const std::vector<Problem>& problems,
                   const std::string& what) const {
    return make_room(nodes, problems, what).has_value();
  }
  // The problem's estimate; nothing if it is invalid or has no engine.
  std::optional<double> seconds(const Problem& problem, const Labels& labels) const;
  // Changes one node's problem, with none of those checks.
  void edit(Node& node, const Problem& problem);
  // Moves `second`, and what must follow it, behind `first`, if it is not. They can_meet().
  void put_in_order(Node& first, Node& second);
  void erase(Node& node);
  // Adds a node before `next`, or at the end if that is null.
  Node& insert(const Node* next, Node node);
  // Erases work that reaches no external or kept buffer.
  void drop_dead_nodes();

 private:
  struct Uses {
    std::unordered_set<Node*> readers;
    std::unordered_set<Node*> writers;
  };
  using Place = std::list<Node*>::iterator;

  // The places from the first replaced node to just past the last, and the other nodes among them.
  struct Span {
    Place first;
    Place end;
    Nodes before;
    Nodes after;
  };

  std::optional<Span> make_room(const Nodes& nodes, const std::vector<Problem>& problems,
                                const std::string& what) const;
  Node& adopt(Node node);
  void index(Node& node, bool present);
  const Uses& uses(const Tensor& tensor) const;
  void put_before(Place next, const Nodes& nodes);
  const std::string& preferred_engine(const Labels& labels) const;
  // For a row of new nodes: whether this one is frozen, given the `results` of those before it.
  bool note_if_frozen(const Node& node, std::unordered_set<uint64_t>& results) const;
  std::string objection(const Nodes& nodes, const std::vector<Problem>& problems) const;

  const Graph& graph_;
  Device device_;
  GraphOptions options_;
  std::vector<std::unique_ptr<Node>> storage_;  // replaced nodes too, so that pointers stay valid
  std::list<Node*> order_;
  std::unordered_map<uint64_t, Uses> uses_;  // by buffer
  std::unordered_set<uint64_t> made_external_;
};

}  // namespace cortado
