# Builds the C++ tests.
include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/release-1.12.1.tar.gz
  DOWNLOAD_EXTRACT_TIMESTAMP ON SYSTEM FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cc support/*.cc)
add_library(test_objects OBJECT ${test_sources})
target_include_directories(test_objects PUBLIC .)
target_compile_options(test_objects PRIVATE -O1)  # they are long, and not what takes the time
target_link_libraries(test_objects PUBLIC tilewright_internal GTest::gtest_main)
tilewright_precompile_headers(test_objects <gtest/gtest.h>)

add_executable(tilewright_tests)
target_link_libraries(tilewright_tests PRIVATE test_objects tilewright)
if(sanitized)  # this build's AVX-512 kernels are those that `emulated` runs
  set(native_filter --gtest_filter=-*/avx512*)
endif()
add_test(NAME native COMMAND tilewright_tests ${native_filter})

if(TILEWRIGHT_CUDA)
  target_sources(tilewright_tests PRIVATE gpu_memory.cc)
  target_link_libraries(tilewright_tests PRIVATE CUDA::cudart_static)
endif()

add_test(NAME cuda_architectures COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/cuda_architectures.cmake)

# What nvcc made of the kernels. Without CUDA the target is only there for the linter to find.
add_executable(kernel_resources resources/kernel_resources.cc)
target_include_directories(kernel_resources PRIVATE .)
target_compile_options(kernel_resources PRIVATE -O0)
target_link_libraries(kernel_resources PRIVATE tilewright tilewright_internal GTest::gtest)
if(TILEWRIGHT_CUDA)
  list(JOIN cuda_architectures , architectures)
  add_test(NAME kernel_resources COMMAND_EXPAND_LISTS
    COMMAND kernel_resources ${architectures} $<TARGET_OBJECTS:tilewright_cuda>)
else()
  set_target_properties(kernel_resources PROPERTIES EXCLUDE_FROM_ALL ON)
endif()

# The same tests on the same CUDA source, which the host compiler builds against a stand-in.
if(baseline IN_LIST TILEWRIGHT_ISAS)
  set(dispatch tilewright_dispatch)
  if(NOT TILEWRIGHT_CUDA)
    set(dispatch stand_in_dispatch)
    tilewright_add_dispatch(${dispatch} ON)
  endif()
  file(GLOB stand_in_sources CONFIGURE_DEPENDS stand_in/*.cc)
  add_executable(tilewright_stand_in_tests
    ${stand_in_sources} ${cuda_kernel_sources} gpu_memory.cc ${PROJECT_SOURCE_DIR}/src/cpu/detect.cc)
  set_source_files_properties(${cuda_kernel_sources} PROPERTIES LANGUAGE CXX)
  target_include_directories(tilewright_stand_in_tests BEFORE PRIVATE stand_in)
  target_compile_options(tilewright_stand_in_tests PRIVATE
    -O1 -fno-strict-aliasing -fcf-protection=none
    -Wno-unknown-pragmas $<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)  # the pragmas are for nvcc
  tilewright_precompile_headers(tilewright_stand_in_tests)
  list(TRANSFORM TILEWRIGHT_ISAS PREPEND tilewright_ OUTPUT_VARIABLE cpu_kernels)
  target_link_libraries(tilewright_stand_in_tests PRIVATE
    test_objects tilewright_common ${dispatch} ${cpu_kernels} OpenMP::OpenMP_CXX)
  add_test(NAME stand_in COMMAND tilewright_stand_in_tests)
  add_test(NAME gpu_steps COMMAND ${CMAKE_COMMAND} -DPROGRAM=$<TARGET_FILE:tilewright_stand_in_tests>
    -DROOT=${PROJECT_SOURCE_DIR} -P ${CMAKE_CURRENT_SOURCE_DIR}/gpu_steps.cmake)

  # One name must have one definition, in all back ends together.
  set(flags ${TILEWRIGHT_FLAGS_amx})
  if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
    list(APPEND flags -ferror-limit=0)
  endif()
  add_test(NAME header_clashes COMMAND ${CMAKE_COMMAND} -DCOMPILER=${CMAKE_CXX_COMPILER}
    "-DFLAGS=${flags}" -DROOT=${PROJECT_SOURCE_DIR} -DGENERATED=${PROJECT_BINARY_DIR}/generated
    -P ${CMAKE_CURRENT_SOURCE_DIR}/header_clashes.cmake)
  if(TILEWRIGHT_TEST_TYPE_CLASHES AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # A partial link compares the types of all files, and stops before it would generate code.
    set(objects tilewright_stand_in_tests test_objects tilewright_common ${dispatch} ${cpu_kernels})
    list(TRANSFORM objects REPLACE ".+" "$<FILTER:$<TARGET_OBJECTS:\\0>,EXCLUDE,cmake_pch>")
    add_test(NAME type_clashes COMMAND_EXPAND_LISTS COMMAND ${CMAKE_CXX_COMPILER}
      -r -flto -flinker-output=rel -Werror=odr -Werror=lto-type-mismatch ${objects} -o type_clashes.o)
  endif()
endif()

# The same tests on emulated instruction sets.
if(TARGET tilewright_emulated)
  tilewright_add_kernels(tile_probe amx tile_probe.amx.cc)
  target_compile_options(tile_probe PRIVATE ${TILEWRIGHT_FLAGS_amx})
  target_link_libraries(tilewright_tests PRIVATE tile_probe)
  target_link_libraries(tilewright_stand_in_tests PRIVATE tile_probe)

  tilewright_add_emulated_kernels(emulated_tile_probe amx tile_probe.amx.cc)
  add_executable(tilewright_emulated_tests)
  target_link_libraries(tilewright_emulated_tests PRIVATE test_objects emulated_tile_probe tilewright_emulated)
  # Only the MX kernels use what avx512_bf16 adds, so the others would run the same code twice.
  add_test(NAME emulated COMMAND tilewright_emulated_tests
    --gtest_filter=*/avx512*-*Softmax*.*/avx512:Finite.*/avx512:Gradients.*/avx512:*Scatter*.*/avx512:Mhc*.*/avx512)
  # The suites left out have no code for tiles, and would only repeat avx512_bf16's run.
  add_test(NAME emulated_amx COMMAND tilewright_emulated_tests
    --gtest_filter=*/amx-*Softmax*.*:Finite.*:Gradients.*:*Scatter*.*:Runtime.*:MhcSinkhorn.*:MhcReduce.*)

  if(NOT sanitized)
    foreach(isa IN LISTS TILEWRIGHT_ISAS)
      add_test(NAME isolation_${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
        "-DOBJECTS=$<TARGET_OBJECTS:tilewright_${isa}>" -P ${CMAKE_CURRENT_SOURCE_DIR}/isolation.cmake)
    endforeach()
  endif()
endif()
