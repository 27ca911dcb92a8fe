# Checks which architectures each value of TILEWRIGHT_CUDA_ARCHITECTURES gives, beside a mock nvidia-smi.
cmake_minimum_required(VERSION 3.25)
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/cuda_architectures.cmake)

if(DEFINED REFUSED)
  tilewright_cuda_architectures(got "${REFUSED}" 13.0)
  return()
endif()

function(expect want setting nvcc_version)
  tilewright_cuda_architectures(got "${setting}" ${nvcc_version})
  if(NOT got STREQUAL want)
    message(SEND_ERROR "'${setting}' with nvcc ${nvcc_version} gives ${got}, not ${want}")
  endif()
endfunction()

function(expect_native want nvcc_version script)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/mock_driver)
  file(WRITE ${folder}/nvidia-smi "#!/bin/sh\n${script}\n")
  file(CHMOD ${folder}/nvidia-smi PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  set(ENV{PATH} ${folder})
  expect("${want}" native ${nvcc_version})
endfunction()

expect("80;89;90;100;120" all 12.8.61)
expect("80;89;90" all 12.6.85)
expect("80;90" "80;90" 13.0)
expect("86;90;120" "120;86" 13.0)

expect_native("90" 13.0 "echo 9.0; echo 9.0")
expect_native("80;89;90" 13.0 "echo 8.9; echo 8.6")
expect_native("90;100;120" 13.0 "echo 12.1; echo 10.3")
expect_native("80;90" 13.0 "echo 11.0")
expect_native("80;90" 12.6 "echo 12.0")
expect_native("80;90" 13.0 "echo Version 12.0 does not match; exit 1")

foreach(setting "" 75 8.0 sm_90 90a "80,90")
  execute_process(COMMAND ${CMAKE_COMMAND} -DREFUSED=${setting} -P ${CMAKE_CURRENT_LIST_FILE}
    ERROR_VARIABLE printed)
  if(NOT printed MATCHES "must be all, native")
    message(SEND_ERROR "'${setting}' was not refused")
  endif()
endforeach()
