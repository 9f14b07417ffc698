/* The emulated device, shared by the stand-ins for each of NVIDIA's libraries.
 * Results are CUDA's own numbers, which the runtime and the driver have in common. */
#pragma once
#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MIB ((uint64_t)1 << 20)
#define GRANULE (2 * MIB)
#define ROUND_UP(n, to) (((n) + (to) - 1) / (to) * (to))

enum {
    NG_OK,
    NG_INVALID,
    NG_OOM,
    NG_NOT_INIT,
    NG_NO_DEVICE = 100,
    NG_BAD_DEVICE,
    NG_NO_CONTEXT = 201,
    NG_BAD_STATE = 401,
    NG_NOT_FOUND = 500,
    NG_UNSUPPORTED = 801,
    NG_IN_CAPTURE = 900,
    NG_CAPTURE_BROKEN
};
enum { NG_MAX_CARDS = 8, NG_MAX_HOLDERS = 128 };

typedef struct {
    char name[64];
    /* `used` belongs to no process that can be seen. */
    uint64_t total, reserved, used, context;
    int major, minor, sms, integrated;
} Card;
typedef struct {
    int pid;
    uint64_t bytes;
} Holder;
typedef enum { NG_DEVICE, NG_PINNED, NG_REGISTERED, NG_RESERVED } Kind;
typedef struct {
    char *base;
    size_t size, charged;
    int device;
    Kind kind;
} Range;
typedef struct {
    uint64_t id, nodes;
    int active, broken;
    void *origin;
} Graph;

/* Cards, by NVML's index. Reading them does not initialise CUDA. */
int ng_card_count(void);
const Card *ng_card(int card);
void ng_uuid(int card, unsigned char out[16]);
void ng_uuid_text(int card, char out[41]);
uint64_t ng_used(int card, Holder *holders, int *count);

double ng_now(clockid_t clock);
uint64_t ng_setting(const char *name, uint64_t otherwise);
void ng_log(const char *format, ...) __attribute__((format(printf, 1, 2)));
int ng_default(const char *name, int result, char *seen);
const char *ng_error(int code, int column);

/* Devices, by CUDA's ordinal. */
int ng_init(const char *by);
int ng_ready(void);
int ng_device_count(void);
int ng_card_of(int device);
int ng_attribute(int *out, int attribute, int device);
int ng_retain(int device, const char *by);
int ng_has_context(int device);
int ng_device(void);
int ng_bound(void);
void ng_bind(int device);
int ng_enter(const char *by);

int ng_charge(int device, int64_t bytes, const char *what);
int ng_mem_info(size_t *free_bytes, size_t *total);
int ng_alloc(void **out, size_t size, size_t alignment, Kind kind);
int ng_register(void *base, size_t size);
int ng_free(void *base);
int ng_find(const void *pointer, Range *out);
int ng_copy(void *to, const void *from, size_t size, void *stream);
int ng_copy_2d(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
               size_t height, void *stream);
int ng_fill(void *to, int value, size_t size, void *stream);

void *ng_stream_new(int priority);
int ng_stream_priority(void *stream);
int ng_sync(void *stream, int whole_device);
int ng_launch(const char *name, void *stream);
void *ng_event_new(void);
int ng_event_record(void *event, void *stream);
int ng_event_wait(void *stream, void *event);
float ng_elapsed_ms(void *start, void *end);
Graph *ng_capturing(void *stream);
int ng_captured(void *stream);
int ng_capture_begin(void *stream);
int ng_capture_end(void *stream, Graph **out);
int ng_instantiate(void **out, const Graph *graph);
int ng_exec_destroy(void *exec);

#define TRY(call)                    \
    do {                             \
        int result_ = (call);        \
        if (result_) return result_; \
    } while (0)

/* Holds the process's one lock until the end of the block. */
int ng_lock(void);
void ng_unlock(int *unused);
#define LOCKED __attribute__((cleanup(ng_unlock))) int locked_ = ng_lock()
