// Keeps a thread's loads together. To save registers, ptxas sinks the later ones below the first
// arithmetic, and the thread then waits for memory twice.
#pragma once

#include "cuda/pack.cuh"

namespace tilewright::cuda {

/// Returns zero, but only once all the packs have arrived, so arithmetic that uses the result comes
/// after all their loads. `hidden_zero` must be a zero whose value the compiler cannot know.
template <class P, int count>
__device__ uint32_t zero_once_loaded(const P (&packs)[count], uint32_t hidden_zero) {
#pragma unroll
  for (const P& pack : packs) hidden_zero &= pack.words[0];
  return hidden_zero;
}

/// Returns the same pack, which the compiler takes for a new one that depends on `zero`.
template <class P>
__device__ P mixed_with(P pack, uint32_t zero) {
#pragma unroll
  for (uint32_t& word : pack.words) word ^= zero;
  return pack;
}

}  // namespace tilewright::cuda
