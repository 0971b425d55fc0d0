// Allocations and copies. As on a GPU, the host crashes if it follows a device pointer: the bytes lie at another
// address.
#pragma once

#include <sys/mman.h>

#include "device.h"
#include "streams.h"

struct Allocation {
  size_t size;
  char* bytes;  // where the host can reach them. They take no memory until they are written
  int device;   // or kPinned
};

constexpr int kPinned = -1;
inline auto& allocations = forever<std::map<const char*, Allocation>>();
inline auto& bytes_in_use = forever<std::map<int, size_t>>();

// The rest of the allocation, from this address on. For plain host memory, `bytes` is null.
inline Allocation from(const void* address) {
  LOCKED;
  auto next = allocations.upper_bound(static_cast<const char*>(address));
  if (next == allocations.begin()) return {};
  auto [start, found] = *--next;
  size_t offset = static_cast<const char*>(address) - start;
  return offset < found.size ? Allocation{found.size - offset, found.bytes + offset, found.device} : Allocation{};
}

inline char* map_pages(size_t size, int access) {
  return static_cast<char*>(mmap(nullptr, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

inline Status allocate(void** address, size_t size, int device, const char* name) {
  LOCKED;
  *address = nullptr;
  TRY(check_unsafe_call(name));
  if (size > kMemory - bytes_in_use[device]) return refuse(cudaErrorMemoryAllocation, "an allocation: out of memory");
  if (size == 0) return {};
  char* bytes = map_pages(size, PROT_READ | PROT_WRITE);
  char* start = device == kPinned ? bytes : map_pages(size, PROT_NONE);
  allocations[start] = {size, bytes, device};
  bytes_in_use[device] += size;
  *address = start;
  return {};
}

inline Status release(void* address, const char* name) {
  LOCKED;
  TRY(check_unsafe_call(name));
  auto found = allocations.find(static_cast<char*>(address));
  if (found == allocations.end())
    return address ? refuse(cudaErrorInvalidValue, "to free an unknown address") : Status{};
  auto [size, bytes, device] = found->second;
  munmap(address, size);
  if (bytes != address) munmap(bytes, size);
  bytes_in_use[device] -= size;
  allocations.erase(found);
  return {};
}

// Larger copies are left out. Nothing reads their values, and a real model's weights would fill the host's memory.
constexpr size_t kMostCopied = 16 << 20;

extern "C" {

char* mockHostAddress(const void* address) {
  char* bytes = from(address).bytes;
  return bytes ? bytes : const_cast<char*>(static_cast<const char*>(address));
}

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size, current_device, "cudaMalloc"); }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return allocate(address, size, kPinned, "cudaHostAlloc");
}
cudaError_t cudaFree(void* address) { return release(address, "cudaFree"); }
cudaError_t cudaFreeHost(void* address) { return release(address, "cudaFreeHost"); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  LOCKED;
  return *total = kMemory, *free = kMemory - bytes_in_use[current_device], cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  Allocation found = from(address);
  *attributes = {};
  attributes->type = !found.bytes              ? cudaMemoryTypeUnregistered
                     : found.device == kPinned ? cudaMemoryTypeHost
                                               : cudaMemoryTypeDevice;
  attributes->device = std::max(found.device, 0);
  attributes->devicePointer = found.bytes ? const_cast<void*>(address) : nullptr;
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return Status{mockLacks("this attribute of a pointer")};
  if (!from(reinterpret_cast<void*>(address)).bytes) return refuse(CUDA_ERROR_INVALID_VALUE, "a pointer to the host");
  return *static_cast<CUdeviceptr*>(value) = address, CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  LOCKED;
  for (Allocation side : {from(target), from(source)})
    if (side.bytes && size > side.size) return refuse(cudaErrorInvalidValue, "a copy past the end of an allocation");
  // A copy into pageable memory returns only when it is done.
  if (size && !from(target).bytes) TRY(host_waits(stream, "a copy to pageable memory"));
  TRY(enqueue(stream, "copy",
              kind == cudaMemcpyHostToDevice   ? "upload"
              : kind == cudaMemcpyDeviceToHost ? "download"
                                               : "on the device"));
  if (size <= kMostCopied && !stream_of(stream).capture)
    memmove(mockHostAddress(target), mockHostAddress(source), size);
  if (kind == cudaMemcpyDeviceToHost && getenv("MOCK_CUDA_ZEROS")) memset(mockHostAddress(target), 0, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  TRY(host_waits(nullptr, "cudaMemcpy"));
  return cudaMemcpyAsync(target, source, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  LOCKED;
  if (size > from(target).size) return refuse(cudaErrorInvalidValue, "a memset past the end of an allocation");
  TRY(enqueue(stream, "copy", "memset"));
  if (size <= kMostCopied && !stream_of(stream).capture) memset(mockHostAddress(target), value, size);
  return cudaSuccess;
}
}
