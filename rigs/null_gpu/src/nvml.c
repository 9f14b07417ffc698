/* libnvidia-ml. Calls that are not here answer "not supported". */
#include "core.h"

enum { OK, INVALID = 2, UNSUPPORTED, NOT_FOUND = 6, TOO_SMALL, NO_DRIVER = 9 };
typedef struct {
    unsigned pid;
    uint64_t bytes;
    unsigned gpu_instance, compute_instance;
} Process;
typedef struct {
    char short_id[16];
    unsigned domain, bus, device, ids[2];
    char id[32];
} Pci;

/* A handle is the card's index plus one. */
#define INDEX ((int)handle - 1)
#define CARD ng_card(INDEX)

int nvmlInit_v2(void) { return ng_card_count() ? OK : NO_DRIVER; }
int nvmlInitWithFlags(unsigned flags) { return nvmlInit_v2(); }
int nvmlInit(void) { return nvmlInit_v2(); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) {
    return code == UNSUPPORTED ? "Not Supported" : "Unknown Error";
}
int nvmlSystemGetCudaDriverVersion(int *out) {
    return *out = ng_setting("NULLGPU_DRIVER", 13020), OK;
}
int nvmlSystemGetCudaDriverVersion_v2(int *out) { return nvmlSystemGetCudaDriverVersion(out); }
int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    return snprintf(out, size, "595.0.0"), OK;
}
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = ng_card_count(), OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *out) {
    return ng_card(index) ? *out = index + 1, OK : INVALID;
}
int nvmlDeviceGetIndex(intptr_t handle, unsigned *out) { return *out = INDEX, OK; }
int nvmlDeviceGetName(intptr_t handle, char *out, unsigned size) {
    return snprintf(out, size, "%s", CARD->name), OK;
}
int nvmlDeviceGetUUID(intptr_t handle, char *out, unsigned size) {
    return size < 41 ? TOO_SMALL : (ng_uuid_text(INDEX, out), OK);
}
int nvmlDeviceGetCudaComputeCapability(intptr_t handle, int *major, int *minor) {
    return *major = CARD->major, *minor = CARD->minor, OK;
}
int nvmlDeviceGetP2PStatus(intptr_t a, intptr_t b, int kind, int *out) {
    return *out = ng_setting("NULLGPU_P2P", 0) ? 0 : 1, OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *out) {
    char text[41];
    for (int i = 0; i < ng_card_count(); i++)
        if (ng_uuid_text(i, text), !strcmp(text, uuid)) return *out = i + 1, OK;
    return NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, intptr_t *out) {
    unsigned domain, bus;
    return sscanf(id, "%x:%x", &domain, &bus) == 2 ? nvmlDeviceGetHandleByIndex_v2(bus - 1, out)
                                                   : INVALID;
}

int nvmlDeviceGetPciInfo_v3(intptr_t handle, Pci *out) {
    *out = (Pci){.bus = handle};
    sprintf(out->short_id, "0000:%02X:00.0", out->bus & 255),
        sprintf(out->id, "00000000:%02X:00.0", out->bus & 255);
    return OK;
}

/* total, free, used */
int nvmlDeviceGetMemoryInfo(intptr_t handle, uint64_t *out) {
    if (CARD->integrated) return UNSUPPORTED;
    out[0] = CARD->total, out[2] = CARD->reserved + ng_used(INDEX, NULL, NULL),
    out[1] = out[0] - out[2];
    return OK;
}

/* version, total, reserved, free, used */
int nvmlDeviceGetMemoryInfo_v2(intptr_t handle, uint64_t *out) {
    if (CARD->integrated) return UNSUPPORTED;
    out[1] = CARD->total, out[2] = CARD->reserved, out[4] = ng_used(INDEX, NULL, NULL),
    out[3] = out[1] - out[2] - out[4];
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t handle, unsigned *count, Process *out) {
    Holder holders[NG_MAX_HOLDERS];
    int n = 0, room = *count;
    ng_used(INDEX, holders, &n);
    if ((int)(*count = n) > room) return TOO_SMALL;
    for (int i = 0; i < n; i++) out[i] = (Process){holders[i].pid, holders[i].bytes, -1, -1};
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v2(intptr_t handle, unsigned *count, Process *out) {
    return nvmlDeviceGetComputeRunningProcesses_v3(handle, count, out);
}

/* torch asks for this form, whose records have no instances. */
int nvmlDeviceGetComputeRunningProcesses(intptr_t handle, unsigned *count, Holder *out) {
    Holder holders[NG_MAX_HOLDERS];
    int n = 0, room = *count;
    ng_used(INDEX, holders, &n);
    if ((int)(*count = n) > room) return TOO_SMALL;
    return memcpy(out, holders, n * sizeof *out), OK;
}
