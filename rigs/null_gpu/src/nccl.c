/* libnccl. A communicator takes device memory. Ranks never meet, and no data moves between them. */
#include "core.h"

enum { CUDA_FAILED = 1 };
typedef struct {
    char bytes[128];
} Id;
typedef struct {
    int count, rank, device;
    uint64_t bytes;
} Comm;

int ncclGetVersion(int *out) { return *out = NCCL_VERSION, 0; }
int ncclGetUniqueId(Id *out) { return memset(out, 1, sizeof *out), 0; }
const char *ncclGetErrorString(int code) {
    return code ? "unhandled cuda error (run with NCCL_DEBUG=INFO for details)" : "no error";
}
const char *ncclGetLastError(Comm *comm) { return ""; }

int ncclCommInitRank(Comm **out, int count, Id id, int rank) {
    if (ng_enter(__func__)) return CUDA_FAILED;
    Comm comm = {count, rank, ng_device(),
                 count > 1 ? ng_setting("NULLGPU_NCCL_MIB", 400) * MIB : 0};
    if (ng_charge(comm.device, comm.bytes, "NCCL")) return CUDA_FAILED;
    ng_log("NCCL rank %d of %d", rank, count);
    return *out = memcpy(malloc(sizeof comm), &comm, sizeof comm), 0;
}
int ncclCommInitRankConfig(Comm **out, int count, Id id, int rank, void *config) {
    return ncclCommInitRank(out, count, id, rank);
}
int ncclCommSplit(Comm *comm, int color, int key, Comm **out, void *config) {
    return color < 0 ? *out = NULL, 0 : ncclCommInitRank(out, comm->count, (Id){0}, comm->rank);
}
int ncclCommDestroy(Comm *comm) {
    if (comm) ng_charge(comm->device, -comm->bytes, ""), comm->bytes = 0;
    return 0;
}
int ncclCommAbort(Comm *comm) { return ncclCommDestroy(comm); }
int ncclCommGetAsyncError(Comm *comm, int *out) { return *out = 0; }
int ncclCommCount(Comm *comm, int *out) { return *out = comm->count, 0; }
int ncclCommUserRank(Comm *comm, int *out) { return *out = comm->rank, 0; }
int ncclCommCuDevice(Comm *comm, int *out) { return *out = comm->device, 0; }
int ncclMemAlloc(void **out, size_t size) {
    return ng_alloc(out, size, 0, NG_DEVICE) ? CUDA_FAILED : 0;
}
int ncclMemFree(void *base) { return ng_free(base) ? CUDA_FAILED : 0; }
int ncclAllReduce(void *from, void *to, size_t n, int type, int op, Comm *comm, void *stream) {
    return ng_launch(__func__, stream);
}
int ncclAllGather(void *from, void *to, size_t n, int type, Comm *comm, void *stream) {
    return ng_launch(__func__, stream);
}
