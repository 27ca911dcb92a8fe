# Fails if two of the library's headers define the same type, inline function or constant. Files that
# include only one of them compile, and the linker then silently gives one definition to both.
file(GLOB_RECURSE headers ${ROOT}/include/*.h ${ROOT}/src/*.h ${ROOT}/src/*.cuh)
# simd.h picks one instruction set's headers, the stand-in replaces two, and the bindings need Python.
list(FILTER headers EXCLUDE REGEX "/src/(cpu/simd/|cuda/(ptx|hopper)\\.cuh$|python/)")
list(TRANSFORM headers REPLACE ".+" "#include \"\\0\"\n")
file(WRITE all_headers.cc "#include \"cpu/simd/simd.h\"\n" ${headers})

set(ENV{LC_ALL} C)
execute_process(
  COMMAND ${COMPILER} -std=c++20 -fsyntax-only -w ${FLAGS} all_headers.cc
          -I${ROOT}/tests/cpp/stand_in -I${ROOT}/include -I${ROOT}/src -I${GENERATED}
          -DTILEWRIGHT_ISA=amx "-DTILEWRIGHT_ISA_HEADER=\"cpu/simd/amx.h\""
  RESULT_VARIABLE status ERROR_VARIABLE printed)

# Other errors are expected, from the few kernel headers that need another instruction set.
string(REGEX MATCHALL
  "[^\n]*(fatal error|error: (redefinition|conflicting|multiple definition)|previous(ly)? defin)[^\n]*"
  clashes "${printed}")
if(clashes)
  list(JOIN clashes "\n" clashes)
  message(FATAL_ERROR "${clashes}")
elseif(NOT status EQUAL 0 AND NOT printed MATCHES "/src/[^\n]*: error")
  message(FATAL_ERROR "the headers were not compiled: ${status}\n${printed}")
endif()
