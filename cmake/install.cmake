include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tilewright)
install(TARGETS tilewright EXPORT tilewright-targets)
install(DIRECTORY include/tilewright TYPE INCLUDE)
install(EXPORT tilewright-targets NAMESPACE tilewright:: DESTINATION ${package_dir})

write_basic_package_version_file(tilewright-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/tilewright-config.cmake.in tilewright-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tilewright-config.cmake
              ${PROJECT_BINARY_DIR}/tilewright-config-version.cmake
        DESTINATION ${package_dir})
