// The few functions of cuBLAS whose results torch reads. All others succeed and do nothing.
#pragma once

#include "common.h"

extern "C" {

int cublasCreate_v2(void** handle) { return *handle = new char, 0; }
int cublasLtCreate(void** handle) { return *handle = new char, 0; }

// The first seven arguments are the handle, the operation, four layouts and the preferences.
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}
}
