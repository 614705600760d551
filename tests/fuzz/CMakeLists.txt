# Every build replays the seeds. One that is instrumented for libFuzzer also gets build/fuzzer.
add_library(cortado_fuzz_targets STATIC targets.cpp)
cortado_cold(TARGET cortado_fuzz_targets)
target_link_libraries(cortado_fuzz_targets PRIVATE cortado_framework)
target_sources(test_framework PRIVATE seeds_test.cpp)
target_link_libraries(test_framework PRIVATE cortado_fuzz_targets)

if(CMAKE_CXX_FLAGS MATCHES fuzzer-no-link)
  add_executable(fuzzer fuzzer.cpp)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzzer PRIVATE cortado_fuzz_targets cortado_framework)
endif()
