/* A fake NVIDIA driver, built as both libnvidia-ml.so.1 and libcuda.so.1.
 *
 * $SIM_DIR/gpus has one device a line, and is read again on every call:
 *   uuid|name|kind|total|reserved|used|major|minor|parent
 * kind is one of: card, v1 (no v2 memory call), integrated, mig (a partitioned card), slice (of
 * the line `parent`), hang, crash. $SIM_DIR/held/ has what the simulated engines hold: see
 * vllm/ledger.py.
 */
#include <dirent.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

typedef unsigned long long u64;
typedef struct {
    char uuid[64], name[64], kind[16];
    u64 total, reserved, used;
    int major, minor, parent;
} Device;

enum { OK, INVALID = 2, UNSUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, NO_DRIVER = 9, OLD = 25 };
enum { MAX = 32 };
static Device devices[MAX];
static int count;

static FILE *open_state(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("SIM_DIR"), name);
    return fopen(path, "r");
}

static int is(const Device *d, const char *kind) { return !strcmp(d->kind, kind); }

static void add_engine_memory(const char *name) {
    char path[512];
    snprintf(path, sizeof path, "held/%s", name);
    FILE *file = open_state(path);
    if (!file) return;
    u64 bytes;
    int gpus, linger_ms;
    struct stat info;
    struct timespec now;
    fstat(fileno(file), &info);
    clock_gettime(CLOCK_REALTIME, &now);
    double age_ms = (now.tv_sec - info.st_mtim.tv_sec) * 1e3 + (now.tv_nsec - info.st_mtim.tv_nsec) / 1e6;
    int alive = flock(fileno(file), LOCK_SH | LOCK_NB) != 0;
    if (fscanf(file, "%llu %d %d", &bytes, &gpus, &linger_ms) == 3 && (alive || age_ms < linger_ms))
        for (int i = 0; i < gpus && i < count; i++) {
            u64 room = devices[i].total - devices[i].reserved - devices[i].used;
            devices[i].used += bytes < room ? bytes : room;
        }
    fclose(file);
}

static void load(void) {
    count = 0;
    FILE *file = open_state("gpus");
    if (!file) return;
    for (Device *d = devices; count < MAX; d++, count++)
        if (fscanf(file, " %63[^|]|%63[^|]|%15[^|]|%llu|%llu|%llu|%d|%d|%d", d->uuid, d->name, d->kind,
                   &d->total, &d->reserved, &d->used, &d->major, &d->minor, &d->parent) != 9)
            break;
    fclose(file);
    char path[4096];
    snprintf(path, sizeof path, "%s/held", getenv("SIM_DIR"));
    DIR *held = opendir(path);
    for (struct dirent *entry; held && (entry = readdir(held));)
        if (entry->d_name[0] != '.') add_engine_memory(entry->d_name);
    if (held) closedir(held);
}

static Device *device(void *handle) {
    load();
    return &devices[(intptr_t)handle - 1];
}

/* The handle of the nth device under a parent, where cards have the parent -1. */
static void *nth(int parent, unsigned n) {
    load();
    for (int i = 0; i < count; i++)
        if (devices[i].parent == parent && n-- == 0) return (void *)(intptr_t)(i + 1);
    return NULL;
}

#ifndef CUDA
int nvmlInitWithFlags(unsigned flags) {
    load();
    if (count && is(devices, "hang")) sleep(120);
    if (count && is(devices, "crash")) abort();
    return count ? OK : NO_DRIVER;
}
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = 12080, OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "fake error"; }
int nvmlDeviceGetCount_v2(unsigned *n) {
    for (*n = 0; nth(-1, *n); ++*n) {}
    return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned i, void **h) { return (*h = nth(-1, i)) ? OK : INVALID; }
