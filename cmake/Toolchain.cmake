# Compilers, their flags, and where the outputs go.

# A build type's flags come last, so there is no default one for a user who has chosen a level.
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CXX_FLAGS MATCHES "(^| )-O")
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type: one of CMake's, or Quick" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The build type Quick takes the least time to compile. Most C++ here runs once, at set-up, and gets
# -O1; these two functions make the exceptions.
foreach(language C CXX CUDA)
  set(CMAKE_${language}_FLAGS_QUICK "-O1 -DNDEBUG")
endforeach()
# For files that hold inner loops.
function(cortado_hot)
  set_property(SOURCE ${ARGN} APPEND PROPERTY COMPILE_OPTIONS
    "$<$<CONFIG:Quick>:-O3>;-fno-math-errno;-fno-trapping-math;-ffp-contract=fast")
endfunction()
# For code whose speed nobody sees: cortado_cold(SOURCE files...) or cortado_cold(TARGET targets...).
function(cortado_cold)
  set_property(${ARGN} APPEND PROPERTY COMPILE_OPTIONS "$<$<CONFIG:Quick>:-O0>")
endfunction()

# Problems are aggregates, and leaving a field out is how an optional operand is omitted.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
if(CORTADO_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--Werror=all-warnings>")
endif()

set(CORTADO_WITH_CUDA OFF)
if(CORTADO_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    find_program(CORTADO_NVCC nvcc HINTS ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
    if(CORTADO_NVCC)
      set(CMAKE_CUDA_COMPILER ${CORTADO_NVCC})
    endif()
  endif()
  if(CMAKE_CUDA_COMPILER)
    find_package(CUDAToolkit 13.0)
    set(CORTADO_WITH_CUDA ${CUDAToolkit_FOUND})
  endif()
  if(NOT CORTADO_WITH_CUDA)
    message(STATUS "No CUDA toolkit of version 13 or later: building for the CPU alone")
  endif()
endif()
if(CORTADO_WITH_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES ${CORTADO_CUDA_ARCHITECTURES})
  enable_language(CUDA)
  # CMake before 3.25.2 cannot ask nvcc for C++20 itself.
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr>")
  set(CMAKE_CUDA_STANDARD_DEFAULT "")
endif()

find_program(CORTADO_CCACHE ccache)
if(CORTADO_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CORTADO_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CORTADO_CCACHE})
endif()
