/* libcuda. Calls that are not here succeed and do nothing. */
#include "core.h"

#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>

#define API CUresult
#define READY TRY(ng_ready())
#define BOUND                                  \
    do {                                       \
        READY;                                 \
        if (!ng_bound()) return NG_NO_CONTEXT; \
    } while (0)
#define POINTER(address) ((void *)(uintptr_t)(address))

/* A context is its device, and there is only the primary one. */
static char contexts[NG_MAX_CARDS];
static CUcontext context_of(int device) { return (CUcontext)&contexts[device]; }
static int device_of(CUcontext context) { return context ? (char *)context - contexts : -1; }

API cuInit(unsigned flags) { return ng_init(__func__); }
API cuDriverGetVersion(int *out) { return *out = ng_setting("NULLGPU_DRIVER", 13020), 0; }
API cuGetErrorName(CUresult error, const char **out) { return *out = ng_error(error, 1), 0; }
API cuGetErrorString(CUresult error, const char **out) { return *out = ng_error(error, 2), 0; }

/* NVIDIA's own libraries, and any that link the runtime statically, need these private tables. */
API cuGetExportTable(const void **out, const CUuuid *id) {
    Dl_info caller = {0};
    dladdr(__builtin_return_address(0), &caller);
    ng_log("REFUSED cuGetExportTable to %s", caller.dli_fname);
    return *out = NULL, NG_UNSUPPORTED;
}

API cuGetProcAddress(const char *name, void **out, int version, cuuint64_t flags,
                     CUdriverProcAddressQueryResult *status) {
    static void *self;
    char newer[200];
    if (!self) self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    /* These got a second form with other arguments in CUDA 13. */
    int old =
        version < 13000 && (!strcmp(name, "cuCtxGetDevice") || !strcmp(name, "cuCtxSynchronize"));
    *out = NULL;
    for (int n = old ? 1 : 4; n > 1 && !*out; n--)
        snprintf(newer, sizeof newer, "%s_v%d", name, n), *out = dlsym(self, newer);
    if (!*out) *out = dlsym(self, name);
    if (status) *status = *out ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}

/* Devices and contexts */

API cuDeviceGetCount(int *out) {
    READY;
    return *out = ng_device_count(), 0;
}
API cuDeviceGet(CUdevice *out, int ordinal) {
    READY;
    return ng_card_of(*out = ordinal) < 0 ? NG_BAD_DEVICE : 0;
}
API cuDeviceGetName(char *out, int size, CUdevice d) {
    READY;
    return snprintf(out, size, "%s", ng_card(ng_card_of(d))->name), 0;
}
#undef cuDeviceGetUuid
API cuDeviceGetUuid_v2(CUuuid *out, CUdevice d) {
    READY;
    return ng_uuid(ng_card_of(d), (unsigned char *)out->bytes), 0;
}
API cuDeviceGetAttribute(int *out, CUdevice_attribute which, CUdevice d) {
    READY;
    return ng_attribute(out, which, d);
}
API cuDeviceTotalMem(size_t *out, CUdevice d) {
    READY;
    const Card *c = ng_card(ng_card_of(d));
    return *out = c->total - c->reserved, 0;
}
API cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice d) {
    READY;
    TRY(ng_retain(d, __func__));
    return *out = context_of(d), 0;
}
API cuDevicePrimaryCtxGetState(CUdevice d, unsigned *flags, int *active) {
    READY;
    return *flags = 0, *active = ng_has_context(d), 0;
}
API cuCtxGetCurrent(CUcontext *out) {
    READY;
    return *out = ng_bound() ? context_of(ng_device()) : NULL, 0;
}
API cuCtxSetCurrent(CUcontext context) {
    READY;
    return ng_bind(device_of(context)), 0;
}
API cuCtxGetDevice(CUdevice *out) {
    BOUND;
    return *out = ng_device(), 0;
}
API cuCtxGetDevice_v2(CUdevice *out, CUcontext context) {
    return context ? *out = device_of(context), 0 : cuCtxGetDevice(out);
}
API cuCtxGetLimit(size_t *out, CUlimit limit) { return *out = 1 << 30, 0; }
API cuCtxSynchronize(void) {
    BOUND;
    return ng_sync(NULL, 1);
}

static __thread int stack[16], depth;
API cuCtxPushCurrent(CUcontext context) {
    return stack[depth++ % 16] = ng_bound() ? ng_device() : -1, cuCtxSetCurrent(context);
}
API cuCtxPopCurrent(CUcontext *out) {
    if (out) cuCtxGetCurrent(out);
    return ng_bind(depth ? stack[--depth % 16] : -1), 0;
}

