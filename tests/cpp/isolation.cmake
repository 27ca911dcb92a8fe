# Fails if the objects of one instruction set define a function that other objects may define too:
# the linker keeps one copy, and that one might not run on the CPU at hand.
list(FILTER OBJECTS INCLUDE REGEX "\\.o$")  # CMake lists precompiled headers too
execute_process(COMMAND ${NM} --demangle --defined-only ${OBJECTS}
                OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
if(NOT symbols MATCHES "kernels_for")
  message(FATAL_ERROR "no kernels found in ${OBJECTS}")
endif()
string(REGEX MATCHALL " W [^\n]*" shared "${symbols}")
list(FILTER shared EXCLUDE REGEX "simd::${ISA}::|__clang_call_terminate")
if(shared)
  list(JOIN shared "\n" shared)
  message(FATAL_ERROR "${ISA} code could replace:\n${shared}")
endif()
