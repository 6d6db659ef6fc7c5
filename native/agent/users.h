/* Users and groups, from the image's own /etc/passwd and /etc/group. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct identity {
    uid_t uid;
    gid_t gid, *groups;
    size_t group_count;
    char *home;
};

/* Reads `user` or `user:group`, each a name or a number. False if a name is unknown. */
bool identity_find(struct identity *identity, const char *text);
void identity_free(struct identity *identity);
/* Makes the agent's own file calls as `identity`, until `identity_leave`. */
void identity_enter(const struct identity *identity);
void identity_leave(const struct identity *identity);
