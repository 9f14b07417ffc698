/* Streams, events and graphs. All work is done at once, or never. */
#include "core.h"

typedef struct {
    Graph *capture;
    int priority;
} Stream;
typedef struct {
    Graph *capture;
    double at;
} Event;
typedef struct {
    int device;
    uint64_t bytes;
} Exec;

static __thread Stream default_stream;
static __thread Graph *begun_here;

static Stream *stream_of(void *handle) { return (uintptr_t)handle <= 2 ? &default_stream : handle; }

void *ng_stream_new(int priority) {
    Stream *stream = calloc(1, sizeof *stream);
    stream->priority = priority;
    return stream;
}

int ng_stream_priority(void *stream) { return stream_of(stream)->priority; }

Graph *ng_capturing(void *stream) {
    Graph *graph = stream_of(stream)->capture;
    return graph && graph->active ? graph : NULL;
}

/* Whether the stream is capturing. Its graph then has one more node. */
int ng_captured(void *stream) {
    Graph *graph = ng_capturing(stream);
    return graph && ++graph->nodes;
}

int ng_sync(void *stream, int whole_device) {
    Graph *graph = whole_device ? begun_here : ng_capturing(stream);
    if (!graph) return NG_OK;
    graph->broken = 1;
    return NG_IN_CAPTURE;
}

int ng_launch(const char *name, void *stream) {
    static int trace = -1;
    if (trace < 0) trace = ng_setting("NULLGPU_TRACE", 0);
    if (trace) ng_log("launch %s", name);
    ng_captured(stream);
    return NG_OK;
}

void *ng_event_new(void) { return calloc(1, sizeof(Event)); }

int ng_event_record(void *event, void *stream) {
    *(Event *)event = (Event){ng_capturing(stream), ng_now(CLOCK_MONOTONIC)};
    return NG_OK;
}

int ng_event_wait(void *stream, void *event) {
    Graph *graph = ((Event *)event)->capture;
    if (graph && graph->active) stream_of(stream)->capture = graph;
    return NG_OK;
}

/* Autotuners repeat a kernel until their time is used up, so none is quicker than this. */
float ng_elapsed_ms(void *start, void *end) {
    float ms = 1e3 * (((Event *)end)->at - ((Event *)start)->at);
    return ms < 10 ? 10 : ms;
}

int ng_capture_begin(void *stream) {
    static uint64_t ids;
    if (ng_capturing(stream)) return NG_BAD_STATE;
    /* Never freed: events and streams may still point at it. */
    Graph *graph = malloc(sizeof *graph);
    *graph = (Graph){.id = __sync_add_and_fetch(&ids, 1), .active = 1, .origin = stream};
    begun_here = stream_of(stream)->capture = graph;
    return NG_OK;
}

int ng_capture_end(void *stream, Graph **out) {
    Graph *graph = ng_capturing(stream);
    if (!graph) return NG_BAD_STATE;
    graph->active = 0, begun_here = NULL;
    *out = graph->broken ? NULL : graph;
    return graph->broken ? NG_CAPTURE_BROKEN : NG_OK;
}

/* The driver's own memory for graphs is a guess: so much for each node, taken in whole granules. */
static int grow_graphs(int device, int64_t bytes) {
    static uint64_t sum[NG_MAX_CARDS];
    LOCKED;
    int64_t more = ROUND_UP(sum[device] + bytes, GRANULE) - ROUND_UP(sum[device], GRANULE);
    if (more) TRY(ng_charge(device, more, "a graph"));
    sum[device] += bytes;
    return NG_OK;
}

int ng_instantiate(void **out, const Graph *graph) {
    Exec exec = {ng_device(), graph->nodes * (ng_setting("NULLGPU_GRAPH_NODE_KIB", 10) << 10)};
    TRY(grow_graphs(exec.device, exec.bytes));
    *out = memcpy(malloc(sizeof exec), &exec, sizeof exec);
    return NG_OK;
}

int ng_exec_destroy(void *handle) {
    Exec *exec = handle;
    if (exec) grow_graphs(exec->device, -exec->bytes);
    free(exec);
    return NG_OK;
}
