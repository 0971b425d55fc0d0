// The requirements that cuTensorMapEncodeTiled's documentation lists, for layouts that are not interleaved.
// A descriptor that a kernel builds for itself never passes through the driver.
#pragma once

#include "memory.h"

inline int element_size(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64:
      return 8;
    default:
      return 4;
  }
}

extern "C" CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                           const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                           const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                           CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                           CUtensorMapFloatOOBfill) {
  auto refusal = [](const std::string& what) { return refuse(CUDA_ERROR_INVALID_VALUE, "a tensor map's " + what); };
  if (interleave != CU_TENSOR_MAP_INTERLEAVE_NONE) return Status{mockLacks("interleaved tensor maps")};
  if (uintptr_t(map) % 64) return refusal("own alignment");
  if (type > CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ) return refusal("packed type, which needs sm_100");
  if (rank < 1 || rank > 5) return refusal("rank");
  if (uintptr_t(address) % 16) return refusal("address");
  for (unsigned axis = 0; axis < rank; axis++) {
    if (sizes[axis] < 1 || sizes[axis] > 1ull << 32) return refusal("size");
    if (axis && (strides[axis - 1] % 16 || strides[axis - 1] >= 1ull << 40)) return refusal("stride");
    if (box[axis] < 1 || box[axis] > 256) return refusal("box");
    if (steps[axis] < 1 || steps[axis] > 8) return refusal("element stride");
  }
  unsigned row = box[0] * element_size(type);
  if (row % 16) return refusal("box");
  if (swizzle > CU_TENSOR_MAP_SWIZZLE_128B || (swizzle && row > 16u << swizzle)) return refusal("swizzle");
  return CUDA_SUCCESS;
}
