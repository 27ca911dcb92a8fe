// Which rows meet which expert. An index out of range throws an IndexError.
#pragma once

#include "cpu/call.h"
#include "ops/mx/experts/experts.h"

namespace tilewright::mx::on_cpu {

/// Each slot whose expert is held gets a row. Rows go by expert, and then by slot.
struct Routing {
  static constexpr int64_t elsewhere = -1;

  Routing(const char* op, cpu::Call& call, const TensorView& index, const ExpertsShape& shape);

  int64_t rows() const { return offsets.back(); }

  std::vector<int64_t> offsets;
  int64_t* row_of_slot;  ///< [tokens, slots]; perhaps `elsewhere`.
  int64_t* slot_of_row;
  int64_t* token_of_row;
};

}  // namespace tilewright::mx::on_cpu
