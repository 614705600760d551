// Which of a problem's operands may share memory, and the refusal of the rest.
#pragma once

#include "cortado/problem.hpp"

namespace cortado {

// True if the operation can write `output` over `input`, and the two lay out their elements alike.
// They must also start at one address. This is the table "Working in place" of
// docs/reference/operations.md.
bool works_in_place(const Problem& problem, const Operand& output, const Operand& input);

// Throws if an output is sure to share bytes with another operand and does not work in place.
// Views with gaps may interleave, so they are refused only if they start together. With no bindings
// it looks at the views of each buffer.
void require_outputs_apart(const Problem& problem, const std::vector<Operand>& operands,
                           const Bindings* bindings = nullptr);

}  // namespace cortado
