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

# Writes the lists that src/cpu/isa.h reads: every set, and those whose kernels are compiled.
function(tilewright_write_isa_list folder known built)
  foreach(sets known built)
    list(TRANSFORM ${sets} REPLACE ".+" "X(\\0)")
    list(JOIN ${sets} " " ${sets})
  endforeach()
  file(CONFIGURE OUTPUT ${folder}/cpu/isa_list.h CONTENT
    "#define TILEWRIGHT_FOR_EACH_ISA(X) @known@\n#define TILEWRIGHT_FOR_EACH_BUILT_ISA(X) @built@\n")
endfunction()

set(known_isas ${TILEWRIGHT_ISAS})
if(TILEWRIGHT_THIS_CPU AND TILEWRIGHT_TESTS)
  message(FATAL_ERROR "The C++ tests need every instruction set, so turn TILEWRIGHT_THIS_CPU off")
elseif(TILEWRIGHT_THIS_CPU)
  # The library's own detection chooses. The narrowest set stays, so the build runs on any CPU.
  tilewright_write_isa_list(probe "${known_isas}" "${known_isas}")
  set(folders ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/probe)
  try_run(status compiled
    SOURCES ${CMAKE_CURRENT_LIST_DIR}/widest_isa.cc
            ${PROJECT_SOURCE_DIR}/src/cpu/detect.cc ${PROJECT_SOURCE_DIR}/src/cpu/amx_support.cc
    CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${folders}"
    CXX_STANDARD 20 COMPILE_OUTPUT_VARIABLE printed RUN_OUTPUT_VARIABLE widest)
  if(NOT widest IN_LIST known_isas)
    message(FATAL_ERROR "TILEWRIGHT_THIS_CPU could not detect this CPU:\n${printed}${widest}")
  endif()
  list(GET known_isas 0 narrowest)
  string(REPLACE amx avx512_bf16 vectors ${widest})
  list(FILTER TILEWRIGHT_ISAS INCLUDE REGEX "^(${narrowest}|${vectors}|${widest})$")
endif()
tilewright_write_isa_list(generated "${known_isas}" "${TILEWRIGHT_ISAS}")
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
