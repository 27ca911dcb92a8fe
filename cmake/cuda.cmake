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

# Adds the kernels, and a static CUDA runtime, which loads without a driver. Files in a `hopper`
# folder are for sm_90a alone. The others are also for sm_80, and carry its PTX for later GPUs.
function(tilewright_add_cuda_kernels target)
  add_library(tilewright_cuda OBJECT ${ARGN})
  set_target_properties(tilewright_cuda PROPERTIES
    CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_EXTENSIONS OFF)
  target_include_directories(tilewright_cuda PRIVATE include src)
  # nvcc's account of each kernel is kept beside its object, for a test to judge.
  set(keep ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/keep_resources.cmake --)
  set_property(TARGET tilewright_cuda PROPERTY CUDA_COMPILER_LAUNCHER ${keep} ${CMAKE_CUDA_COMPILER_LAUNCHER})
  # Contraction is off as on the CPU.
  target_compile_options(tilewright_cuda PRIVATE
    --expt-relaxed-constexpr --fmad=false --resource-usage -Xcompiler=-Wall,-Wextra
    -gencode=arch=compute_90a,code=sm_90a)
  set(portable ${ARGN})
  list(FILTER portable EXCLUDE REGEX "/hopper/[^/]+$")
  set_source_files_properties(${portable} PROPERTIES COMPILE_OPTIONS
    "-gencode=arch=compute_80,code=sm_80;-gencode=arch=compute_80,code=compute_80")

  target_sources(${target} PRIVATE $<TARGET_OBJECTS:tilewright_cuda>)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
endfunction()
