/* Where each frame is on disk: an open-addressed table of 16 bytes a slot. The caller locks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PLACE_SEGMENTS 1024

struct place {
    uint32_t offset;
    uint32_t length : 22;  /* of the frame; never 0 */
    uint32_t segment : 10; /* the segment's number, modulo PLACE_SEGMENTS */
};

struct places {
    struct slot *slots;
    size_t capacity; /* 0 or a power of two */
    size_t count;
};

bool places_get(const struct places *table, uint64_t key, struct place *place);

/* Adds or replaces. False if there is no memory. */
bool places_set(struct places *table, uint64_t key, struct place place);

void places_remove(struct places *table, uint64_t key);
void places_remove_segment(struct places *table, unsigned segment);
void places_free(struct places *table);
