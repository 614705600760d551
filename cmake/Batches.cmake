# Most of a small file's compile time goes into its headers. So a Quick build compiles the files of
# a folder as one unit, as far as they have one language and the same options. Names in anonymous
# namespaces must therefore differ within a folder.
include(CMakeDependentOption)
cmake_dependent_option(CORTADO_BATCH "Compile each folder as one unit" ON
  "CMAKE_BUILD_TYPE STREQUAL Quick" OFF)

# Replaces the sources in the named list by their units. Set their properties first.
function(cortado_batch list)
  if(NOT CORTADO_BATCH)
    return()
  endif()
  set(units)
  foreach(source IN LISTS ${list})
    get_property(options SOURCE ${source} PROPERTY COMPILE_OPTIONS)
    get_property(definitions SOURCE ${source} PROPERTY COMPILE_DEFINITIONS)
    string(MD5 settings "${options} ${definitions}")
    string(SUBSTRING ${settings} 0 4 settings)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    cmake_path(GET path PARENT_PATH folder)
    cmake_path(GET path EXTENSION LAST_ONLY extension)
    string(MAKE_C_IDENTIFIER ${folder}_${list}_${settings} name)
    set(unit ${CMAKE_CURRENT_BINARY_DIR}/batches/${name}${extension})
    file(RELATIVE_PATH include ${CMAKE_CURRENT_BINARY_DIR}/batches ${source})
    string(APPEND text_of_${name}${extension} "#include \"${include}\"\n")
    set_source_files_properties(${unit} PROPERTIES
      COMPILE_OPTIONS "${options}" COMPILE_DEFINITIONS "${definitions}")
    list(APPEND units ${unit})
  endforeach()
  list(REMOVE_DUPLICATES units)
  foreach(unit IN LISTS units)
    cmake_path(GET unit FILENAME name)
    file(CONFIGURE OUTPUT ${unit} CONTENT "${text_of_${name}}" @ONLY)
  endforeach()
  set(${list} ${units} PARENT_SCOPE)
endfunction()
