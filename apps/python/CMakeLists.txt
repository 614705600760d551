# cortado._native, and what else the wheel holds besides the Python files. pyproject.toml builds it.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(cortado_python STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  hosted.cpp fit.cpp module.cpp nets.cpp operations.cpp spec.cpp)
set_target_properties(cortado_python PROPERTIES OUTPUT_NAME _native INSTALL_RPATH_USE_LINK_PATH ON)
cortado_cold(SOURCE fit.cpp hosted.cpp module.cpp nets.cpp spec.cpp)
target_link_libraries(cortado_python PRIVATE cortado_framework cortado_internals)
# Other packages in the process have a CUDA runtime and a fmt of their own.
target_link_options(cortado_python PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# The types of NetSpec's methods come from the layers that were just built.
set(layer_types ${CMAKE_CURRENT_BINARY_DIR}/_layers.pyi)
add_custom_command(TARGET cortado_python POST_BUILD BYPRODUCTS ${layer_types}
  COMMAND ${Python_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/write_layer_types.py
    $<TARGET_FILE:cortado_python> ${layer_types})

if(SKBUILD)
  set(only_in_wheel COMPONENT wheel EXCLUDE_FROM_ALL)
  install(TARGETS cortado_python DESTINATION cortado ${only_in_wheel})
  install(FILES ${layer_types} DESTINATION cortado ${only_in_wheel})
  install(TARGETS cortado_command DESTINATION ${SKBUILD_SCRIPTS_DIR} ${only_in_wheel})
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/models DESTINATION cortado ${only_in_wheel}
    PATTERN *.caffemodel EXCLUDE PATTERN *.solverstate EXCLUDE)
  if(TARGET cortado_mpi)
    install(TARGETS cortado_mpi DESTINATION ${SKBUILD_DATA_DIR}/lib/cortado ${only_in_wheel})
  endif()
endif()
