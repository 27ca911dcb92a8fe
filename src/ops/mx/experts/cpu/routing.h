// Assigns the rows of the experts' products to the tokens' slots, on the CPU.
#pragma once

#include "cpu/call.h"
#include "ops/mx/experts/experts.h"

namespace tilewright::mx::on_cpu {

/// Each slot whose expert is among those that the caller holds gets a row. Rows are sorted by
/// expert, and then by slot. The constructor throws an IndexError for an index out of range.
struct Routing {
  static constexpr int64_t elsewhere = -1;

  Routing(const char* op, cpu::Call& call, const TensorView& index, const ExpertsShape& shape);

  int64_t rows() const { return offsets.back(); }

  std::vector<int64_t> offsets;  ///< Expert e has rows offsets[e] to offsets[e + 1] - 1.
  int64_t* row_of_slot;          ///< [tokens, slots]; `elsewhere` if the expert is not held.
  int64_t* slot_of_row;
  int64_t* token_of_row;
};

}  // namespace tilewright::mx::on_cpu
