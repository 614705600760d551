// The references and engines of recurrent layers.
#pragma once

#include "cortado/rnn.hpp"
#include "plan/engine.hpp"
#include "plan/reference.hpp"

namespace cortado::rnn {

void forward_reference(const RnnForward& p, Values& values);
void backward_reference(const RnnBackward& p, Values& values);

Offer cpu_forward(const RnnForward& p, const Device& device);
Offer cpu_backward(const RnnBackward& p, const Device& device);
Offer general_forward(const RnnForward& p, const Device& device);
Offer general_backward(const RnnBackward& p, const Device& device);
Offer persistent_forward(const RnnForward& p, const Device& device);
Offer persistent_backward(const RnnBackward& p, const Device& device);

}  // namespace cortado::rnn
