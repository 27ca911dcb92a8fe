cmake_minimum_required(VERSION 3.25)
project(tilewright VERSION 0.1.0 LANGUAGES CXX)

set(build_extras OFF)
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(build_extras ON)
endif()
option(TILEWRIGHT_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(TILEWRIGHT_EXAMPLES "Build the C++ examples" ${build_extras})
option(TILEWRIGHT_PYTHON "Build the Python extension" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(GNUInstallDirs)
include(cmake/instruction_sets.cmake)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# What everything that sees src/ is compiled with. Contraction is off so that an element gets the
# same bits from a loop's body as from its tail, and so from any number of threads.
add_library(tilewright_internal INTERFACE)
target_compile_features(tilewright_internal INTERFACE cxx_std_20)
target_include_directories(tilewright_internal INTERFACE include src)
target_compile_options(tilewright_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;-ffp-contract=off;-fno-fast-math>")
target_link_libraries(tilewright_internal INTERFACE tilewright_isa_list)

# An operator's folder is found, not listed. `.simd.cc` files are compiled once per instruction set.
file(GLOB sources CONFIGURE_DEPENDS src/core/*.cc src/cpu/*.cc src/ops/*/*.cc src/ops/*/cpu/*.cc)
set(simd_sources ${sources})
list(FILTER simd_sources INCLUDE REGEX "\\.simd\\.cc$")
list(FILTER sources EXCLUDE REGEX "\\.simd\\.cc$|/cpu/detect\\.cc$")

add_library(tilewright_common OBJECT ${sources})
target_link_libraries(tilewright_common PRIVATE tilewright_internal OpenMP::OpenMP_CXX)

add_library(tilewright src/cpu/detect.cc $<TARGET_OBJECTS:tilewright_common>)
add_library(tilewright::tilewright ALIAS tilewright)
foreach(isa IN LISTS TILEWRIGHT_ISAS)
  tilewright_add_kernels(tilewright_${isa} ${isa} ${simd_sources})
  target_compile_options(tilewright_${isa} PRIVATE ${TILEWRIGHT_FLAGS_${isa}})
  target_sources(tilewright PRIVATE $<TARGET_OBJECTS:tilewright_${isa}>)
endforeach()
target_compile_features(tilewright PUBLIC cxx_std_20)
target_include_directories(tilewright PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(tilewright PRIVATE $<BUILD_INTERFACE:tilewright_internal> OpenMP::OpenMP_CXX)

if(TILEWRIGHT_PYTHON)
  add_subdirectory(src/python)
else()
  include(cmake/install.cmake)
endif()
if(TILEWRIGHT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(TILEWRIGHT_EXAMPLES)
  add_subdirectory(examples)
endif()
