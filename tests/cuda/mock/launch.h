// Modules, kernels and their launches, which are checked and logged but never run. See cuLaunchKernel's documentation.
#pragma once

#include <fstream>
#include <iterator>
#include <unordered_map>

#include "cubin.h"
#include "memory.h"

struct CUmod_st {
  std::string image;
  int device = current_device;
};

struct CUfunc_st {
  const char* name = "";
  int device = -1;  // of its module. The runtime loads torch's own kernels on every device
  Needs needs;
  int dynamic_shared_memory = kPlainSharedMemory;  // the most, until the kernel opts in to more

  int max_threads() const { return std::min(kMaxThreads, kRegisters / ((needs.registers + 7) / 8 * 8) / 32 * 32); }
};

// torch's own kernels, by the address of their stub on the host.
inline auto& registered_kernels = forever<std::unordered_map<const void*, CUfunc_st>>();

inline CUfunc_st& registered(const void* stub) {
  LOCKED;
  return registered_kernels[stub];
}

inline Status allow_shared_memory(CUfunc_st& kernel, int bytes) {
  if (bytes + kernel.needs.static_shared_memory > kMaxSharedMemory)
    return refuse(cudaErrorInvalidValue, std::to_string(bytes) + " bytes of shared memory");
  kernel.dynamic_shared_memory = bytes;
  return {};
}

inline Status launch(const CUfunc_st& kernel, dim3 grid, dim3 block, size_t shared, cudaStream_t stream,
                     void** values) {
  LOCKED;
  auto refusal = [&](int code, const std::string& what) { return refuse(code, what + " for " + kernel.name); };
  unsigned blocks[] = {grid.x, grid.y, grid.z}, threads[] = {block.x, block.y, block.z};
  for (int axis = 0; axis < 3; axis++) {
    if (!blocks[axis] || blocks[axis] > unsigned(kMaxGrid[axis]))
      return refusal(cudaErrorInvalidValue, "the grid " + json_list(blocks));
    if (!threads[axis] || threads[axis] > unsigned(kMaxBlock[axis]))
      return refusal(cudaErrorInvalidValue, "the block " + json_list(threads));
  }
  int count = block.x * block.y * block.z;
  if (count > kMaxThreads || (kernel.needs.threads && kernel.needs.threads != block.x))
    return refusal(cudaErrorInvalidValue, "the block " + json_list(threads));
  if (count > kernel.max_threads()) return refusal(cudaErrorLaunchOutOfResources, "more registers than a block has");
  if (shared > size_t(kernel.dynamic_shared_memory))
    return refusal(cudaErrorInvalidValue, std::to_string(shared) + " bytes of shared memory");
  if (stream_of(stream).device != current_device || (kernel.device >= 0 && kernel.device != current_device))
    return refusal(cudaErrorInvalidResourceHandle, "a stream or a module of another device");

  std::vector<long> room;
  for (auto [index, size] : kernel.needs.parameters) {
    Allocation memory = size == sizeof(void*) ? from(*static_cast<void**>(values[index])) : Allocation{};
    if (memory.bytes && memory.device != kPinned && memory.device != current_device)
      return refusal(cudaErrorIllegalAddress, "a pointer to another device");
    room.push_back(memory.bytes ? long(memory.size) : -1);
  }
  std::string details = logging ? ", \"grid\": " + json_list(blocks) + ", \"room\": " + json_list(room) : "";
  return enqueue(stream, kernel.device < 0 ? "aten" : "kernel", kernel.name, details);
}

inline thread_local std::vector<cudaLaunchConfig_t> pending_launches;

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* data) {
  const char* image = static_cast<const char*>(data);
  if (strncmp(image, ELFMAG, SELFMAG)) return refuse(CUDA_ERROR_INVALID_IMAGE, "a module that is no cubin");
  return *module = new CUmod_st{{image, cubin_size(image)}}, CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return refuse(CUDA_ERROR_FILE_NOT_FOUND, std::string("the missing file ") + path);
  return cuModuleLoadData(module, std::string(std::istreambuf_iterator<char>(file), {}).c_str());
}

CUresult cuModuleUnload(CUmodule module) { return delete module, CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  Needs needs = read_cubin(module->image.data(), name);
  if (!needs.found) return refuse(CUDA_ERROR_NOT_FOUND, std::string("the unknown kernel ") + name);
  *kernel = new CUfunc_st{strdup(name), module->device, needs, kPlainSharedMemory - needs.static_shared_memory};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction kernel) {
  switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      *value = kernel->max_threads();
      break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      *value = kernel->needs.registers;
      break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      *value = kernel->needs.static_shared_memory;
      break;
    default:
      *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction kernel, CUfunction_attribute which, int value) {
  if (which > CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE)
    return refuse(CUDA_ERROR_INVALID_VALUE, "an attribute of a newer GPU");
  return which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? allow_shared_memory(*kernel, value) : Status{};
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void** values, void**) {
  return launch(*kernel, {x, y, z}, {block_x, block_y, block_z}, shared, stream, values);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction kernel, void** values, void**) {
  dim3 grid{how->gridDimX, how->gridDimY, how->gridDimZ}, block{how->blockDimX, how->blockDimY, how->blockDimZ};
  return launch(*kernel, grid, block, how->sharedMemBytes, how->hStream, values);
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** values, size_t shared,
                             cudaStream_t stream) {
  return launch(registered(stub), grid, block, shared, stream, values);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* stub, void** values) {
  return cudaLaunchKernel(stub, how->gridDim, how->blockDim, values, how->dynamicSmemBytes, how->stream);
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute which, int value) {
  return which == cudaFuncAttributeMaxDynamicSharedMemorySize ? allow_shared_memory(registered(stub), value) : Status{};
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = registered(stub).max_threads();
  attributes->numRegs = registered(stub).needs.registers;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return *blocks = 1, cudaSuccess;
}

// What nvcc's code calls, to register a library's kernels and for a launch with <<< >>>.
void** __cudaRegisterFatBinary(void*) { return new void*; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar(void**) {}
void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) { registered(stub).name = name; }
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return *kernel = stub, cudaSuccess; }

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return pending_launches.push_back({grid, block, shared, stream}), 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  cudaLaunchConfig_t how = pending_launches.back();
  pending_launches.pop_back();
  *grid = how.gridDim, *block = how.blockDim, *shared = how.dynamicSmemBytes, *stream = how.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** values, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, values, shared, stream);
}
}
