// The devices, which are H100s, and their contexts.
#pragma once

#include <dlfcn.h>

#include <algorithm>

#include "common.h"

constexpr int kMaxThreads = 1024, kRegisters = 65536, kPlainSharedMemory = 48 << 10, kMaxSharedMemory = 227 << 10;
constexpr int kMaxGrid[] = {2147483647, 65535, 65535}, kMaxBlock[] = {1024, 1024, 64};
constexpr size_t kMemory = size_t(79) << 30;

inline int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return !visible ? 1 : !*visible ? 0 : 1 + std::count(visible, visible + strlen(visible), ',');
}

inline int attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 132;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return kMaxThreads;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X ... CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return kMaxBlock[which - CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X];
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X ... CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return kMaxGrid[which - CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X];
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
      return kRegisters;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return kPlainSharedMemory;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return kMaxSharedMemory;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return kMaxSharedMemory + 1024;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
      return 1980000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return 5120;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
      return 1;
    default:
      return 0;
  }
}

inline Status select_device(int device) {
  if (device < 0 || device >= device_count()) return refuse(cudaErrorInvalidDevice, "a device that is not there");
  current_device = device;
  return {};
}

inline CUcontext context_of(int device) { return CUcontext(intptr_t(device + 1)); }

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  return (*count = device_count()) ? Status{} : refuse(cudaErrorNoDevice, "to run with no visible device");
}
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return select_device(device); }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return *value = attribute(which), cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  strcpy(device->name, "Mock H100");  // not a real name, which would pick that GPU's tuning table
  device->totalGlobalMem = kMemory;
  std::copy_n(kMaxGrid, 3, device->maxGridSize);
  std::copy_n(kMaxBlock, 3, device->maxThreadsDim);
  device->major = attribute(cudaDevAttrComputeCapabilityMajor);
  device->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  device->warpSize = attribute(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  device->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  device->regsPerBlock = device->regsPerMultiprocessor = kRegisters;
  device->sharedMemPerBlock = kPlainSharedMemory;
  device->sharedMemPerBlockOptin = kMaxSharedMemory;
  device->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  device->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  device->unifiedAddressing = 1;
  return cudaSuccess;
}

// torch asks for many functions that it never calls, so one that this header lacks fails only when it is called.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  static int (*lacking)() = [] { return mockLacks("a function of a newer driver"); };
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(lacking);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// NVRTC asks for the driver's cache this way, and does without it.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuLogsRegisterCallback(CUlogsCallback, void*, CUlogsCallbackHandle*) { return CUDA_SUCCESS; }
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle) { return CUDA_SUCCESS; }
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) { return *count = device_count(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return *value = attribute(which), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = context_of(current_device), CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return select_device(intptr_t(context) - 1); }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = current_device, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = context_of(device), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, CUDA_SUCCESS;
}
}
