# `tilewright_emulated` is the library for x86 CPUs that lack AVX-512 and AMX. It has the same kernel
# source: only the instructions and the detection are replaced.

# Emulation and sanitizers make a kernel's helpers long, and a copy of each at every call can triple
# the time to compile. No flag turns these attributes off, so they become one that does nothing.
set(no_forced_inlining -Dflatten=unused -Dalways_inline=unused)
string(REGEX MATCH "-fsanitize=" sanitized "${CMAKE_CXX_FLAGS}")

function(tilewright_emulate target)
  target_include_directories(${target} BEFORE PRIVATE ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  target_compile_options(${target} PRIVATE -O1 -g0 -Wno-psabi ${no_forced_inlining})
endfunction()

function(tilewright_add_emulated_kernels target isa)
  tilewright_add_kernels(${target} ${isa} ${ARGN})
  tilewright_emulate(${target})
endfunction()

add_library(tilewright_emulated STATIC
  ${CMAKE_CURRENT_LIST_DIR}/detect.cc ${CMAKE_CURRENT_LIST_DIR}/tile_unit.cc)
target_compile_options(tilewright_emulated PRIVATE -O3)
target_link_libraries(tilewright_emulated PRIVATE
  tilewright_internal tilewright_common tilewright_dispatch OpenMP::OpenMP_CXX)
if(TILEWRIGHT_CUDA)
  target_link_libraries(tilewright_emulated PRIVATE tilewright_cuda CUDA::cudart_static)
  set_target_properties(tilewright_emulated PROPERTIES LINKER_LANGUAGE CXX)
endif()

foreach(isa IN LISTS TILEWRIGHT_ISAS)
  set(kernels tilewright_${isa})
  if(sanitized AND isa MATCHES avx512)
    # Sanitizers cannot see the real masked accesses, so the emulated kernels serve both libraries.
    get_target_property(options ${kernels} COMPILE_OPTIONS)
    list(REMOVE_ITEM options ${TILEWRIGHT_FLAGS_${isa}})
    set_property(TARGET ${kernels} PROPERTY COMPILE_OPTIONS ${options})
    tilewright_emulate(${kernels})
  elseif(isa MATCHES "avx512|amx")
    set(kernels emulated_${isa})
    tilewright_kernel_sources(kernel_sources ${isa})
    tilewright_add_emulated_kernels(${kernels} ${isa} ${kernel_sources})
  elseif(sanitized)
    # -Og halves the time to compile. It would slow the emulated kernels' long runs too much.
    target_compile_options(${kernels} PRIVATE -Og ${no_forced_inlining})
  endif()
  target_link_libraries(tilewright_emulated PRIVATE ${kernels})
endforeach()
