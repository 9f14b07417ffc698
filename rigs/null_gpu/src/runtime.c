/* libcudart. Calls that are not here succeed and do nothing. */
#include "core.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

static __thread int last_error;
static int note(int result) { return result ? (last_error = result) : 0; }

/* The real runtime loads the driver at its first call. */
static void *driver(void) {
    static void *handle;
    return handle ? handle : (handle = dlopen("libcuda.so.1", RTLD_NOW));
}

#define CHECK(call) TRY(note(call))
#define INIT CHECK((driver(), ng_init(__func__)))
#define ENTER CHECK((driver(), ng_enter(__func__)))
#define API cudaError_t

API cudaGetLastError(void) {
    int error = last_error;
    return last_error = 0, error;
}
API cudaPeekAtLastError(void) { return last_error; }
const char *cudaGetErrorName(cudaError_t error) { return ng_error(error, 0); }
const char *cudaGetErrorString(cudaError_t error) { return ng_error(error, 2); }
API cudaRuntimeGetVersion(int *out) { return *out = CUDART_VERSION, 0; }
API cudaDriverGetVersion(int *out) {
    return driver(), *out = ng_setting("NULLGPU_DRIVER", 13020), 0;
}

API cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version,
                                     unsigned long long flags,
                                     enum cudaDriverEntryPointQueryResult *status) {
    int (*get)(const char *, void **, int, uint64_t, void *) =
        dlsym(driver(), "cuGetProcAddress_v2");
    INIT;
    return note(get(name, out, version, flags, status));
}
API cudaGetDriverEntryPoint(const char *name, void **out, unsigned long long flags,
                            enum cudaDriverEntryPointQueryResult *status) {
    return cudaGetDriverEntryPointByVersion(name, out, CUDART_VERSION, flags, status);
}

/* Devices */

API cudaGetDeviceCount(int *out) {
    *out = 0;
    INIT;
    return *out = ng_device_count(), 0;
}
API cudaGetDevice(int *out) {
    INIT;
    return *out = ng_device(), 0;
}
API cudaSetDevice(int device) {
    CHECK((driver(), ng_retain(device, __func__)));
    return ng_bind(device), 0;
}
API cudaDeviceSynchronize(void) {
    ENTER;
    return note(ng_sync(NULL, 1));
}
API cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr which, int device) {
    INIT;
    return note(ng_attribute(out, which, device));
}
API cudaDeviceCanAccessPeer(int *out, int a, int b) {
    INIT;
    return *out = a != b && ng_setting("NULLGPU_P2P", 0), 0;
}
API cudaDeviceGetStreamPriorityRange(int *least, int *most) {
    ENTER;
    if (least) *least = 0;
    if (most) *most = -5;
    return 0;
}
API cudaDeviceGetLimit(size_t *out, enum cudaLimit limit) { return *out = 1024, 0; }
API cudaDeviceGetPCIBusId(char *out, int size, int device) {
    INIT;
    return snprintf(out, size, "0000:%02X:00.0", 1 + ng_card_of(device)), 0;
}

API cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
    INIT;
    const Card *card = ng_card(ng_card_of(device));
    if (!card) return note(NG_BAD_DEVICE);
    memset(p, 0, sizeof *p);
    strcpy(p->name, card->name);
    ng_uuid(ng_card_of(device), (unsigned char *)p->uuid.bytes);
    p->totalGlobalMem = card->total - card->reserved;
    int value;
