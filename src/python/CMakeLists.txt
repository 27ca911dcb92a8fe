# Builds tilewright._core, the extension module behind the Python package.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cc)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE tilewright tilewright_internal)
tilewright_precompile_headers(_core <nanobind/nanobind.h>)
target_compile_definitions(_core PRIVATE
  TILEWRIGHT_VERSION="${PROJECT_VERSION}"
  TILEWRIGHT_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_compile_definitions(_core PRIVATE $<$<BOOL:${TILEWRIGHT_CUDA}>:TILEWRIGHT_CUDA>)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION tilewright COMPONENT python)

# The same bindings on emulated AVX-512 and AMX, for `stress.py --extension`.
if(TARGET tilewright_emulated)
  nanobind_add_module(emulated_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS $<TARGET_OBJECTS:_core>)
  target_link_libraries(emulated_core PRIVATE tilewright_emulated)
  target_link_options(emulated_core PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(emulated_core PROPERTIES
    OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulated)
endif()
