/* The cards, their ledger and their contexts. $NULLGPU_DIR holds:
 *   gpus        a card a line: name|total|reserved|used|context|major|minor|SMs|integrated, in MiB
 *   held/PID    that process's bytes on each card. They count while its lock is held, so a death
 *               frees them.
 *   meminfo     for an integrated card, what /proc/meminfo is to show
 *   events.log  who initialised CUDA, was refused memory, or called CUDA after a fork
 */
#include "core.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <unistd.h>

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
int ng_lock(void) { return pthread_mutex_lock(&mutex); }
void ng_unlock(int *unused) { pthread_mutex_unlock(&mutex); }

static int open_state(const char *name, int flags) {
    char path[4096];
    const char *folder = getenv("NULLGPU_DIR");
    snprintf(path, sizeof path, "%s/%s", folder ? folder : "/nonexistent", name);
    return open(path, flags | O_CLOEXEC, 0666);
}

double ng_now(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

uint64_t ng_setting(const char *name, uint64_t otherwise) {
    const char *text = getenv(name);
    return text && *text ? strtoull(text, NULL, 10) : otherwise;
}

void ng_log(const char *format, ...) {
    char text[400], name[17] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    prctl(PR_GET_NAME, name);
    int fd = open_state("events.log", O_WRONLY | O_APPEND | O_CREAT);
    if (fd < 0) return;
    dprintf(fd, "%.2f pid=%d ppid=%d [%s] %s\n", ng_now(CLOCK_REALTIME), getpid(), getppid(), name,
            text);
    close(fd);
}

int ng_default(const char *name, int result, char *seen) {
    if (!*seen) *seen = 1, ng_log("default %s -> %d", name, result);
    return result;
}

/* Columns: the runtime's name, the driver's name, the text. */
const char *ng_error(int code, int column) {
    static const struct {
        int code;
        const char *words[3];
    } known[] = {
        {NG_OK, {"cudaSuccess", "CUDA_SUCCESS", "no error"}},
        {NG_INVALID, {"cudaErrorInvalidValue", "CUDA_ERROR_INVALID_VALUE", "invalid argument"}},
        {NG_OOM, {"cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "out of memory"}},
        {NG_NOT_INIT,
         {"cudaErrorInitializationError", "CUDA_ERROR_NOT_INITIALIZED", "initialization error"}},
        {NG_NO_DEVICE,
         {"cudaErrorNoDevice", "CUDA_ERROR_NO_DEVICE", "no CUDA-capable device is detected"}},
        {NG_BAD_DEVICE,
         {"cudaErrorInvalidDevice", "CUDA_ERROR_INVALID_DEVICE", "invalid device ordinal"}},
        {NG_NO_CONTEXT,
         {"cudaErrorDeviceUninitialized", "CUDA_ERROR_INVALID_CONTEXT", "invalid device context"}},
        {NG_NOT_FOUND,
         {"cudaErrorSymbolNotFound", "CUDA_ERROR_NOT_FOUND", "named symbol not found"}},
        {NG_UNSUPPORTED,
         {"cudaErrorNotSupported", "CUDA_ERROR_NOT_SUPPORTED", "operation not supported"}},
        {NG_IN_CAPTURE,
         {"cudaErrorStreamCaptureUnsupported", "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
          "operation not permitted when stream is capturing"}},
        {NG_CAPTURE_BROKEN,
         {"cudaErrorStreamCaptureInvalidated", "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
          "operation failed due to a previous error during capture"}},
        {-1, {"cudaErrorUnknown", "CUDA_ERROR_UNKNOWN", "unknown error"}},
    };
    int i = 0;
    while (known[i].code != code && known[i].code != -1) i++;
    return known[i].words[column];
}

/* Cards */

static Card cards[NG_MAX_CARDS];
static int card_count;

static void read_cards(void) {
    int fd = open_state("gpus", O_RDONLY);
    if (fd < 0) return;
    FILE *file = fdopen(fd, "r");
    for (Card *c = cards; card_count < NG_MAX_CARDS; c++, card_count++) {
        if (fscanf(file, " %63[^|]|%lu|%lu|%lu|%lu|%d|%d|%d|%d", c->name, &c->total, &c->reserved,
                   &c->used, &c->context, &c->major, &c->minor, &c->sms, &c->integrated) != 9)
            break;
        c->total *= MIB, c->reserved *= MIB, c->used *= MIB, c->context *= MIB;
    }
    fclose(file);
}

int ng_card_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_cards);
    return card_count;
}

const Card *ng_card(int card) { return card >= 0 && card < ng_card_count() ? &cards[card] : NULL; }

void ng_uuid(int card, unsigned char out[16]) { memset(out, 0xa0 + card, 16); }

void ng_uuid_text(int card, char out[41]) {
    out += sprintf(out, "GPU");
    for (int i = 0; i < 16; i++)
        out += sprintf(out, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x",
                       0xa0 + card);
}

/* The ledger */

static uint64_t mine[NG_MAX_CARDS];
static int my_entry = -1;

/* Locks are dropped by hand, since a fork in another thread may have copied the descriptor. */
static void release(int fd) { flock(fd, LOCK_UN), close(fd); }

static int lock_ledger(void) {
    int fd = open_state("gpus", O_RDONLY);
    while (fd >= 0 && flock(fd, LOCK_EX)) {
    }
    return fd;
}

static uint64_t sum_ledger(int card, Holder *holders, int *count) {
    uint64_t sum = cards[card].used, row[NG_MAX_CARDS];
    DIR *folder = fdopendir(open_state("held", O_RDONLY | O_DIRECTORY));
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        int fd = entry->d_name[0] == '.'
                     ? -1
                     : openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC);
        if (fd < 0) continue;
        if (!flock(fd, LOCK_SH | LOCK_NB))
            unlinkat(dirfd(folder), entry->d_name, 0);
        else if (read(fd, row, sizeof row) == sizeof row && row[card]) {
            sum += row[card];
            if (holders && *count < NG_MAX_HOLDERS)
                holders[(*count)++] = (Holder){atoi(entry->d_name), row[card]};
        }
        close(fd);
    }
    if (folder) closedir(folder);
    return sum;
}

