// What library.py calls. A kernel is a struct of its arguments, all of them 64-bit words, with a method `run`.
#pragma once

#include "runtime.h"

#define EP_EXPORT extern "C" __attribute__((visibility("default")))

#define EP_KERNEL(name, Kernel) \
  EP_EXPORT ep_ops::Status name(const void* arguments, int bytes) { return ep_ops::enter<Kernel>(arguments, bytes); }

namespace ep_ops {

template <class Kernel>
Status enter(const void* arguments, int bytes) {
  try {
    require(bytes == sizeof(Kernel), Status::kBadCall);
    load<Kernel>(arguments).run();
  } catch (Status status) {
    return status;
  } catch (const std::bad_alloc&) {
    return Status::kNoMemory;
  }
  return Status::kOk;
}

}  // namespace ep_ops

// NOLINTNEXTLINE(misc-definitions-in-headers): a library is one translation unit
EP_EXPORT void bind_torch(const ep_ops::Torch* functions) { ep_ops::torch = *functions; }
