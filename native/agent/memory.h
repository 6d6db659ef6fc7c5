/* Allocation, lists and byte queues. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h>

/* These wait for memory and never fail: PID 1 has nobody to report to, and must not exit. */
void *allocate(size_t size); /* zeroed */
void *reallocate(void *old, size_t size);
char *copy_text(const char *text);

/* For data on its way between two calls. Nothing may stay in it. */
enum { SCRATCH_SIZE = 256 << 10 };
extern char scratch[SCRATCH_SIZE];

/* Gives the whole pages of a buffer back to the kernel. Its contents are lost. */
void forget(void *buffer, size_t size);

/* A circular list. A node that is in none points to itself. */
struct node {
    struct node *previous, *next;
};

#define EMPTY_LIST(name)                                                                                     \
    {                                                                                                        \
        &(name), &(name)                                                                                     \
    }
#define OWNER(node, type, member) ((type *)((char *)(node)-offsetof(type, member)))
/* The body may remove `item`, and nothing else. */
#define EACH(type, item, list, member)                                                                       \
    for (type *item = list_at(list, (list)->next, offsetof(type, member)), *item##_next;                     \
         item && (item##_next = list_at(list, item->member.next, offsetof(type, member)), true);             \
         item = item##_next)

static inline void *list_at(const struct node *list, struct node *node, size_t offset)
{
    return node == list ? NULL : (char *)node - offset;
}

static inline void list_init(struct node *node)
{
    node->previous = node->next = node;
}
static inline bool list_empty(const struct node *list)
{
    return list->next == list;
}

static inline void list_remove(struct node *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

static inline void list_append(struct node *list, struct node *node)
{
    list_remove(node);
    *node = (struct node){list->previous, list};
    list->previous = list->previous->next = node;
}

/* Holds bytes `start` to `end` of a stream. It grows to KEPT_OUTPUT, and then drops its oldest. */
struct ring {
    char *data;
    size_t capacity;
    uint64_t start, end;
};

static inline size_t ring_size(const struct ring *ring)
{
    return ring->end - ring->start;
}
void ring_push(struct ring *ring, const void *data, size_t size);
void ring_copy(const struct ring *ring, uint64_t offset, void *to, size_t size);
/* The longest unbroken run at the start of a ring that is not empty. */
const char *ring_peek(const struct ring *ring, size_t *size);
/* Drops everything, and gives back the memory. */
void ring_clear(struct ring *ring);
