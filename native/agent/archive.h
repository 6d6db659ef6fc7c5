/* The tar header, as POSIX and GNU lay it out. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { TAR_BLOCK = 512, ENTRIES_A_STEP = 128 };

struct tar_header {
    char name[100], mode[8], uid[8], gid[8], size[12], mtime[12], checksum[8], type, link[100];
    char magic[8], user[32], group[32], major[8], minor[8], prefix[155], unused[12];
};

_Static_assert(sizeof(struct tar_header) == TAR_BLOCK, "a header is one block");

static inline size_t tar_padding(uint64_t size)
{
    return -size % TAR_BLOCK;
}

/* The checksum's own field counts as spaces. */
static inline int64_t tar_checksum(const struct tar_header *header)
{
    unsigned sum = ' ' * sizeof header->checksum;
    for (size_t i = 0; i < TAR_BLOCK; i++)
        sum += ((const unsigned char *)header)[i];
    for (size_t i = 0; i < sizeof header->checksum; i++)
        sum -= (unsigned char)header->checksum[i];
    return sum;
}
