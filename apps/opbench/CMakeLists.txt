# cortado-opbench. It is the only program that links cuDNN, and builds without it too.
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(cortado-opbench isolate.cpp main.cpp measure.cpp report.cpp sequence_sets.cpp sets.cpp
  timing.cpp)
target_include_directories(cortado-opbench PRIVATE ..)
target_link_libraries(cortado-opbench PRIVATE cortado_verify CLI11::CLI11
  nlohmann_json::nlohmann_json)
# These are slow to optimise, and nothing in them is timed.
cortado_cold(SOURCE isolate.cpp main.cpp measure.cpp report.cpp sequence_sets.cpp sets.cpp)

option(CORTADO_CUDNN "Let cortado-opbench time cuDNN 9, if it is found" ON)
if(CORTADO_WITH_CUDA AND CORTADO_CUDNN)
  find_path(CORTADO_CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(CORTADO_CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
endif()
if(CORTADO_WITH_CUDA AND CORTADO_CUDNN AND CORTADO_CUDNN_INCLUDE_DIR AND CORTADO_CUDNN_LIBRARY)
  target_sources(cortado-opbench PRIVATE cudnn_attention.cpp cudnn_backend.cpp cudnn_norm.cpp
    cudnn_peer.cpp cudnn_rnn.cpp)
  target_include_directories(cortado-opbench SYSTEM PRIVATE ${CORTADO_CUDNN_INCLUDE_DIR})
  target_link_libraries(cortado-opbench PRIVATE ${CORTADO_CUDNN_LIBRARY} CUDA::cudart_static)
else()
  target_sources(cortado-opbench PRIVATE no_peer.cpp)
endif()
