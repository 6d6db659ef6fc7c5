#include "memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "wire.h"

enum { SMALLEST_RING = 256, MAPPED_RING = 32 << 10, RETRY_MICROSECONDS = 10000 };

char scratch[SCRATCH_SIZE];

void *reallocate(void *old, size_t size)
{
    for (;; usleep(RETRY_MICROSECONDS)) {
        void *memory = realloc(old, MAX(size, 1));
        if (memory)
            return memory;
    }
}

void *allocate(size_t size)
{
    return memset(reallocate(NULL, size), 0, size);
}
char *copy_text(const char *text)
{
    return strcpy(reallocate(NULL, strlen(text) + 1), text);
}

void forget(void *buffer, size_t size)
{
    size_t page = getpagesize(), skipped = -(uintptr_t)buffer % page;
    madvise((char *)buffer + skipped, (size - skipped) / page * page, MADV_DONTNEED);
}

/* Large rings are kept out of forks, or every reaper would pin a stale copy of them. */
static char *ring_memory(size_t capacity)
{
    if (capacity < MAPPED_RING)
        return reallocate(NULL, capacity);
    for (;; usleep(RETRY_MICROSECONDS)) {
        char *memory = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (memory == MAP_FAILED)
            continue;
        madvise(memory, capacity, MADV_DONTFORK);
        return memory;
    }
}

void ring_clear(struct ring *ring)
{
    if (ring->capacity < MAPPED_RING)
        free(ring->data);
    else
        munmap(ring->data, ring->capacity);
    *ring = (struct ring){.start = ring->end, .end = ring->end};
}

static void put(struct ring *ring, const char *data, size_t size)
{
    size_t at = ring->end & (ring->capacity - 1), first = MIN(size, ring->capacity - at);
    memcpy(ring->data + at, data, first);
    memcpy(ring->data, data + first, size - first);
    ring->end += size;
    if (ring_size(ring) > ring->capacity)
        ring->start = ring->end - ring->capacity;
}

void ring_push(struct ring *ring, const void *data, size_t size)
{
    size_t needed = MIN(ring_size(ring) + size, KEPT_OUTPUT);
    if (needed > ring->capacity) {
        struct ring grown = {.capacity = SMALLEST_RING, .start = ring->start, .end = ring->start};
        while (grown.capacity < needed)
            grown.capacity *= 2;
        grown.data = ring_memory(grown.capacity);
        for (size_t run; ring_size(ring); ring->start += run) {
            const char *old = ring_peek(ring, &run);
            put(&grown, old, run);
        }
        ring_clear(ring);
        *ring = grown;
    }
    if (size)
        put(ring, data, size);
}

void ring_copy(const struct ring *ring, uint64_t offset, void *to, size_t size)
{
    if (!size)
        return;
    size_t at = offset & (ring->capacity - 1), first = MIN(size, ring->capacity - at);
    memcpy(to, ring->data + at, first);
    memcpy((char *)to + first, ring->data, size - first);
}

const char *ring_peek(const struct ring *ring, size_t *size)
{
    size_t at = ring->start & (ring->capacity - 1);
    *size = MIN(ring_size(ring), ring->capacity - at);
    return ring->data + at;
}
