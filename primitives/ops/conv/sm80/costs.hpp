// How many blocks of the sm80 engine share a multiprocessor, and how long their work takes.
#pragma once

#include <string>

#include "ops/conv/fused_task.hpp"
#include "ops/conv/sm80/parameters.cuh"

namespace cortado::conv::sm80 {

// A shape on a card: as many blocks as a multiprocessor can hold, and then as many stages.
struct Occupancy {
  Occupancy(const Shape& shape, const Device& device);

  Shape shape;
  int stages = 2;
  int resident;

  size_t shared_bytes() const { return stages * shape.stage_bytes(); }
  std::string name() const;
};

// One launch.
struct Work {
  double tiles;       // in all
  double blocks;      // which share those
  double mean_steps;  // of a tile
  double most_steps;
  double bytes;       // to and from device memory
  int source_access;  // as in Product
  int plain_access;
  bool in_rows = true;
};

double estimate_seconds(const FusedTask& task, const Occupancy& occupancy, const Work& work,
                        const Device& device);

}  // namespace cortado::conv::sm80
