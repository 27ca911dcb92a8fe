# Turns the setting TILEWRIGHT_CUDA_ARCHITECTURES into the compute capabilities that get machine code.

# A GPU runs the machine code of an earlier one with the same major version. So 80 also serves 8.6
# and 8.7, 100 serves 10.3, and 120 serves 12.1.
function(tilewright_shipped_architectures result nvcc_version)
  set(shipped 80 89 90)
  if(nvcc_version VERSION_GREATER_EQUAL 12.8)
    list(APPEND shipped 100 120)
  endif()
  set(${result} ${shipped} PARENT_SCOPE)
endfunction()

# The best of `shipped` for each GPU that nvidia-smi lists. Any other GPU, or none, gets 80 and its PTX.
function(tilewright_native_architectures result shipped)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE printed RESULT_VARIABLE status ERROR_QUIET TIMEOUT 30)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" gpus "${printed}")
  if(NOT status EQUAL 0 OR NOT gpus)
    set(gpus 8.0)
  endif()
  set(native "")
  foreach(gpu IN LISTS gpus)
    string(REPLACE "." "" capability ${gpu})
    math(EXPR first_of_major "${capability} / 10 * 10")
    set(best 80)
    foreach(architecture IN LISTS shipped)
      if(architecture GREATER_EQUAL first_of_major AND architecture LESS_EQUAL capability)
        set(best ${architecture})
      endif()
    endforeach()
    list(APPEND native ${best})
  endforeach()
  set(${result} ${native} PARENT_SCOPE)
endfunction()

# The result is in rising order, and always has 90: the Hopper tier shares kernels with the portable
# one, and those lack the instructions that order its launches if they come from an older PTX.
function(tilewright_cuda_architectures result setting nvcc_version)
  tilewright_shipped_architectures(shipped ${nvcc_version})
  if(setting STREQUAL "all")
    set(chosen ${shipped})
  elseif(setting STREQUAL "native")
    tilewright_native_architectures(chosen "${shipped}")
  elseif(setting MATCHES "^(([89]|[1-9][0-9])[0-9](;|$))+$")
    set(chosen ${setting})
  else()
    message(FATAL_ERROR "TILEWRIGHT_CUDA_ARCHITECTURES must be all, native, or a list of compute "
      "capabilities from 80 up, such as 80;120, got '${setting}'")
  endif()
  list(APPEND chosen 90)
  list(REMOVE_DUPLICATES chosen)
  list(SORT chosen COMPARE NATURAL)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()
