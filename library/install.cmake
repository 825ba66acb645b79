# What `cmake --install` copies. No installed file holds its own path, so the whole prefix can be moved.
include(CMakePackageConfigHelpers)

install(TARGETS pocketgraph pocketgraph_static EXPORT pocketgraph)
install(TARGETS pocketgraph-run)
install(FILES ${header} TYPE INCLUDE)
install(FILES library/swift/module.modulemap DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/pocketgraph)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/pocketgraph)
install(EXPORT pocketgraph NAMESPACE pocketgraph:: FILE pocketgraph-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(pocketgraph-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/pocketgraph-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH relative_includedir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(library/pocketgraph.pc.in pocketgraph.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/pocketgraph.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
