// Allocates and frees the temporary memory of one call.
#include "core/scratch.h"

#include <new>

namespace tilewright {

Scratch::~Scratch() {
  for (const Block& block : blocks_) resource_.deallocate(block.address, block.bytes, alignment);
}

void* Scratch::take_bytes(int64_t count, int64_t repeats, int64_t size) {
  int64_t total = 0;
  if (__builtin_mul_overflow(count, repeats, &total) ||
      __builtin_mul_overflow(total, size, &total)) {
    throw std::bad_alloc();
  }
  if (total == 0) return nullptr;
  const auto bytes = static_cast<std::size_t>(total);
  // Reserve first: if emplace_back threw after the allocation, the block would leak.
  if (blocks_.size() == blocks_.capacity()) blocks_.reserve(blocks_.size() + 8);
  return blocks_.emplace_back(Block{resource_.allocate(bytes, alignment), bytes}).address;
}

}  // namespace tilewright
