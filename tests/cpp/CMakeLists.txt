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

add_executable(tilewright_tests)
target_link_libraries(tilewright_tests PRIVATE test_objects tilewright)
add_test(NAME native COMMAND tilewright_tests)

# The same tests on the same AVX-512 kernel source, for CPUs and emulators that lack it: only the
# intrinsics and the detection are replaced.
if(avx512 IN_LIST TILEWRIGHT_ISAS)
  add_executable(tilewright_emulated_tests emulation/detect.cc)
  target_link_libraries(tilewright_emulated_tests PRIVATE test_objects tilewright_common OpenMP::OpenMP_CXX)
  foreach(isa IN LISTS TILEWRIGHT_ISAS)
    set(kernels tilewright_${isa})
    if(isa MATCHES avx512)
      set(kernels emulated_${isa})
      tilewright_add_kernels(${kernels} ${isa} ${simd_sources})
      target_include_directories(${kernels} BEFORE PRIVATE emulation)
      target_compile_options(${kernels} PRIVATE -O1 -g0 -Wno-psabi)
    endif()
    target_link_libraries(tilewright_emulated_tests PRIVATE ${kernels})
  endforeach()
  add_test(NAME emulated COMMAND tilewright_emulated_tests --gtest_filter=*/avx512*)

  if(NOT CMAKE_CXX_FLAGS MATCHES sanitize)
    foreach(isa IN LISTS TILEWRIGHT_ISAS)
      add_test(NAME isolation_${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
        "-DOBJECTS=$<TARGET_OBJECTS:tilewright_${isa}>" -P ${CMAKE_CURRENT_SOURCE_DIR}/isolation.cmake)
    endforeach()
  endif()
endif()
