#include "cortado/plan.hpp"

#include "cortado/require.hpp"
#include "plan/choice.hpp"
#include "plan/in_place.hpp"
#include "plan/operation.hpp"
#include "plan/trace.hpp"
#include "runtime/backend.hpp"

namespace cortado {

struct Plan::State {
  Problem problem;
  std::vector<Operand> operands;
  Device device;
  Choice choice;
  Kernel kernel;  // empty for a described device
};

Plan::Plan(const Problem& problem, const Device& device, const PlanOptions& options) {
  Option option = choose(problem, device, options);
  Kernel kernel;
  if (device.index >= 0) {
    const DeviceScope scope(device);
    kernel = option.build();
  }
  state_ = std::make_shared<State>(
      State{problem, problem.operands(), device, std::move(option.choice), std::move(kernel)});
}

const Problem& Plan::problem() const { return state_->problem; }
const Choice& Plan::choice() const { return state_->choice; }

void Plan::run(const Bindings& bindings, void* workspace, Stream& stream) const {
  const auto& [problem, operands, device, choice, kernel] = *state_;
  const std::string& name = problem.operation().name;
  require(stream.device().kind == device.kind && stream.device().index == device.index,
          "{}: the plan is for {}, but the stream is on {}", name, device.name,
          stream.device().name);
  for (const Operand& operand : operands) {
    require(bindings.contains(operand.tensor), "{}: {} has no address; bind it", name,
            operand.name);
  }
  require_outputs_apart(problem, operands, &bindings);
  if (choice.workspace_bytes > 0) {
    require(workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % kMemoryAlignment == 0,
            "{}: the plan needs {} bytes of workspace aligned to {}, but was given the address {}",
            name, choice.workspace_bytes, kMemoryAlignment, workspace);
  }
  trace_call(problem, choice);
  const ProfilerRange range(name);
  const DeviceScope scope(device);
  kernel({bindings, workspace, stream});
}

}  // namespace cortado
