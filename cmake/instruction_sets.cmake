# The instruction sets, narrowest first. Each has a header in src/cpu/simd, a row of flags here, and a
# line in src/cpu/detect.cc.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  set(TILEWRIGHT_ISAS baseline avx2 avx512 avx512_bf16 amx)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(TILEWRIGHT_ISAS neon)
else()
  message(FATAL_ERROR "tilewright needs x86-64 or 64-bit Arm, got ${CMAKE_SYSTEM_PROCESSOR}")
endif()

set(TILEWRIGHT_FLAGS_avx2 -mavx2 -mfma -mf16c)
set(TILEWRIGHT_FLAGS_avx512 ${TILEWRIGHT_FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
set(TILEWRIGHT_FLAGS_avx512_bf16 ${TILEWRIGHT_FLAGS_avx512} -mavx512bf16 -mavx512vnni)
set(TILEWRIGHT_FLAGS_amx ${TILEWRIGHT_FLAGS_avx512_bf16} -mamx-tile -mamx-bf16)

list(TRANSFORM TILEWRIGHT_ISAS REPLACE ".+" "X(\\0)" OUTPUT_VARIABLE isa_calls)
list(JOIN isa_calls " " isa_calls)
file(CONFIGURE OUTPUT generated/cpu/isa_list.h CONTENT "#define TILEWRIGHT_FOR_EACH_ISA(X) @isa_calls@\n")
add_library(tilewright_isa_list INTERFACE)
target_include_directories(tilewright_isa_list INTERFACE ${PROJECT_BINARY_DIR}/generated)

# Kernels are optimised in every build type. Unoptimised, they would emit their own copies of shared
# inline functions, and the linker might hand an AVX-512 one to everybody.
set(TILEWRIGHT_KERNEL_OPTIMIZATION -O3 CACHE STRING "How to optimise the CPU kernels")
mark_as_advanced(TILEWRIGHT_KERNEL_OPTIMIZATION)

# `amx` compiles the `.amx.cc` files alone, and borrows the other kernels from avx512_bf16.
function(tilewright_kernel_sources result isa)
  if(isa STREQUAL amx)
    set(${result} ${amx_sources} PARENT_SCOPE)
  else()
    set(${result} ${simd_sources} PARENT_SCOPE)
  endif()
endfunction()

function(tilewright_add_kernels target isa)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PRIVATE tilewright_internal)
  target_compile_definitions(${target} PRIVATE
    TILEWRIGHT_ISA=${isa} TILEWRIGHT_ISA_HEADER="cpu/simd/${isa}.h")
  target_compile_options(${target} PRIVATE ${TILEWRIGHT_KERNEL_OPTIMIZATION})
  if(NOT isa STREQUAL amx)  # it has too few files to gain
    tilewright_precompile_headers(${target})
  endif()
endfunction()