uint64_t ng_used(int card, Holder *holders, int *count) {
    int lock = lock_ledger();
    uint64_t used = sum_ledger(card, holders, count);
    release(lock);
    return used;
}

/* Of one length always, so that a reader never finds it short. */
static void publish_meminfo(int card) {
    char text[512];
    uint64_t total = cards[card].total, used = sum_ledger(card, NULL, NULL),
             free_kib = (total - used) >> 10;
    int size = sprintf(text,
                       "MemTotal: %12lu kB\nMemFree: %12lu kB\nMemAvailable: %12lu kB\nBuffers: 0 "
                       "kB\nCached: 0 kB\n"
                       "Active: 0 kB\nInactive: 0 kB\nSwapTotal: 0 kB\nSwapFree: 0 kB\nShmem: 0 "
                       "kB\nSReclaimable: 0 kB\n",
                       total >> 10, free_kib, free_kib);
    int fd = open_state("meminfo", O_WRONLY | O_CREAT);
    if (write(fd, text, size) != size) abort();
    close(fd);
}

int ng_charge_card(int card, int64_t bytes, const char *what) {
    LOCKED;
    int lock = (ng_card_count(), lock_ledger()), result = NG_OK;
    int64_t room = cards[card].total - cards[card].reserved - sum_ledger(card, NULL, NULL);
    if (bytes > 0 && bytes > room) {
        ng_log("out of memory: %s of %.1f MiB on card %d, which has %.1f free", what,
               1. * bytes / MIB, card, 1. * room / MIB);
        result = NG_OOM;
    } else {
        if (my_entry < 0) {
            char name[32];
            snprintf(name, sizeof name, "held/%d", getpid());
            my_entry = open_state(name, O_RDWR | O_CREAT);
            flock(my_entry, LOCK_EX);
        }
        mine[card] += bytes;
        if (pwrite(my_entry, mine, sizeof mine, 0) != sizeof mine) abort();
    }
    if (cards[card].integrated) publish_meminfo(card);
    release(lock);
    return result;
}

/* Unified memory is taken bit by bit, at about 20 GiB a second, so that a guard can see it fall. */
int ng_charge(int device, int64_t bytes, const char *what) {
    int card = ng_card_of(device);
    int64_t step = 256 * MIB, taken = 0;
    for (; cards[card].integrated && bytes - taken > step && !ng_charge_card(card, step, what);
         taken += step)
        usleep(12000);
    int result = ng_charge_card(card, bytes - taken, what);
    if (result && taken) ng_charge_card(card, -taken, "");
    return result;
}

/* Initialisation and contexts */

static int initialised, forked, visible[NG_MAX_CARDS], visible_count, has_context[NG_MAX_CARDS];
static __thread int current, bound;

