// The stand-in's GPUs and their contexts. The runtime works in whichever context is current.
#pragma once

#include <string_view>

#include "cudaTypedefs.h"
#include "cuda_runtime.h"

/// What a `CUcontext` points to. A test makes a context of its own by declaring one.
struct CUctx_st {  // NOLINT(readability-identifier-naming): CUDA chose the name
  /// With fewer multiprocessors than the device has, it is like a green context.
  CUctx_st(int on_device, int its_multiprocessors);

  int device;
  int multiprocessors;
  unsigned long long id;
  std::map<const void*, std::size_t> allowed_shared_memory;  ///< For each kernel.
  std::vector<const void*> registered_memory;
  int launches = 0;
  int waits = 0;
};

namespace stand_in {

inline constexpr std::array<cudaDeviceProp, 2> devices{{
    {"stand-in 9.0", 9, 0, 8, 1 << 30, 227 << 10},
    {"stand-in 8.6", 8, 6, 3, 1 << 30, 99 << 10},
}};

/// The primary context of each device that has one.
inline std::map<int, CUctx_st> primary_contexts;

inline CUcontext current_context = nullptr;

/// The current context. If there is none, this selects a device, as the runtime does.
CUctx_st& working_context();

/// The driver's function of that name, if it concerns contexts.
void* context_function(std::string_view name);

}  // namespace stand_in
