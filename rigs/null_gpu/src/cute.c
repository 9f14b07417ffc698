/* CuTe DSL's runtime links CUDA's statically. Its kernels reach that through these wrappers, so
 * this library stands in front of it. Wrappers that are not here succeed and do nothing. */
#include "core.h"

#include <cuda_runtime_api.h>

int _cudaGetDevice(int *out) { return cudaGetDevice(out); }
int _cudaGetDeviceCount(int *out) { return cudaGetDeviceCount(out); }
int _cudaDeviceGetAttribute(int *out, int which, int device) {
    return cudaDeviceGetAttribute(out, which, device);
}
int _cudaLaunchKernelEx(const cudaLaunchConfig_t *c, const void *f, void **args) {
    return cudaLaunchKernelExC(c, f, args);
}
int _cudaLibraryLoadData(void **out) { return *out = malloc(1), 0; }
int _cudaLibraryGetKernel(void **out, void *library, const char *name) {
    return *out = strdup(name), 0;
}
int _cuDeviceGet(int *out, int ordinal) { return *out = ordinal, 0; }
int _cuKernelGetAttribute(int *out) { return *out = 0; }
