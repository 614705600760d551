// Runs a LoopNest on the CPU a block at a time: each instruction is one vector loop over a block
// that stays in the first-level cache.
#pragma once

#include <vector>

#include "formula/loop_nest.hpp"
#include "plan/engine.hpp"

namespace cortado::pointwise {

// Cuts a nest's loops into blocks. A block spans part of the vector loop (its columns) and, if
// that is short, several steps of one other loop (its rows). Blocks are numbered so that those of
// one Reduce output are consecutive.
struct Blocking {
  static constexpr int64_t kElements = 512;

  int row_loop;
  int column_loop;
  Dims extents;  // of a whole block, in each loop
  Dims counts;   // of blocks, in each loop

  explicit Blocking(const LoopNest& nest);

  int64_t blocks() const { return product(counts); }
};

// One thread's registers.
class Evaluator {
 public:
  Evaluator(const LoopNest& nest, const Blocking& blocking, const Arguments& arguments);

  void move_to(int64_t block);
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  // The address of the block's first element in a cursor's tensor.
  void* address(int cursor) const;

  // The block's values of the first formula, row after row.
  const float* evaluate();
  // Evaluates the block and writes every output.
  void assign();

 private:
  void run(float* last_target);
  const float* load(int instruction, float* target);
  bool is_consecutive(const Cursor& cursor) const;

  const LoopNest& nest_;
  const Blocking& blocking_;
  std::vector<void*> bases_;  // by cursor
  Dims offsets_;              // by cursor
  int64_t rows_ = 0;
  int64_t columns_ = 0;

  struct Register {
    std::vector<float> storage;
    const float* values = nullptr;  // the storage, or a tensor's own memory
    uint64_t random_origin = 0;
    // The block that was last loaded, which a broadcast operand needs again and again.
    int64_t offset = -1, rows = 0, columns = 0;
  };
  std::vector<Register> registers_;  // by instruction
};

}  // namespace cortado::pointwise
