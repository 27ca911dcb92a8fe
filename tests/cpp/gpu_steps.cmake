# Fails unless the steps of tools/gpu_run.sh select every C++ test that a Hopper GPU runs. PROGRAM is
# the stand-in's, which has those tests without a GPU.

# Sets `names` to the tests that `option` selects, each as Suite.Test.
function(list_tests option)
  execute_process(COMMAND ${PROGRAM} --gtest_list_tests ${option}
    OUTPUT_VARIABLE listed COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "\n *[^ \n]+" lines "\n${listed}")
  set(names "")
  foreach(line IN LISTS lines)
    if(line MATCHES "^\n +(.+)")
      list(APPEND names ${suite}${CMAKE_MATCH_1})
    else()
      string(STRIP "${line}" suite)
    endif()
  endforeach()
  if(NOT names)
    message(FATAL_ERROR "${option} selects no test")
  endif()
  set(names ${names} PARENT_SCOPE)
endfunction()

list_tests(--gtest_filter=*)
set(missed ${names})
execute_process(COMMAND ${ROOT}/tools/gpu_run.sh --list OUTPUT_VARIABLE steps COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "--gtest_filter=[^ \n]+" options "${steps}")
foreach(option IN LISTS options)
  list_tests(${option})
  list(REMOVE_ITEM missed ${names})
endforeach()
if(missed)
  message(FATAL_ERROR "no step of tools/gpu_run.sh runs these: ${missed}")
endif()