#define SET(field, name) ng_attribute(&value, cudaDevAttr##name, device), p->field = value
    SET(major, ComputeCapabilityMajor);
    SET(minor, ComputeCapabilityMinor);
    SET(integrated, Integrated);
    SET(multiProcessorCount, MultiProcessorCount);
    SET(warpSize, WarpSize);
    SET(pciBusID, PciBusId);
    SET(maxThreadsPerBlock, MaxThreadsPerBlock);
    SET(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor);
    SET(maxThreadsDim[0], MaxBlockDimX);
    SET(maxThreadsDim[1], MaxBlockDimY);
    SET(maxThreadsDim[2], MaxBlockDimZ);
    SET(maxGridSize[0], MaxGridDimX);
    SET(maxGridSize[1], MaxGridDimY);
    SET(maxGridSize[2], MaxGridDimZ);
    SET(sharedMemPerBlock, MaxSharedMemoryPerBlock);
    SET(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
    SET(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor);
    SET(totalConstMem, TotalConstantMemory);
    SET(reservedSharedMemPerBlock, ReservedSharedMemoryPerBlock);
    SET(regsPerBlock, MaxRegistersPerBlock);
    SET(regsPerMultiprocessor, MaxRegistersPerMultiprocessor);
    SET(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor);
    SET(memPitch, MaxPitch);
    SET(textureAlignment, TextureAlignment);
    SET(l2CacheSize, L2CacheSize);
    SET(memoryBusWidth, GlobalMemoryBusWidth);
    SET(canMapHostMemory, CanMapHostMemory);
    SET(managedMemory, ManagedMemory);
    SET(unifiedAddressing, UnifiedAddressing);
    SET(concurrentKernels, ConcurrentKernels);
    SET(cooperativeLaunch, CooperativeLaunch);
    SET(clusterLaunch, ClusterLaunch);
    SET(streamPrioritiesSupported, StreamPrioritiesSupported);
    SET(hostRegisterSupported, HostRegisterSupported);
    return 0;
}

/* Memory */

API cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    ENTER;
    return ng_mem_info(free_bytes, total);
}
API cudaMalloc(void **out, size_t size) {
    ENTER;
    return note(ng_alloc(out, size, 0, NG_DEVICE));
}
API cudaMallocAsync(void **out, size_t size, cudaStream_t s) { return cudaMalloc(out, size); }
API cudaMallocManaged(void **out, size_t size, unsigned flags) { return cudaMalloc(out, size); }
API cudaHostAlloc(void **out, size_t size, unsigned flags) {
    ENTER;
    return note(ng_alloc(out, size, 0, NG_PINNED));
}
API cudaMallocHost(void **out, size_t size) { return cudaHostAlloc(out, size, 0); }
API cudaHostRegister(void *base, size_t size, unsigned flags) {
    ENTER;
    return ng_register(base, size);
}
API cudaHostGetDevicePointer(void **out, void *host, unsigned flags) { return *out = host, 0; }
API cudaFree(void *base) {
    ENTER;
    return note(ng_free(base));
}
API cudaFreeAsync(void *base, cudaStream_t s) { return cudaFree(base); }
API cudaFreeHost(void *base) { return cudaFree(base); }
API cudaHostUnregister(void *base) { return cudaFree(base); }

API cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *pointer) {
    Range range;
    INIT;
    out->type = cudaMemoryTypeUnregistered, out->device = cudaInvalidDeviceId;
    out->devicePointer = NULL, out->hostPointer = (void *)pointer;
    if (!ng_find(pointer, &range)) return 0;
    int on_host = range.kind == NG_PINNED || range.kind == NG_REGISTERED;
    out->type = on_host ? cudaMemoryTypeHost : cudaMemoryTypeDevice, out->device = range.device;
    out->devicePointer = (void *)pointer, out->hostPointer = on_host ? (void *)pointer : NULL;
    return 0;
}

API cudaMemcpyAsync(void *to, const void *from, size_t n, enum cudaMemcpyKind k, cudaStream_t s) {
    ENTER;
    return ng_copy(to, from, n, s);
}
API cudaMemcpy(void *to, const void *from, size_t n, enum cudaMemcpyKind k) {
    return cudaMemcpyAsync(to, from, n, k, 0);
}
API cudaMemcpyPeerAsync(void *to, int a, const void *from, int b, size_t n, cudaStream_t s) {
    ENTER;
    return ng_copy(to, from, n, s);
}
API cudaMemcpy2DAsync(void *to, size_t a, const void *from, size_t b, size_t w, size_t h,
                      enum cudaMemcpyKind k, cudaStream_t s) {
    ENTER;
    return ng_copy_2d(to, a, from, b, w, h, s);
}
API cudaMemsetAsync(void *to, int value, size_t n, cudaStream_t s) {
    ENTER;
    return ng_fill(to, value, n, s);
}
API cudaMemset(void *to, int value, size_t n) { return cudaMemsetAsync(to, value, n, 0); }

