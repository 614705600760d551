// Record problems in the order that they should seem to run, compile once, run many times.
// Compiling fuses operations, picks engines and packs every intermediate tensor into one arena; on
// a GPU the result is replayed as a CUDA graph. Every valid graph runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cortado/expression.hpp"
#include "cortado/plan.hpp"

namespace cortado {

// A node that runs the caller's own function, with the addresses of its tensors in `Bindings`.
struct Call {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  // On a GPU it is called once, under capture, and may only queue work on the stream.
  std::function<void(const Bindings&, Stream&)> function;

  static const Operation& operation();
};

// A buffer is virtual unless declared external: it lives in the arena from its first write to its
// last read, or nowhere if fusion removes it. Work that reaches no external or kept buffer is
// dropped. Buffers that are written once fuse best.
class Graph {
 public:
  struct Entry {
    Problem problem;
    std::string label;
    int part = 0;
  };

  // The tensor's buffer is the caller's memory, bound at each run: parameters, inputs, results.
  void external(const Tensor& tensor);
  // External, and seldom changed: weights, for inference. What depends on such buffers alone is
  // computed by the first run and stays in the arena; see Executable::refresh(). A buffer that the
  // graph writes is merely external.
  void freeze(const Tensor& tensor);
  // The tensor's buffer keeps its value to the end of the run, for Executable::address(). For an
  // external one this is a promise not to change it between parts, which lets more be fused.
  void keep(const Tensor& tensor);

  // Names the nodes added from now on, in errors and reports. A framework gives the layer's name.
  void set_label(std::string label) { label_ = std::move(label); }
  // Throws if the problem is invalid.
  void add(Problem problem);
  // Starts a new part. Parts share one arena and run in order, but each can be launched on its own:
  // forward and backward apart, say. Nothing is fused across a cut.
  void cut() { ++part_; }

  // Adds `y = formula` and returns y: a new tensor with the formula's sizes, and the axis order and
  // (unless one is given) the type of the first of its largest tensors.
  Tensor evaluate(const Expression& formula, DataType type = DataType::none);
  // A view if the strides allow one, else a packed copy.
  Tensor reshape(const Tensor& x, const Dims& sizes);

  const std::vector<Entry>& nodes() const { return nodes_; }
  int parts() const { return part_ + 1; }
  bool is_external(const Tensor& tensor) const;
  bool is_frozen(const Tensor& tensor) const;
  bool is_kept(const Tensor& tensor) const;

 private:
  std::vector<Entry> nodes_;
  std::vector<uint64_t> external_;
  std::vector<uint64_t> frozen_;
  std::vector<uint64_t> kept_;
  std::string label_;
  int part_ = 0;
};

struct GraphOptions {
  // `plan.engine` is a preference here: a node that it cannot run takes the usual choice.
  PlanOptions plan;
  // By label: what the nodes of that label prefer, in place of `plan.engine`.
  std::map<std::string, std::string> engines;
  bool fuse = true;
  bool reuse_memory = true;
  // Work off the critical path, such as weight gradients, runs beside it where that is faster.
  bool overlap = true;
  // If the arena would be larger, activations are dropped and recomputed as far as needed. If even
  // that is too large, Executable::arena_bytes() gives the least that was found.
  size_t arena_limit = SIZE_MAX;
  // With no need to, a GPU still recomputes what is nearly free, until the arena is a quarter under
  // what keeping every layer's result would take.
  bool recompute = true;
};

// One launch of a compiled graph.
struct Step {
  Problem problem;
  Choice choice;
  std::vector<std::string> labels;  // of the nodes that it stands for; the main one first
  std::vector<std::string> notes;   // what was fused, and why more was not
  int part = 0;
  bool beside = false;      // runs on the second stream
  bool recomputed = false;  // repeats an earlier step to save memory
};

// Where one buffer sits in the arena, and from which step to which.
struct Placement {
  std::string label;
  size_t offset = 0;
  size_t bytes = 0;
  int first_step = 0;
  int last_step = 0;
};

class Executable {
 public:
  // Allocates no tensor memory, and `device` may be a described one. Throws if a virtual tensor is
  // read before it is written.
  Executable(const Graph& graph, const Device& device, const GraphOptions& options = {});
  Executable(Executable&&) noexcept;
  Executable& operator=(Executable&&) noexcept;
  ~Executable();

  const std::vector<Step>& steps() const;
  // The work on frozen tensors. It is no part of steps().
  const std::vector<Step>& preparations() const;
  const std::vector<Placement>& placements() const;
  size_t arena_bytes() const;

  // Gives the external buffers and the arena (aligned to 256 bytes) their addresses. Executables
  // that never run at once may share an arena. Binding again discards the captured CUDA graphs.
  void bind(const Bindings& externals, void* arena);
  // The address of an external or kept tensor.
  void* address(const Tensor& tensor) const;

  // Has the next run from the first part repeat the preparations. Call it when a frozen tensor has
  // changed, or something else has used the arena. bind() implies it.
  void refresh();
  // Queues every part, or one.
  void run(Stream& stream);
  void run(Stream& stream, int part);
  // For a caller whose memory moves from one run to the next, and in place of bind() and run():
  // queues one part at these addresses. Only the part's own externals need one. With `may_capture`,
  // addresses that keep coming back get a CUDA graph; it must be false if `stream` is being
  // captured itself. Runs with different arenas may overlap on different streams.
  void run_at(const Bindings& externals, void* arena, Stream& stream, int part, bool may_capture);
  // Compiles the steps' kernels, which the first bind() or run_at() does otherwise.
  void build();
  // For work that starts while a run goes on, such as sending gradients. Later runs signal when
  // they have passed each of these steps.
  void mark(const std::vector<int>& steps);
  // The executable's one stream for such work, which has the priority of its own steps. What is
  // queued on it from now on waits until the last queued run has passed this marked step.
  Stream& stream_after(int step);
  // Runs every step once, one after another, waits, and returns the seconds that each took.
  std::vector<double> time_steps(Stream& stream);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cortado
