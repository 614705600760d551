#include <string>

#include "cuda/sm90/tma.cuh"

namespace cortado::sm90 {
namespace {

constexpr int kMaxAxes = 5;

CUtensorMapDataType element(DataType type) {
  if (type == DataType::i32) return CU_TENSOR_MAP_DATA_TYPE_INT32;
  return type == DataType::f32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
}

template <class T>
struct Axes {
  T values[kMaxAxes] = {1, 1, 1, 1, 1};

  explicit Axes(const Dims& from, int factor = 1, int start = 0) {
    for (size_t i = 0; i < from.size(); ++i) values[start + i] = static_cast<T>(from[i] * factor);
  }
};

void check_map(CUresult status, const Dims& sizes) {
  if (status != CUDA_SUCCESS) {
    throw Error("the driver refused a tensor map of sizes " + to_string(sizes) + " (error " +
                    std::to_string(status) + "); choose another engine",
                ErrorKind::device);
  }
}

}  // namespace

CUtensorMap tiled_map(const void* data, const Dims& sizes, const Dims& strides, const Dims& box,
                      DataType type) {
  static const auto kEncode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      driver_function("cuTensorMapEncodeTiled"));
  CUtensorMap map;
  check_map(kEncode(&map, element(type), sizes.size(), const_cast<void*>(data),
                    Axes<cuuint64_t>(sizes).values, Axes<cuuint64_t>(strides, size_of(type)).values,
                    Axes<cuuint32_t>(box).values, Axes<cuuint32_t>(Dims{}).values,
                    CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
            sizes);
  return map;
}

CUtensorMap im2col_map(const void* data, const Dims& sizes, const Dims& strides, const Dims& first,
                       const Dims& last, const Dims& step, int pixels, DataType type) {
  static const auto kEncode = reinterpret_cast<decltype(&cuTensorMapEncodeIm2col)>(
      driver_function("cuTensorMapEncodeIm2col"));
  // The driver counts the upper corner from the tensor's last pixel.
  Dims upper = last;
  for (size_t i = 0; i < upper.size(); ++i) upper[i] -= sizes[i + 1] - 1;
  CUtensorMap map;
  check_map(kEncode(&map, element(type), sizes.size(), const_cast<void*>(data),
                    Axes<cuuint64_t>(sizes).values, Axes<cuuint64_t>(strides, size_of(type)).values,
                    Axes<int>(first).values, Axes<int>(upper).values, kRowBytes / size_of(type),
                    pixels, Axes<cuuint32_t>(step, 1, 1).values, CU_TENSOR_MAP_INTERLEAVE_NONE,
                    CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
            sizes);
  return map;
}

}  // namespace cortado::sm90
