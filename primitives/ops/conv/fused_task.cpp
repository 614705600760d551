#include "ops/conv/fused_task.hpp"

namespace cortado {
namespace {

template <class P>
ConvTask with_formulas(const P& p) {
  ConvTask task(p.conv);
  task.formulas = p.formulas;
  return task;
}

}  // namespace

FusedTask::FusedTask(const FusedConvForward& p)
    : ConvTask(with_formulas(p)),
      mask(p.mask),
      mean(p.mean),
      variance(p.variance),
      second(p.second),
      addend_scale(p.addend_scale) {}

FusedTask::FusedTask(const FusedConvBackwardData& p)
    : ConvTask(with_formulas(p)),
      mask(p.mask),
      mean(p.mean),
      variance(p.variance),
      norm_x(p.x),
      dscale(p.dscale),
      dshift(p.dshift),
      epsilon(p.epsilon),
      second(p.second) {}

FusedTask::FusedTask(const FusedConvBackwardFilter& p)
    : ConvTask(with_formulas(p)), dshift(p.dshift) {}

FusedTask::FusedTask(const NormalizingConvBackwardFilter& p)
    : ConvTask(p.gradient().conv),
      mask(p.norm.mask),
      norm_x(p.norm.x),
      dshift(p.dshift),
      norm(p.norm) {}

double FusedTask::bytes() const {
  const int64_t elements = (norm_x ? norm_x.count() : 0) - (x == y ? x.count() : 0) +
                           (second.source ? second.source.count() + second.w.count() : 0);
  return ConvTask::bytes() + static_cast<double>(elements) * static_cast<double>(size_of(x.type)) +
         static_cast<double>(mask ? mask.count() : 0);
}

}  // namespace cortado
