// Temporary memory that lasts until the end of a call.
#pragma once

#include <cstddef>
#include <memory_resource>
#include <vector>

#include "core/arithmetic.h"

namespace tilewright {

/// Owns the temporary memory of one call. Take all that the call needs before writing any output,
/// so that running out of memory leaves the output as it was.
class Scratch {
 public:
  static constexpr std::size_t alignment = 64;

  explicit Scratch(std::pmr::memory_resource& resource) : resource_(resource) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  /// Uninitialised room for `count` times `repeats` values.
  template <class T>
  T* take(int64_t count, int64_t repeats = 1) {
    return static_cast<T*>(take_bytes(count, repeats, bytes_of<T>));
  }

 private:
  struct Block {
    void* address;
    std::size_t bytes;
  };

  void* take_bytes(int64_t count, int64_t repeats, int64_t size);

  std::pmr::memory_resource& resource_;
  std::vector<Block> blocks_;
};

}  // namespace tilewright
