# Parsing the standard library is half of the work of compiling a short file, so each large target
# does it once. The objects stay the same. -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON turns this off.
function(tilewright_precompile_headers target)
  if(CMAKE_CXX_COMPILER_LAUNCHER)
    return()  # ccache and its like would refuse to cache the objects
  endif()
  target_precompile_headers(${target} PRIVATE
    <algorithm> <array> <atomic> <bit> <cmath> <cstring> <functional> <limits> <memory_resource>
    <numeric> <optional> <span> <sstream> <string> <vector> ${ARGN})
endfunction()
