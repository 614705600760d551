// Builds a whole pass from its parts. All that does not depend on the step before is a few large
// matrix products and sums a layer, so an engine supplies only the recurrence.
#pragma once

#include "ops/rnn/shape.hpp"
#include "ops/rnn/sweep.hpp"

namespace cortado::rnn {

// Runs all directions of one layer. Forward, `saved` holds w x in the gates' slots, and it finishes
// `saved`, the layer's output and the final states. Backward, it makes dgates, dh0 and dc0.
using Recurrence = std::function<Candidate(int layer)>;

// The products and sums take no more workspace than the limit.
Candidate stack(const RnnForward& p, const Device& device, const Recurrence& recurrence,
                size_t workspace_limit = SIZE_MAX);
Candidate stack(const RnnBackward& p, const Device& device, const Recurrence& recurrence,
                size_t workspace_limit = SIZE_MAX);

// Does what lies between two products by u, for one sweep, and keeps the states in h_to and c_to.
// It is called with each step in the order of the pass, and with -1 before the first step forward
// or after the last step backward, where it only moves the states.
using Gates = void (*)(const Sweep& sweep, int step, Stream& stream);

// An engine for any problem, in which each step is a matrix product and a call of `gates`.
Offer offer_by_steps(const RnnForward& p, const Device& device, Gates gates);
Offer offer_by_steps(const RnnBackward& p, const Device& device, Gates gates);

}  // namespace cortado::rnn
