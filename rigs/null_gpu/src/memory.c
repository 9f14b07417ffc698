/* Memory: address space that takes RAM only where a small copy has written to it. */
#include "core.h"

#include <search.h>
#include <sys/mman.h>

static void *ranges;

static int compare(const void *left, const void *right) {
    const Range *a = left, *b = right;
    return a->base + a->size <= b->base ? -1 : b->base + b->size <= a->base;
}

static void remember(Range range) {
    LOCKED;
    tsearch(memcpy(malloc(sizeof range), &range, sizeof range), &ranges, compare);
}

int ng_find(const void *pointer, Range *out) {
    LOCKED;
    Range **found = tfind(&(Range){.base = (char *)pointer, .size = 1}, &ranges, compare);
    if (found) *out = **found;
    return found != NULL;
}

int ng_mem_info(size_t *free_bytes, size_t *total) {
    const Card *c = ng_card(ng_card_of(ng_device()));
    if (total) *total = c->total - c->reserved;
    if (free_bytes)
        *free_bytes = c->total - c->reserved - ng_used(ng_card_of(ng_device()), NULL, NULL);
    return NG_OK;
}

int ng_alloc(void **out, size_t size, size_t alignment, Kind kind) {
    *out = NULL;
    if (!size) return NG_OK;
    if (size >> 46) return NG_OOM;
    size = ROUND_UP(size, size >= MIB ? GRANULE : 4096);
    alignment = alignment > GRANULE ? alignment : GRANULE;
    size_t charged = kind == NG_DEVICE ? size : 0;
    if (charged) TRY(ng_charge(ng_device(), charged, "an allocation"));
    char *wide = mmap(NULL, size + alignment, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (wide == MAP_FAILED) {
        ng_log("the host refused to map %zu bytes", size);
        if (charged) ng_charge(ng_device(), -charged, "");
        return NG_OOM;
    }
    char *base = (char *)ROUND_UP((uintptr_t)wide, alignment);
    if (base > wide) munmap(wide, base - wide);
    munmap(base + size, wide + alignment - base);
    madvise(base, size, MADV_NOHUGEPAGE);
    madvise(base, size, MADV_DONTDUMP);
    remember((Range){base, size, charged, ng_device(), kind});
    *out = base;
    return NG_OK;
}

int ng_register(void *base, size_t size) {
    return remember((Range){base, size, 0, ng_device(), NG_REGISTERED}), NG_OK;
}

int ng_free(void *base) {
    if (!base) return NG_OK;
    LOCKED;
    Range **found = tfind(&(Range){.base = base, .size = 1}, &ranges, compare),
          *range = found ? *found : NULL;
    if (!range || range->base != base) return NG_INVALID;
    tdelete(range, &ranges, compare);
    if (range->kind != NG_REGISTERED) munmap(base, range->size);
    if (range->charged) ng_charge(range->device, -range->charged, "");
    free(range);
    return NG_OK;
}

static size_t copy_limit(void) {
    static size_t limit;
    return limit ? limit : (limit = ng_setting("NULLGPU_COPY_KIB", 4096) << 10);
}

int ng_copy(void *to, const void *from, size_t size, void *stream) {
    return ng_copy_2d(to, size, from, size, size, 1, stream);
}

int ng_copy_2d(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
               size_t height, void *stream) {
    if (ng_captured(stream) || width * height > copy_limit()) return NG_OK;
    for (size_t row = 0; row < height; row++) {
        char *a = (char *)to + row * to_pitch;
        const char *b = (const char *)from + row * from_pitch;
        /* Zeros over untouched pages then cost no RAM. */
        if (memcmp(a, b, width)) memmove(a, b, width);
    }
    return NG_OK;
}

int ng_fill(void *to, int value, size_t size, void *stream) {
    Range range;
    if (ng_captured(stream)) return NG_OK;
    char *end = (char *)to + size, *first = (char *)ROUND_UP((uintptr_t)to, 4096),
         *last = end - (uintptr_t)end % 4096;
    if (!value && size > 65536 && ng_find(to, &range) && range.kind != NG_REGISTERED) {
        memset(to, 0, first - (char *)to);
        madvise(first, last - first, MADV_DONTNEED);
        memset(last, 0, end - last);
    } else if (size <= copy_limit())
        memset(to, value, size);
    return NG_OK;
}
