// What the definitions of the pooling operations share.
#pragma once

#include "cortado/pool.hpp"
#include "plan/operation.hpp"

namespace cortado::pool {

// The geometry with a value for each spatial axis in every list. Throws if it does not suit x.
PoolGeometry complete(const Dims& x, PoolGeometry geometry);

void geometry_fields(PoolGeometry& geometry, Fields& fields);

}  // namespace cortado::pool
