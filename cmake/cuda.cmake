# The CUDA back end is built if there is an nvcc, unless TILEWRIGHT_CUDA says otherwise.
set(oldest_cuda 12.5)
if(NOT DEFINED TILEWRIGHT_CUDA OR TILEWRIGHT_CUDA)
  find_package(CUDAToolkit ${oldest_cuda} QUIET)
endif()
set(found OFF)
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  set(found ON)
endif()
option(TILEWRIGHT_CUDA "Build the CUDA back end" ${found})
set(TILEWRIGHT_CUDA_ARCHITECTURES all CACHE STRING
  "The GPUs that get machine code: all, native, or compute capabilities such as 80;120")
message(STATUS "tilewright: CUDA back end ${TILEWRIGHT_CUDA}")
if(NOT TILEWRIGHT_CUDA)
  return()
elseif(NOT found)
  message(FATAL_ERROR "TILEWRIGHT_CUDA needs nvcc ${oldest_cuda} or later, and none was found")
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80)  # for CMake's own test; the targets below name theirs
endif()
enable_language(CUDA)
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)  # CMake knows it only from 3.25.2

include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)
tilewright_cuda_architectures(cuda_architectures "${TILEWRIGHT_CUDA_ARCHITECTURES}" ${CMAKE_CUDA_COMPILER_VERSION})
message(STATUS "tilewright: CUDA architectures ${cuda_architectures}")

# Adds the kernels, and a static CUDA runtime, which loads without a driver. Files in a `hopper`
# folder are for sm_90a alone, and the others for every architecture.
function(tilewright_add_cuda_kernels target)
  add_library(tilewright_cuda OBJECT ${ARGN})
  set_target_properties(tilewright_cuda PROPERTIES
    CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_EXTENSIONS OFF)
  target_include_directories(tilewright_cuda PRIVATE include src)
  # nvcc's account of each kernel is kept beside its object, for a test to judge.
  set(keep ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/keep_resources.cmake --)
  set_property(TARGET tilewright_cuda PROPERTY CUDA_COMPILER_LAUNCHER ${keep} ${CMAKE_CUDA_COMPILER_LAUNCHER})
  # Contraction is off as on the CPU. Compressed machine code is about a sixth of the size.
  target_compile_options(tilewright_cuda PRIVATE
    --expt-relaxed-constexpr --fmad=false --resource-usage -Xcompiler=-Wall,-Wextra
    -Xfatbin=-compress-all -gencode=arch=compute_90a,code=sm_90a)

  # The oldest architecture also leaves its PTX, which a driver can compile for any later GPU. That
  # of sm_90a would serve no other.
  set(others ${cuda_architectures})
  list(REMOVE_ITEM others 90)
  list(TRANSFORM others REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0" OUTPUT_VARIABLE options)
  if(others)
    list(GET others 0 oldest)
    list(APPEND options -gencode=arch=compute_${oldest},code=compute_${oldest})
  endif()
  set(portable ${ARGN})
  list(FILTER portable EXCLUDE REGEX "/hopper/[^/]+$")
  set_source_files_properties(${portable} PROPERTIES COMPILE_OPTIONS "${options}")

  target_sources(${target} PRIVATE $<TARGET_OBJECTS:tilewright_cuda>)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
endfunction()
