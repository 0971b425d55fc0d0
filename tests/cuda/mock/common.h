// What every part of the mock uses: the lock, errors, and the current device.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

// No state is ever destroyed, since torch's threads and destructors still call in while the process ends.
template <class T>
T& forever() {
  return *new T();
}

inline auto& state_mutex = forever<std::recursive_mutex>();
#define LOCKED std::lock_guard<std::recursive_mutex> lock(state_mutex)

inline thread_local int current_device = 0;
inline thread_local int last_error = 0;
inline thread_local char last_reason[512] = "";

// The runtime and the driver give an error the same number, so one function can serve both.
struct Status {
  int code = 0;
  operator cudaError_t() const {
    if (code) last_error = code;
    return cudaError_t(code);
  }
  operator CUresult() const { return CUresult(code); }
};

inline Status refuse(int code, const std::string& reason) {
  snprintf(last_reason, sizeof last_reason, "the mock refuses %s", reason.c_str());
  return {code};
}

#define TRY(call) \
  if (Status status = (call); status.code) return status

template <class Numbers>
std::string json_list(const Numbers& numbers) {
  std::string text;
  for (auto number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return "[" + text + "]";
}

extern "C" {

int mockLacks(const char* function) {
  fprintf(stderr, "The CUDA mock lacks %s.\n", function);
  return last_error = refuse(cudaErrorNotSupported, function).code;
}

cudaError_t cudaPeekAtLastError() { return cudaError_t(last_error); }
cudaError_t cudaGetLastError() { return cudaError_t(std::exchange(last_error, 0)); }
const char* cudaGetErrorString(cudaError_t) { return last_reason; }
const char* cudaGetErrorName(cudaError_t) { return "an error of the mock"; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = last_reason, CUDA_SUCCESS; }
}
