# Records in, batches out. LevelDB, HDF5 and libsndfile are used where they are found.
find_package(fmt REQUIRED)
find_package(JPEG REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(PNG REQUIRED)
find_package(Protobuf REQUIRED)
find_package(Threads REQUIRED)
find_package(TIFF REQUIRED)
find_package(ZLIB REQUIRED)
foreach(name avif csv GraphicsMagick heif lmdb netpbm utf8proc webpdemux)
  string(TOUPPER CORTADO_${name} variable)
  find_library(${variable} ${name} REQUIRED)
  list(APPEND libraries ${${variable}})
endforeach()
find_path(CORTADO_MAGICK_HEADERS magick/symbols.h PATH_SUFFIXES GraphicsMagick REQUIRED)
find_path(CORTADO_STB stb_image.h PATH_SUFFIXES stb REQUIRED)
find_library(CORTADO_LEVELDB leveldb)
find_library(CORTADO_SNDFILE sndfile)
find_package(HDF5 QUIET COMPONENTS C)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
cortado_optimize(feed/feed.cpp images/augment.cpp images/bitmap.cpp images/images.cpp
  images/resample.cpp)
# JSON is slow to optimise, and only the header is in it.
set_property(SOURCE formats/safetensors.cpp APPEND PROPERTY COMPILE_OPTIONS -O0)
add_library(cortado_data STATIC ${sources})
target_include_directories(cortado_data PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(cortado_data SYSTEM PRIVATE ${CORTADO_MAGICK_HEADERS} ${CORTADO_STB})
target_link_libraries(cortado_data
  PUBLIC cortado fmt::fmt Threads::Threads
  PRIVATE JPEG::JPEG nlohmann_json::nlohmann_json PNG::PNG protobuf::libprotobuf TIFF::TIFF
    ZLIB::ZLIB ${libraries})

if(CORTADO_LEVELDB)
  target_compile_definitions(cortado_data PUBLIC CORTADO_WITH_LEVELDB)
  target_link_libraries(cortado_data PRIVATE ${CORTADO_LEVELDB})
endif()
if(CORTADO_SNDFILE)
  find_library(CORTADO_MPG123 mpg123 REQUIRED)
  set_property(SOURCE formats/sound_file.cpp
    APPEND PROPERTY COMPILE_DEFINITIONS CORTADO_WITH_SNDFILE)
  target_link_libraries(cortado_data PRIVATE ${CORTADO_MPG123} ${CORTADO_SNDFILE})
endif()
if(HDF5_FOUND)
  target_compile_definitions(cortado_data PUBLIC CORTADO_WITH_HDF5)
  target_link_libraries(cortado_data PRIVATE HDF5::HDF5)
endif()
