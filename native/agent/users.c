#include "users.h"

#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "memory.h"

enum { MAX_DATABASE = 4 << 20 };

static int parent_death_signal;

/* The sandbox may have put anything at the path. What is not a plain file of sane size counts as missing. */
static FILE *open_database(const char *path)
{
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd < 0)
        return NULL;
    struct stat info;
    bool sane = !fstat(fd, &info) && S_ISREG(info.st_mode) && info.st_size && info.st_size <= MAX_DATABASE;
    FILE *file = sane ? fdopen(fd, "r") : NULL;
    if (!file)
        close(fd);
    return file;
}

static bool parse_id(const char *text, unsigned *id)
{
    if (!*text || text[strspn(text, "0123456789")] || strtoull(text, NULL, 10) >= UINT_MAX)
        return false;
    *id = strtoul(text, NULL, 10);
    return true;
}

/* Sets `name` if the user has an entry. */
static bool find_user(struct identity *identity, const char *user, char **name)
{
    bool numeric = parse_id(*user ? user : "0", &identity->uid);
    FILE *file = open_database("/etc/passwd");
    for (struct passwd *entry; file && !*name && (entry = fgetpwent(file));) {
        if (numeric ? entry->pw_uid != identity->uid : strcmp(entry->pw_name, user))
            continue;
        identity->uid = entry->pw_uid;
        identity->gid = entry->pw_gid;
        if (entry->pw_dir && *entry->pw_dir)
            identity->home = copy_text(entry->pw_dir);
        *name = copy_text(entry->pw_name);
    }
    if (file)
        fclose(file);
    return *name || numeric || !strcmp(user, "root");
}

static bool find_group(gid_t *gid, const char *group)
{
    if (parse_id(group, gid))
        return true;
    bool found = false;
    FILE *file = open_database("/etc/group");
    for (struct group *entry; file && !found && (entry = fgetgrent(file));)
        if ((found = !strcmp(entry->gr_name, group)))
            *gid = entry->gr_gid;
    if (file)
        fclose(file);
    return found;
}

static void add_group(struct identity *identity, gid_t gid)
{
    if (identity->group_count == NGROUPS_MAX)
        return;
    identity->groups = reallocate(identity->groups, ++identity->group_count * sizeof gid);
    identity->groups[identity->group_count - 1] = gid;
}

static void add_memberships(struct identity *identity, const char *name)
{
    FILE *file = open_database("/etc/group");
    for (struct group *entry; file && (entry = fgetgrent(file));)
        for (char **member = entry->gr_mem; member && *member; member++)
            if (!strcmp(*member, name) && entry->gr_gid != identity->gid)
                add_group(identity, entry->gr_gid);
    if (file)
        fclose(file);
}

bool identity_find(struct identity *identity, const char *text)
{
    *identity = (struct identity){0};
    char *user = copy_text(text), *group = strchr(user, ':'), *name = NULL;
    if (group)
        *group++ = '\0';
    bool has_group = group && *group;
    bool found = find_user(identity, user, &name) && (!has_group || find_group(&identity->gid, group));
    /* The main group is listed too, or a setgid program would shed it and pass a rule that bars that group.
     */
    add_group(identity, identity->gid);
    if (name && !has_group)
        add_memberships(identity, name);
    free(name);
    free(user);
    return found;
}

void identity_free(struct identity *identity)
{
    free(identity->groups);
    free(identity->home);
}

/* A change of ids resets both of these, and whoever started the agent may rely on the second. */
static void restore_settings(void)
{
    prctl(PR_SET_DUMPABLE, 0);
    prctl(PR_SET_PDEATHSIG, parent_death_signal);
}

void identity_enter(const struct identity *identity)
{
    if (!identity->uid && !identity->gid)
        return;
    prctl(PR_GET_PDEATHSIG, &parent_death_signal);
    setgroups(identity->group_count, identity->groups);
    setfsgid(identity->gid);
    setfsuid(identity->uid);
    restore_settings();
}

void identity_leave(const struct identity *identity)
{
    if (!identity->uid && !identity->gid)
        return;
    setfsuid(0);
    setfsgid(0);
    setgroups(0, NULL);
    restore_settings();
}
