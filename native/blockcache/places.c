#include "places.h"

#include <stdlib.h>

struct slot {
    uint64_t key;
    struct place place; /* a length of 0 marks a free slot */
};

/* The slot that has the key, or else the free one where it belongs. One is always free. */
static size_t probe(const struct places *table, uint64_t key)
{
    size_t mask = table->capacity - 1, at = key & mask;
    while (table->slots[at].place.length && table->slots[at].key != key)
        at = (at + 1) & mask;
    return at;
}

static bool grow(struct places *table)
{
    struct places larger = {.capacity = table->capacity ? 2 * table->capacity : 1024, .count = table->count};
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots)
        return false;
    for (size_t at = 0; at < table->capacity; at++)
        if (table->slots[at].place.length)
            larger.slots[probe(&larger, table->slots[at].key)] = table->slots[at];
    free(table->slots);
    *table = larger;
    return true;
}

/* Frees a slot, and moves back those after it that a probe could otherwise no longer reach. */
static void vacate(struct places *table, size_t gap)
{
    size_t mask = table->capacity - 1;
    for (size_t at = (gap + 1) & mask; table->slots[at].place.length; at = (at + 1) & mask) {
        if (((at - table->slots[at].key) & mask) >= ((at - gap) & mask)) {
            table->slots[gap] = table->slots[at];
            gap = at;
        }
    }
    table->slots[gap] = (struct slot){0};
    table->count--;
}

bool places_get(const struct places *table, uint64_t key, struct place *place)
{
    if (!table->count)
        return false;
    *place = table->slots[probe(table, key)].place;
    return place->length != 0;
}

bool places_set(struct places *table, uint64_t key, struct place place)
{
    if (table->count >= table->capacity / 4 * 3 && !grow(table))
        return false;
    struct slot *slot = &table->slots[probe(table, key)];
    table->count += !slot->place.length;
    *slot = (struct slot){key, place};
    return true;
}

void places_remove(struct places *table, uint64_t key)
{
    struct place place;
    if (places_get(table, key, &place))
        vacate(table, probe(table, key));
}

void places_remove_segment(struct places *table, unsigned segment)
{
    for (size_t at = 0; at < table->capacity; at++)
        while (table->slots[at].place.length && table->slots[at].place.segment == segment)
            vacate(table, at);
}

void places_free(struct places *table)
{
    free(table->slots);
    *table = (struct places){0};
}
