# libcortado. Sources are found by name:
#   cpu_*.cpp            inner loops for the CPU
#   cuda_*.cpp and *.cu  built only with CUDA
#   sm90_*.cu            built for Hopper alone
find_package(fmt REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
list(FILTER sources EXCLUDE REGEX "/(capi/api\\.cpp|verify/[^/]*)$")
if(NOT CORTADO_WITH_CUDA)
  list(FILTER sources EXCLUDE REGEX "(/cuda_[^/]*|\\.cu)$")
endif()
if(CORTADO_WITH_CUDA)
  find_file(CORTADO_NVJPEG_HEADER nvjpeg.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)
endif()
if(CORTADO_WITH_CUDA AND CORTADO_NVJPEG_HEADER)
  list(FILTER sources EXCLUDE REGEX "/no_nvjpeg\\.cpp$")
else()
  list(FILTER sources EXCLUDE REGEX "/nvjpeg\\.cpp$")
  message(STATUS "No nvjpeg.h, so the hardware JPEG decoder will not be used")
endif()
# Hopper's own kernels are left out of a build that cannot run on Hopper: one with no PTX in it.
set(reaching_hopper ${CORTADO_CUDA_ARCHITECTURES})
list(FILTER reaching_hopper EXCLUDE REGEX "^([0-8].|1..)[a-z]?-real$")
set(CORTADO_WITH_HOPPER ${CORTADO_WITH_CUDA})
if(NOT reaching_hopper)
  set(CORTADO_WITH_HOPPER OFF)
  list(FILTER sources EXCLUDE REGEX "/sm90_[^/]*\\.cu$")
endif()
set(hot_sources ${sources})
list(FILTER hot_sources INCLUDE REGEX "/cpu_[^/]*\\.cpp$")
cortado_hot(${hot_sources})
# It must round after each operation, as a formula does.
set_property(SOURCE ops/norm/cpu_batch_norm.cpp APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=off)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Its first lines say why this one file must be optimised in every build.
  set_property(SOURCE ops/matmul/cpu_eigen_avx2.cpp APPEND PROPERTY COMPILE_OPTIONS -mavx2 -mfma)
  string(TOUPPER CMAKE_CXX_FLAGS_${CMAKE_BUILD_TYPE} type_flags)
  if(NOT "${CMAKE_CXX_FLAGS} ${${type_flags}}" MATCHES "-O[23]")
    set_property(SOURCE ops/matmul/cpu_eigen_avx2.cpp APPEND PROPERTY COMPILE_OPTIONS -O3)
  endif()
endif()
set(hopper_sources ${sources})
list(FILTER hopper_sources INCLUDE REGEX "/sm90_[^/]*\\.cu$")
list(FILTER sources EXCLUDE REGEX "/sm90_[^/]*\\.cu$")
cortado_batch(sources)
cortado_batch(hopper_sources)

configure_file(runtime/build_config.hpp.in generated/runtime/build_config.hpp)

# What code inside the library, and its tests, compile against.
add_library(cortado_internals INTERFACE)
target_include_directories(cortado_internals INTERFACE
  . include ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(cortado_internals INTERFACE fmt::fmt)

add_library(cortado STATIC ${sources})
target_include_directories(cortado PUBLIC include)
target_link_libraries(cortado PRIVATE cortado_internals Eigen3::Eigen OpenMP::OpenMP_CXX)

if(CORTADO_WITH_CUDA)
  # Not CUDA::nvrtc: it brings the driver's library along, and programs must start without that.
  target_link_libraries(cortado PRIVATE CUDA::cudart_static CUDA::cublasLt ${CUDA_nvrtc_LIBRARY}
    ${CMAKE_DL_LIBS})
  # Kernels that hold a formula are compiled at run time, from these headers.
  file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
    cuda/*.cuh formula/*.cuh ops/conv/*.cuh)
  list(APPEND kernel_headers include/cortado/types.hpp runtime/numeric.hpp formula/random.hpp
    ops/conv/formula_operands.hpp ops/conv/implicit_gemm.hpp
    ops/conv/operands.hpp ops/conv/shape.hpp)
  set(embed ${PROJECT_SOURCE_DIR}/cmake/EmbedHeaders.cmake)
  add_custom_command(OUTPUT generated/runtime/kernel_headers.hpp DEPENDS ${kernel_headers} ${embed}
    COMMAND ${CMAKE_COMMAND} -DROOT=${CMAKE_CURRENT_SOURCE_DIR} "-DFILES=${kernel_headers}"
      -DOUTPUT=generated/runtime/kernel_headers.hpp -P ${embed} VERBATIM)
  target_sources(cortado PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated/runtime/kernel_headers.hpp)
  if(hopper_sources)
    add_library(cortado_hopper OBJECT ${hopper_sources})
    set_target_properties(cortado_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
    target_link_libraries(cortado_hopper PRIVATE cortado_internals)
    target_sources(cortado PRIVATE $<TARGET_OBJECTS:cortado_hopper>)
  endif()
endif()

# libcortado_c: the same library behind cortado.h, shared.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/capi/exports.map)
add_library(cortado_c SHARED capi/api.cpp)
target_include_directories(cortado_c PUBLIC include)
target_link_libraries(cortado_c PRIVATE cortado cortado_internals
  $<$<BOOL:${CORTADO_WITH_CUDA}>:CUDA::cudart_static>)
# It is never unloaded, because the CPU's threads outlive the calls that start them.
target_link_options(cortado_c PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(cortado_c PROPERTIES LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

file(GLOB verify_sources CONFIGURE_DEPENDS verify/*.cpp)
add_library(cortado_verify STATIC EXCLUDE_FROM_ALL ${verify_sources})
target_link_libraries(cortado_verify PUBLIC cortado cortado_internals)
