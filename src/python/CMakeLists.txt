find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS *.cc)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE
  $<IF:$<BOOL:${TILEWRIGHT_EMULATE}>,tilewright_emulated,tilewright> tilewright_internal)
target_compile_definitions(_core PRIVATE
  TILEWRIGHT_VERSION="${PROJECT_VERSION}"
  TILEWRIGHT_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
target_compile_definitions(_core PRIVATE $<$<BOOL:${TILEWRIGHT_CUDA}>:TILEWRIGHT_CUDA>)
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION tilewright)