/* Memory */

API cuMemGetInfo(size_t *free_bytes, size_t *total) {
    BOUND;
    return ng_mem_info(free_bytes, total);
}
API cuMemAlloc(CUdeviceptr *out, size_t size) {
    BOUND;
    return ng_alloc((void **)out, size, 0, NG_DEVICE);
}
API cuMemHostAlloc(void **out, size_t size, unsigned flags) {
    BOUND;
    return ng_alloc(out, size, 0, NG_PINNED);
}
API cuMemHostGetDevicePointer(CUdeviceptr *out, void *host, unsigned flags) {
    return *out = (uintptr_t)host, 0;
}
API cuMemFree(CUdeviceptr base) { return ng_free(POINTER(base)); }
API cuMemFreeHost(void *base) { return ng_free(base); }
API cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t n, CUstream s) {
    return ng_copy(POINTER(to), POINTER(from), n, s);
}
API cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t n) {
    return ng_copy(POINTER(to), from, n, NULL);
}
API cuMemcpyDtoH(void *to, CUdeviceptr from, size_t n) {
    return ng_copy(to, POINTER(from), n, NULL);
}
API cuMemsetD8(CUdeviceptr to, unsigned char value, size_t n) {
    return ng_fill(POINTER(to), value, n, NULL);
}
API cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t n, CUstream s) {
    return ng_fill(POINTER(to), value, n, s);
}

API cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
    Range range;
    if (!ng_find(POINTER(address), &range)) return NG_NOT_FOUND;
    if (base) *base = (uintptr_t)range.base;
    if (size) *size = range.size;
    return 0;
}

API cuPointerGetAttribute(void *out, CUpointer_attribute which, CUdeviceptr address) {
    Range range;
    if (!ng_find(POINTER(address), &range)) return NG_INVALID;
    int on_host = range.kind == NG_PINNED || range.kind == NG_REGISTERED;
    switch (which) {
        case CU_POINTER_ATTRIBUTE_CONTEXT:
            return *(CUcontext *)out = context_of(range.device), 0;
        case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
            return *(unsigned *)out = on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE, 0;
        case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
        case CU_POINTER_ATTRIBUTE_HOST_POINTER:
            return *(CUdeviceptr *)out = address, 0;
        case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
            return *(int *)out = range.device, 0;
        case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
            return *(void **)out = range.base, 0;
        case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
            return *(size_t *)out = range.size, 0;
        default:
            return ng_log("REFUSED pointer attribute %d", which), NG_UNSUPPORTED;
    }
}

/* Virtual memory. Physical memory lives until it is both released and unmapped. */

typedef struct {
    int device, references;
    size_t size;
} Physical;
typedef struct Mapping {
    CUdeviceptr address;
    size_t size;
    Physical *physical;
    struct Mapping *next;
} Mapping;
static Mapping *mappings;
static char mappings_lock;
static void lock_mappings(void) {
    while (__atomic_test_and_set(&mappings_lock, __ATOMIC_ACQUIRE)) {
    }
}
static void unlock_mappings(void) { __atomic_clear(&mappings_lock, __ATOMIC_RELEASE); }

API cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *p,
                                  CUmemAllocationGranularity_flags f) {
    READY;
    return *out = GRANULE, 0;
}
API cuMemAddressReserve(CUdeviceptr *out, size_t size, size_t alignment, CUdeviceptr wish,
                        unsigned long long flags) {
    READY;
    return ng_alloc((void **)out, size, alignment, NG_RESERVED);
}
API cuMemAddressFree(CUdeviceptr base, size_t size) { return ng_free(POINTER(base)); }
API cuMemSetAccess(CUdeviceptr base, size_t size, const CUmemAccessDesc *access, size_t count) {
    return 0;
}
API cuMemExportToShareableHandle(void *out, CUmemGenericAllocationHandle h,
                                 CUmemAllocationHandleType t, unsigned long long f) {
    return NG_UNSUPPORTED;
}

API cuMemCreate(CUmemGenericAllocationHandle *out, size_t size, const CUmemAllocationProp *p,
                unsigned long long flags) {
    READY;
    Physical physical = {p->location.id, 1,
                         p->location.type == CU_MEM_LOCATION_TYPE_DEVICE ? size : 0};
    if (!size || size % GRANULE) return NG_INVALID;
    if (physical.size && ng_card_of(physical.device) < 0) return NG_BAD_DEVICE;
    if (physical.size) TRY(ng_charge(physical.device, size, "cuMemCreate"));
    return *out = (uintptr_t)memcpy(malloc(sizeof physical), &physical, sizeof physical), 0;
}

