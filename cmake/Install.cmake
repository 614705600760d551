# What `cmake --install` and `cpack` deliver.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The installed files find CUDA's libraries where the build did.
set_target_properties(cortado_c PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS cortado cortado_c)
install(DIRECTORY primitives/include/ TYPE INCLUDE)
install(DIRECTORY docs/ DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/cortado)
install(DIRECTORY apps/examples DESTINATION ${CMAKE_INSTALL_DATADIR}/cortado)

if(CORTADO_FRAMEWORK)
  add_library(cortado_framework_archive STATIC $<TARGET_OBJECTS:cortado_framework>
    $<TARGET_OBJECTS:cortado_data> $<TARGET_OBJECTS:cortado_datum> $<TARGET_OBJECTS:cortado_proto>)
  set_target_properties(cortado_framework_archive PROPERTIES OUTPUT_NAME cortado_framework)
  set_target_properties(cortado_command PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  get_directory_property(CORTADO_WITH_HDF5 DIRECTORY data DEFINITION HDF5_FOUND)
  get_directory_property(CORTADO_CODEC_LIBRARIES DIRECTORY data DEFINITION CORTADO_CODEC_LIBRARIES)
  install(TARGETS cortado_command cortado_framework_archive)
  if(TARGET cortado_mpi)
    set_target_properties(cortado_mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    # The command looks for it here, whatever the system's name for lib.
    install(TARGETS cortado_mpi DESTINATION lib/cortado)
  endif()
  # The supported headers and what they include, in a folder of their own, since they are included
  # as "framework/..." and "data/...".
  set(headers ${CMAKE_INSTALL_INCLUDEDIR}/cortado-framework)
  foreach(header data/array
      framework/config/net_config framework/config/overrides framework/config/solver_config
      framework/config/settings framework/fit
      framework/fillers framework/layer framework/log framework/net framework/parameters
      framework/model framework/ranks framework/runtime framework/solver framework/spec framework/weights
      framework/distributed/launch framework/train/metrics)
    cmake_path(GET header PARENT_PATH folder)
    install(FILES ${header}.hpp DESTINATION ${headers}/${folder})
  endforeach()
  install(DIRECTORY ${PROJECT_BINARY_DIR}/framework/generated/framework/proto
    DESTINATION ${headers}/framework FILES_MATCHING PATTERN *.pb.h)
  install(DIRECTORY models DESTINATION ${CMAKE_INSTALL_DATADIR}/cortado
    PATTERN *.caffemodel EXCLUDE PATTERN *.solverstate EXCLUDE)
endif()

# Both descriptions find the prefix from their own place, so an install can be moved.
set(package ${PROJECT_BINARY_DIR}/package)
set(package_destination ${CMAKE_INSTALL_LIBDIR}/cmake/Cortado)
configure_package_config_file(cmake/CortadoConfig.cmake.in ${package}/CortadoConfig.cmake
  INSTALL_DESTINATION ${package_destination}
  PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(${package}/CortadoConfigVersion.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${package}/CortadoConfig.cmake ${package}/CortadoConfigVersion.cmake
  DESTINATION ${package_destination})

file(RELATIVE_PATH headers_from_libraries
  ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/cortado.pc.in ${package}/cortado.pc @ONLY)
install(FILES ${package}/cortado.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_NAME cortado)
set(CPACK_PACKAGE_VENDOR Cortado)
set(CPACK_PACKAGE_CONTACT "The Cortado developers")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
include(CPack)
