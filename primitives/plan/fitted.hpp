// The numbers of a cost model that come from measurement. apps/benchmarks/fit_costs.py finds them
// in the sources by this call, and fits them to the times of a card.
#pragma once

#include <string_view>

namespace cortado {

// `value`, unless the environment tries another: CORTADO_FITTED="gemm.padding=0.4 halo.storing=1".
double fitted(std::string_view name, double value);

}  // namespace cortado
