# Builds inside tilewright's tree, or on its own against an installed copy.
cmake_minimum_required(VERSION 3.25)
project(tilewright_examples LANGUAGES CXX)

if(NOT TARGET tilewright::tilewright)
  find_package(tilewright REQUIRED)
endif()

enable_testing()
file(GLOB examples CONFIGURE_DEPENDS *.cc)
foreach(source IN LISTS examples)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE tilewright::tilewright)
  add_test(NAME example_${name} COMMAND ${name})
endforeach()
