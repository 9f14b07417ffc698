/* libcublas. Calls that are not here succeed and do nothing. */
#include "core.h"

enum { NOT_INITIALIZED = 1, ALLOC_FAILED = 3 };
typedef struct {
    void *stream;
    int math_mode, pointer_mode;
} Handle;

/* The first handle stands for all that cuBLAS and lazily loaded kernels take outside torch. */
int cublasCreate_v2(Handle **out) {
    static char charged[NG_MAX_CARDS];
    if (ng_enter(__func__)) return NOT_INITIALIZED;
    if (!charged[ng_device()] &&
        ng_charge(ng_device(), ng_setting("NULLGPU_BLAS_MIB", 72) * MIB, "cuBLAS"))
        return ALLOC_FAILED;
    charged[ng_device()] = 1;
    return *out = calloc(1, sizeof **out), 0;
}
int cublasSetStream_v2(Handle *h, void *stream) { return h->stream = stream, 0; }
int cublasGetStream_v2(Handle *h, void **out) { return *out = h->stream, 0; }
int cublasSetMathMode(Handle *h, int mode) { return h->math_mode = mode, 0; }
int cublasGetMathMode(Handle *h, int *out) { return *out = h->math_mode, 0; }
int cublasSetPointerMode_v2(Handle *h, int mode) { return h->pointer_mode = mode, 0; }
int cublasGetPointerMode_v2(Handle *h, int *out) { return *out = h->pointer_mode, 0; }
int cublasGemmEx(Handle *h) { return ng_launch(__func__, h->stream); }
int cublasGemmStridedBatchedEx(Handle *h) { return ng_launch(__func__, h->stream); }
int cublasSgemm_v2(Handle *h) { return ng_launch(__func__, h->stream); }
const char *cublasGetStatusString(int status) {
    return status ? "the resource allocation failed" : "success";
}