/* Another process gets blank memory of its own, which is not charged. */
API cudaIpcGetMemHandle(cudaIpcMemHandle_t *out, void *pointer) {
    Range range;
    if (!ng_find(pointer, &range)) return note(NG_INVALID);
    return memset(out, 0, sizeof *out), memcpy(out, &range, sizeof range), 0;
}
API cudaIpcOpenMemHandle(void **out, cudaIpcMemHandle_t handle, unsigned flags) {
    Range range;
    ENTER;
    memcpy(&range, &handle, sizeof range);
    return note(ng_alloc(out, range.size, 0, NG_RESERVED));
}
API cudaIpcCloseMemHandle(void *base) { return cudaFree(base); }

/* Streams and events */

API cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority) {
    ENTER;
    return *out = ng_stream_new(priority), 0;
}
API cudaStreamCreateWithFlags(cudaStream_t *out, unsigned flags) {
    return cudaStreamCreateWithPriority(out, flags, 0);
}
API cudaStreamCreate(cudaStream_t *out) { return cudaStreamCreateWithPriority(out, 0, 0); }
API cudaStreamGetPriority(cudaStream_t s, int *out) { return *out = ng_stream_priority(s), 0; }
API cudaStreamGetFlags(cudaStream_t s, unsigned *out) { return *out = cudaStreamNonBlocking, 0; }
API cudaStreamDestroy(cudaStream_t s) { return 0; }
API cudaStreamQuery(cudaStream_t s) {
    ENTER;
    return note(ng_sync(s, 0));
}
API cudaStreamSynchronize(cudaStream_t s) {
    ENTER;
    return note(ng_sync(s, 0));
}
API cudaStreamWaitEvent(cudaStream_t s, cudaEvent_t event, unsigned flags) {
    return ng_event_wait(s, event);
}
API cudaLaunchHostFunc(cudaStream_t s, cudaHostFn_t call, void *data) {
    if (!ng_capturing(s)) call(data);
    return 0;
}
API cudaStreamAddCallback(cudaStream_t s, cudaStreamCallback_t call, void *data, unsigned flags) {
    return call(s, 0, data), 0;
}
API cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags) {
    ENTER;
    return *out = ng_event_new(), 0;
}
API cudaEventCreate(cudaEvent_t *out) { return cudaEventCreateWithFlags(out, 0); }
API cudaEventDestroy(cudaEvent_t event) { return free(event), 0; }
API cudaEventRecord(cudaEvent_t event, cudaStream_t s) { return ng_event_record(event, s); }
API cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t s, unsigned flags) {
    return ng_event_record(event, s);
}
API cudaEventQuery(cudaEvent_t event) { return 0; }
API cudaEventSynchronize(cudaEvent_t event) { return 0; }
API cudaEventElapsedTime(float *out, cudaEvent_t start, cudaEvent_t end) {
    return *out = ng_elapsed_ms(start, end), 0;
}

/* Graphs */

API cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    static __thread enum cudaStreamCaptureMode own;
    enum cudaStreamCaptureMode old = own;
    return own = *mode, *mode = old, 0;
}
API cudaStreamBeginCapture(cudaStream_t s, enum cudaStreamCaptureMode mode) {
    ENTER;
    return note(ng_capture_begin(s));
}
API cudaStreamEndCapture(cudaStream_t s, cudaGraph_t *out) {
    return note(ng_capture_end(s, (Graph **)out));
}
API cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *out) {
    ENTER;
    Graph *graph = ng_capturing(s);
    return *out = graph ? 1 + graph->broken : 0, 0;
}
API cudaStreamGetCaptureInfo(cudaStream_t s, enum cudaStreamCaptureStatus *status,
                             unsigned long long *id, cudaGraph_t *out,
                             const cudaGraphNode_t **nodes,
#if CUDART_VERSION >= 13000
                             const cudaGraphEdgeData **edges,
#endif
                             size_t *count) {
    Graph *graph = ng_capturing(s);
    if (graph && id) *id = graph->id;
    if (graph && out) *out = (cudaGraph_t)graph;
    if (nodes) *nodes = NULL;
    if (count) *count = 0;
    return cudaStreamIsCapturing(s, status);
}
API cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    return *count = nodes ? 0 : ((Graph *)graph)->nodes, 0;
}
API cudaGraphInstantiate(cudaGraphExec_t *out, cudaGraph_t graph, unsigned long long flags) {
    return note(ng_instantiate((void **)out, (Graph *)graph));
}
API cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph,
                                  unsigned long long flags) {
    return cudaGraphInstantiate(out, graph, flags);
}
API cudaGraphExecDestroy(cudaGraphExec_t exec) { return ng_exec_destroy(exec); }
API cudaGraphDestroy(cudaGraph_t graph) { return 0; }
API cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t s) { return ng_launch("a graph", s); }

/* Kernels. Libraries register theirs as they are loaded, which must not initialise CUDA. */

static __thread struct {
    dim3 grid, block;
    size_t shared;
    void *stream;
} pending;

void **__cudaRegisterFatBinary(void *binary) {
    static void *handle;
    return &handle;
}
void __cudaRegisterFatBinaryEnd(void **handle) {}
void __cudaUnregisterFatBinary(void **handle) {}
void __cudaRegisterFunction(void) {}
void __cudaRegisterVar(void) {}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    return pending = (typeof(pending)){grid, block, shared, stream}, 0;
}
API __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    return *grid = pending.grid, *block = pending.block, *shared = pending.shared,
           *stream = pending.stream, 0;
}
API __cudaGetKernel(const void **out, const void *function) { return *out = function, 0; }
API cudaGetKernel(cudaKernel_t *out, const void *function) {
    return *out = (cudaKernel_t)function, 0;
}
API cudaGetFuncBySymbol(cudaFunction_t *out, const void *function) {
    return *out = (cudaFunction_t)function, 0;
}
API cudaLaunchKernel(const void *f, dim3 grid, dim3 block, void **args, size_t shared,
                     cudaStream_t s) {
    ENTER;
    return ng_launch("a built-in kernel", s);
}
API __cudaLaunchKernel(const void *f, dim3 grid, dim3 block, void **args, size_t shared,
                       cudaStream_t s) {
    return cudaLaunchKernel(f, grid, block, args, shared, s);
}
API cudaLaunchCooperativeKernel(const void *f, dim3 grid, dim3 block, void **args, size_t shared,
                                cudaStream_t s) {
    return cudaLaunchKernel(f, grid, block, args, shared, s);
}
API cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *f, void **args) {
    return cudaLaunchKernel(f, c->gridDim, c->blockDim, args, 0, c->stream);
}
API cudaFuncSetAttribute(const void *f, enum cudaFuncAttribute which, int value) {
    ENTER;
    return 0;
}

API cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *f) {
    ENTER;
    const Card *card = ng_card(ng_card_of(ng_device()));
    /* Its tail has grown over the releases, and the caller may have an older one. */
    memset(out, 0, offsetof(struct cudaFuncAttributes, preferredShmemCarveout));
    out->maxThreadsPerBlock = 1024, out->numRegs = 32, out->maxDynamicSharedSizeBytes = 48 << 10;
    /* CUB refuses an architecture that its library was not built for, as on x86-64 is Thor's. */
    int major = card->major == 11 ? 10 : card->major;
    out->ptxVersion = out->binaryVersion = major * 10 + (major == 7 ? card->minor : 0);
    return 0;
}
API cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *out, const void *f, int block,
                                                  size_t shared) {
    return *out = 2, 0;
}
API cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *out, const void *f, int block,
                                                           size_t shared, unsigned flags) {
    return *out = 2, 0;
}
API cudaOccupancyMaxActiveClusters(int *out, const void *f, const cudaLaunchConfig_t *c) {
    return *out = 16, 0;
}
