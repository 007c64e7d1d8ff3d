/* The scratch layer as a preloaded library: the view of view.py and changes.py, for all code that
 * reaches its files through libc.
 *
 * The library asks the kernel directly and allocates only where the call that it replaces does, so
 * it can run inside an allocator, in a signal handler and after vfork. Functions that can fail
 * return a negative errno and leave `errno` alone. Only the hooks set it. */

#pragma once

#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

_Static_assert(sizeof(long) == 8, "libc's structures match the kernel's only on 64-bit systems");

#define WHITEOUT "/.autotune-deleted/file"
#define LAYOUT_VARIABLE "AUTOTUNE_SCRATCH_OVERLAY"

#define EXPORT __attribute__((visibility("default")))

/* Hooks have C names of their own, since libc's headers inline, redirect and annotate theirs. */
#define HOOK(type, name, ...)                             \
    EXPORT type hook_##name(__VA_ARGS__) __asm__(#name);  \
    type hook_##name(__VA_ARGS__)
#define ALIAS(name, target) \
    EXPORT extern __typeof__(hook_##target) hook_##name __asm__(#name) __attribute__((alias(#target)))

/* The function that a hook has replaced. Looking it up may allocate. */
#define NEXT(name)                                      \
    ({                                                  \
        static void *_Atomic next_;                     \
        if (!next_) next_ = dlsym(RTLD_NEXT, #name);    \
        (__typeof__(&hook_##name))next_;                \
    })

#define SYS(name, ...)                                  \
    ({                                                  \
        int saved_ = errno;                             \
        long result_ = syscall(SYS_##name, __VA_ARGS__);\
        if (result_ == -1) result_ = -errno;            \
        errno = saved_;                                 \
        result_;                                        \
    })

#define TRY(call)                                       \
    do {                                                \
        long error_ = (call);                           \
        if (error_ < 0) return error_;                  \
    } while (0)

/* Turns our way to fail into libc's. */
static inline long finish(long result) {
    if (result >= 0) return result;
    errno = -result;
    return -1;
}

/* layout.c */

/* The letters are those of preload.py. A mount is followed by its tree. */
enum {
    ALLOWED = 'a', ROOT = 'r', MOUNT = 'm', TREE = 't', STATE = 's', TEMP = 'j', USER_TEMP = 'u',
    PRELOAD = 'p', LIBRARY_PATH = 'l',
};

typedef struct {
    char kind;
    size_t length;
    const char *text;
} Setting;

typedef struct {
    const char *assignment; /* As it stands in the environment. */
    const Setting *top_tree, *state, *temp, *user_temp, *preload, *library_path;
    size_t longest_tree, count;
    Setting settings[];
} Layout;

/* NULL outside a job. */
const Layout *layout(void);
const Setting *find_setting(char kind, const char *text, size_t length);
bool is_within(const char *path, const char *folder);
const char *value_in(char *const *environment, const char *name);

/* view.c */

/* What is at one path. A mode of 0 means nothing. */
typedef struct {
    size_t length;
    const Setting *tree;
    mode_t mode, lower_mode;
    bool changed; /* The upper tree has an entry here, be it a whiteout. */
    bool allowed;
    bool in_new_folder; /* The parent exists in the upper tree alone. */
} Node;

typedef struct {
    Node at;
    bool direct; /* The kernel would reach the same place by itself. */
    bool in_proc;
    char *path; /* Within `text`, which leaves room in front for the tree. The top is "". */
    char text[PATH_MAX];
} Place;

int locate(Place *place, int folder, const char *path, bool follow);
int locate_descriptor(Place *place, int descriptor);
/* Points `*path` to where the kernel finds what the job sees there. */
int redirect(Place *place, int folder, const char **path, bool follow);
int append_name(Place *place, const char *name, size_t length);
int descend(Place *place, const char *name, size_t length);
void return_to(Place *place, Node node);
char *upper(Place *place);
const char *lower(const Place *place);
const char *physical(Place *place);
bool is_merged(const Place *place);
bool is_whiteout(int folder, const char *path);
long mode_at(const char *path);
long descriptor_path(int descriptor, char *buffer, size_t size);
const char *visible(const char *path);
uint64_t hash_of(const char *text, size_t length);

/* entries.c */

/* Reads one real folder. Small, since walks keep one for each level. */
typedef struct {
    int descriptor;
    long next, end;
    _Alignas(struct dirent64) char buffer[512];
} Entries;

int open_entries(Entries *entries, const char *path);
const struct dirent64 *next_entry(Entries *entries);
bool is_dots(const char *name);
/* Calls `visit` with the name of each entry but the dots, until it returns other than 0. */
int for_each_name(const char *folder, int (*visit)(const char *name, void *state), void *state);

/* copying.c */

int make_folders(char *path);
int make_parents(char *path);
int copy_file(const char *source, const char *target, bool contents);
int rename_path(const char *source, const char *target);
void random_letters(char *letters, size_t count);

/* changes.c: callers hold the lock from locating a place until they have changed it. */

int lock_layer(void);
void unlock_layer(int lock);
int prepare_file(Place *place, int flags, mode_t mode);
int copy_up(Place *place, bool contents);
int vacate(Place *place);
int hide(Place *place);
int make_folder(Place *place, mode_t mode);
int remove_place(Place *place, bool folder);
int rename_place(Place *source, Place *target);

#define LOCKED(call)                                    \
    ({                                                  \
        int lock_ = lock_layer();                       \
        long outcome_ = lock_ < 0 ? lock_ : (call);     \
        if (lock_ >= 0) unlock_layer(lock_);            \
        outcome_;                                       \
    })

/* journal.c */

void record(const char *event, const char *detail);
void note_read(const Place *place);
void note_missing(const Place *place);

/* Shared between the hooks. */

int open_in_layer(int folder, const char *path, int flags, mode_t mode);
int mkdir_in_layer(int folder, const char *path, mode_t mode);
int unlink_in_layer(int folder, const char *path, int flags);
int symlink_in_layer(const char *target, int folder, const char *path);
int stat_in_layer(int folder, const char *path, struct stat *status, int flags);