static void after_fork(void) {
    forked = 1;
    mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

static void choose_visible(void) {
    const char *listed = getenv("CUDA_VISIBLE_DEVICES");
    if (!listed) {
        for (; visible_count < ng_card_count(); visible_count++)
            visible[visible_count] = visible_count;
        return;
    }
    char *copy = strdupa(listed), *rest, uuid[41];
    for (char *word; visible_count < NG_MAX_CARDS && (word = strtok_r(copy, ",", &rest));
         copy = NULL) {
        int card = *word >= '0' && *word <= '9' ? atoi(word) : -1;
        for (int i = 0; i < ng_card_count(); i++)
            if (ng_uuid_text(i, uuid), !strncmp(uuid, word, strlen(word))) card = i;
        if (!ng_card(card)) return;
        visible[visible_count++] = card;
    }
}

int ng_ready(void) {
    return !initialised || forked ? NG_NOT_INIT : visible_count ? NG_OK : NG_NO_DEVICE;
}

int ng_init(const char *by) {
    if (forked == 1)
        forked = 2, ng_log("REFUSED %s: CUDA was initialised before this process was forked", by);
    if (!initialised) {
        LOCKED;
        if (!initialised) {
            choose_visible();
            pthread_atfork(NULL, NULL, after_fork);
            initialised = 1;
            ng_log("init by %s", by);
        }
    }
    return ng_ready();
}

int ng_device_count(void) { return visible_count; }
int ng_card_of(int device) { return device >= 0 && device < visible_count ? visible[device] : -1; }
int ng_has_context(int device) { return ng_card_of(device) >= 0 && has_context[device]; }
int ng_device(void) { return current; }
int ng_bound(void) { return bound; }

void ng_bind(int device) {
    if ((bound = device >= 0)) current = device;
}

int ng_retain(int device, const char *by) {
    TRY(ng_init(by));
    if (ng_card_of(device) < 0) return NG_BAD_DEVICE;
    if (has_context[device]) return NG_OK;
    LOCKED;
    if (has_context[device]) return NG_OK;
    TRY(ng_charge(device, cards[visible[device]].context, "a context"));
    has_context[device] = 1;
    ng_log("context on card %d by %s", visible[device], by);
    return NG_OK;
}

int ng_enter(const char *by) {
    TRY(ng_retain(current, by));
    bound = 1;
    return NG_OK;
}

/* The numbers are those of CUdevice_attribute, and of cudaDeviceAttr. */
int ng_attribute(int *out, int attribute, int device) {
    const Card *c = ng_card(ng_card_of(device));
    if (!c) return NG_BAD_DEVICE;
    int arch = c->major * 10 + c->minor;
    int shared_kib = arch == 75                        ? 64
                     : arch == 80 || arch == 87        ? 164
                     : c->major >= 9 && c->major <= 11 ? 228
                                                       : 100;
    int threads = arch == 75 ? 1024 : arch == 80 || c->major == 9 || c->major == 10 ? 2048 : 1536;
    int kept = c->major >= 8 ? 1024 : 0;
    const int values[160] = {
        [1] = 1024,
        [2] = 1024,
        [3] = 1024,
        [4] = 64,
        [5] = INT32_MAX,
        [6] = 65535,
        [7] = 65535,
        [8] = 48 << 10,
        [9] = 65536,
        [10] = 32,
        [11] = INT32_MAX,
        [12] = 65536,
        [13] = 1980000,
        [14] = 512,
        [15] = 1,
        [16] = c->sms,
        [18] = c->integrated,
        [19] = 1,
        [31] = 1,
        [33] = 1 + ng_card_of(device),
        [36] = 2619000,
        [37] = 5120,
        [38] = 50 << 20,
        [39] = threads,
        [40] = 3,
        [41] = 1,
        [51] = 32,
        [75] = c->major,
        [76] = c->minor,
        [78] = 1,
        [79] = 1,
        [80] = 1,
        [81] = shared_kib << 10,
        [82] = 65536,
        [83] = 1,
        [89] = 1,
        [90] = 1,
        [91] = 1,
        [95] = 1,
        [97] = (shared_kib << 10) - kept,
        [99] = 1,
        [102] = 1,
        [103] = 1,
        [106] = threads / 64,
        [111] = kept,
        [115] = 1,
        [120] = c->major >= 9,
        [127] = c->major >= 9,
    };
    *out = attribute >= 0 && attribute < 160 ? values[attribute] : 0;
    return NG_OK;
}