API cuMemRelease(CUmemGenericAllocationHandle handle) {
    Physical *physical = POINTER(handle);
    if (__sync_sub_and_fetch(&physical->references, 1)) return 0;
    if (physical->size) ng_charge(physical->device, -physical->size, "");
    return free(physical), 0;
}

API cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
             unsigned long long flags) {
    Mapping *mapping = malloc(sizeof *mapping);
    lock_mappings();
    *mapping = (Mapping){address, size, POINTER(handle), mappings};
    __sync_add_and_fetch(&mapping->physical->references, 1);
    mappings = mapping;
    unlock_mappings();
    return 0;
}

API cuMemUnmap(CUdeviceptr address, size_t size) {
    lock_mappings();
    for (Mapping **link = &mappings, *m; (m = *link);) {
        if (m->address < address || m->address >= address + size) {
            link = &m->next;
            continue;
        }
        madvise(POINTER(m->address), m->size, MADV_DONTNEED);
        cuMemRelease((uintptr_t)m->physical);
        *link = m->next;
        free(m);
    }
    unlock_mappings();
    return 0;
}

/* Streams and events */

API cuStreamCreate(CUstream *out, unsigned flags) {
    BOUND;
    return *out = ng_stream_new(0), 0;
}
API cuStreamCreateWithPriority(CUstream *out, unsigned flags, int priority) {
    BOUND;
    return *out = ng_stream_new(priority), 0;
}
API cuStreamGetCtx(CUstream s, CUcontext *out) { return cuCtxGetCurrent(out); }
API cuStreamSynchronize(CUstream s) { return ng_sync(s, 0); }
API cuStreamWaitEvent(CUstream s, CUevent event, unsigned flags) { return ng_event_wait(s, event); }
API cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *out) {
    Graph *g = ng_capturing(s);
    return *out = g ? 1 + g->broken : 0, 0;
}
API cuEventCreate(CUevent *out, unsigned flags) {
    BOUND;
    return *out = ng_event_new(), 0;
}
API cuEventRecord(CUevent event, CUstream s) { return ng_event_record(event, s); }
API cuEventElapsedTime(float *out, CUevent start, CUevent end) {
    return *out = ng_elapsed_ms(start, end), 0;
}

/* Kernels: a function is its name. */

API cuModuleLoadData(CUmodule *out, const void *image) {
    BOUND;
    return *out = malloc(1), 0;
}
API cuModuleLoad(CUmodule *out, const char *path) { return cuModuleLoadData(out, path); }
API cuModuleLoadDataEx(CUmodule *out, const void *image, unsigned n, CUjit_option *o, void **v) {
    return cuModuleLoadData(out, image);
}
API cuModuleUnload(CUmodule module) { return 0; }
API cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name) {
    return *out = (CUfunction)strdup(name), 0;
}
API cuLibraryLoadData(CUlibrary *out, const void *code, CUjit_option *a, void **b, unsigned n,
                      CUlibraryOption *c, void **d, unsigned m) {
    return *out = malloc(1), 0;
}
API cuLibraryGetKernel(CUkernel *out, CUlibrary library, const char *name) {
    return *out = (CUkernel)strdup(name), 0;
}
API cuKernelGetFunction(CUfunction *out, CUkernel kernel) { return *out = (CUfunction)kernel, 0; }
API cuFuncSetAttribute(CUfunction f, CUfunction_attribute which, int value) { return 0; }
API cuFuncSetCacheConfig(CUfunction f, CUfunc_cache config) { return 0; }
API cuFuncGetAttribute(int *out, CUfunction_attribute which, CUfunction f) {
    return *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
                  : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                   : 0,
           0;
}
API cuOccupancyMaxActiveBlocksPerMultiprocessor(int *out, CUfunction f, int block, size_t shared) {
    return *out = 2, 0;
}
API cuOccupancyMaxActiveClusters(int *out, CUfunction f, const CUlaunchConfig *c) {
    return *out = 16, 0;
}
API cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, CUstream s, void **args, void **extra) {
    BOUND;
    return ng_launch((const char *)f, s);
}
API cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **args, void **extra) {
    return cuLaunchKernel(f, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                          c->blockDimZ, 0, c->hStream, args, extra);
}
