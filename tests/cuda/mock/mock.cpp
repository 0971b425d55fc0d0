// The whole mock, as one library. Its parts are headers, so that NVIDIA's are parsed once.
#include "cublas.h"
#include "device.h"
#include "launch.h"
#include "memory.h"
#include "nccl.h"
#include "streams.h"
#include "tensor_map.h"