int nvmlDeviceGetName(void *h, char *out, unsigned n) { return snprintf(out, n, "%s", device(h)->name) < 0; }
int nvmlDeviceGetUUID(void *h, char *out, unsigned n) { return snprintf(out, n, "%s", device(h)->uuid) < 0; }
int nvmlDeviceGetCudaComputeCapability(void *h, int *major, int *minor) {
    *major = device(h)->major, *minor = device(h)->minor;
    return OK;
}
static int memory_refusal(Device *d) {
    return is(d, "integrated") ? UNSUPPORTED : is(d, "mig") ? NO_PERMISSION : OK;
}
int nvmlDeviceGetMemoryInfo(void *h, u64 *out) {
    Device *d = device(h);
    out[0] = d->total, out[2] = d->reserved + d->used, out[1] = out[0] - out[2];
    return memory_refusal(d);
}
int nvmlDeviceGetMemoryInfo_v2(void *h, u64 *out) {
    Device *d = device(h);
    if (*(unsigned *)out != 0x02000028 || is(d, "v1")) return OLD;
    out[1] = d->total, out[2] = d->reserved, out[3] = d->total - d->reserved - d->used, out[4] = d->used;
    return memory_refusal(d);
}
/* One process holds all that is used. */
int nvmlDeviceGetComputeRunningProcesses_v3(void *h, unsigned *n, u64 *out) {
    Device *d = device(h);
    unsigned room = *n;
    *n = d->used > 0;
    if (*n > room) return TOO_SMALL;
    if (*n) out[0] = 4242, out[1] = d->used, out[2] = 0;
    return OK;
}
int nvmlDeviceGetMigMode(void *h, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return is(device(h), "mig") ? OK : UNSUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(void *h, unsigned *n) {
    *n = 7;
    return OK;
}
/* Slot 0 stays empty, as it may on a real card. */
int nvmlDeviceGetMigDeviceHandleByIndex(void *h, unsigned slot, void **out) {
    return slot && (*out = nth((intptr_t)h - 1, slot - 1)) ? OK : NOT_FOUND;
}
int nvmlDeviceGetP2PStatus(void *a, void *b, unsigned index, unsigned *status) {
    *status = getenv("SIM_P2P") ? 0 : 1;
    return OK;
}
#else
/* Fastest first, which here means the highest capability, then filtered by the variable. */
static int visible[MAX], visible_count;

static int is_initialised;
int cuInit(unsigned flags) {
    is_initialised = 1;
    int order[MAX], n = 0;
    load();
    for (int i = 0; i < count; i++) {
        if (is(&devices[i], "mig")) continue;
        int at = n++, speed = devices[i].major * 10 + devices[i].minor;
        while (!getenv("CUDA_DEVICE_ORDER") && at &&
               devices[order[at - 1]].major * 10 + devices[order[at - 1]].minor < speed)
            order[at] = order[at - 1], at--;
        order[at] = i;
    }
    char *listed = getenv("CUDA_VISIBLE_DEVICES");
    visible_count = 0;
    if (!listed)
        for (int i = 0; i < n; i++) visible[visible_count++] = order[i];
    else
        for (char *entry = strtok(strdup(listed), ","); entry; entry = strtok(NULL, ",")) {
            int found = *entry >= '0' && *entry <= '9' && atoi(entry) < n ? order[atoi(entry)] : -1;
            for (int i = 0; i < n; i++)
                if (!strncmp(devices[order[i]].uuid, entry, strlen(entry))) found = order[i];
            if (found < 0) break;
            visible[visible_count++] = found;
        }
    return visible_count ? OK : 100;
}
int cuDeviceGetCount(int *n) { return *n = visible_count, is_initialised ? OK : 3; }
int cuDeviceGet(int *d, int ordinal) { return *d = visible[ordinal], OK; }
int cuDeviceGetName(char *out, int n, int d) { return snprintf(out, n, "%s", devices[d].name) < 0; }
int cuDeviceGetUuid_v2(unsigned char *out, int d) {
    const char *text = devices[d].uuid + 4;
    for (int i = 0; i < 16; i++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", &out[i]);
    }
    return OK;
}
int cuDeviceGetAttribute(int *out, int attribute, int d) {
    *out = attribute == 18 ? is(&devices[d], "integrated") : attribute == 75 ? devices[d].major : devices[d].minor;
    return OK;
}
#endif
