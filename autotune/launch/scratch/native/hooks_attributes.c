/* The calls that change a file's mode, owner, times or extended attributes. Landlock lets them pass. */

#include "overlay.h"

#include <sys/time.h>
#include <utime.h>

#define DESCRIPTORS "/proc/self/fd/"

enum { PROCEED, IGNORE };

/* A descriptor opened for reading still refers to the user's file. */
static bool may_be_the_users(Place *place, int descriptor) {
    struct stat status;
    if (descriptor != AT_FDCWD && (SYS(fstat, descriptor, &status) || !status.st_nlink)) return false;
    long length = descriptor_path(descriptor, place->text, sizeof place->text);
    return length >= 0 && visible(place->text) == place->text;
}

static int locked_copy(Place *place, int folder, const char *path, bool follow) {
    TRY(path ? locate(place, folder, path, follow) : locate_descriptor(place, folder));
    if (place->at.allowed) return PROCEED;
    return is_merged(place) ? IGNORE : copy_up(place, true);
}

/* Points `*path` to the job's own version of the file. With no path, `folder` is the file's
 * descriptor, and `*path` is left alone if that descriptor will do. */
static int redirect_change(Place *place, int folder, const char **path, int flags) {
    if (!layout()) return PROCEED;
    const char *name = *path;
    if (name && flags & AT_EMPTY_PATH && !*name) name = NULL;
    /* This is how gnulib changes a mode without following links. */
    if (name && !strncmp(name, DESCRIPTORS, strlen(DESCRIPTORS))) {
        char *end;
        long descriptor = strtol(name + strlen(DESCRIPTORS), &end, 10);
        if (!*end) folder = descriptor, name = NULL;
    }
    if (!name && !may_be_the_users(place, folder)) return PROCEED;
    int verdict = LOCKED(locked_copy(place, folder, name, !(flags & AT_SYMLINK_NOFOLLOW)));
    if (verdict == PROCEED && (name || !place->at.allowed)) *path = physical(place);
    return verdict;
}

/* The body of a hook whose variable `path` is redirected for `call`. */
#define CHANGED(folder, flags, call)                                \
    Place place;                                                    \
    int verdict = redirect_change(&place, folder, &path, flags);    \
    return verdict == IGNORE ? 0 : verdict ? finish(verdict) : call

HOOK(int, fchmodat, int folder, const char *path, mode_t mode, int flags) {
    CHANGED(folder, flags, NEXT(fchmodat)(folder, path, mode, flags));
}

HOOK(int, chmod, const char *path, mode_t mode) {
    CHANGED(AT_FDCWD, 0, finish(SYS(fchmodat, AT_FDCWD, path, mode)));
}

HOOK(int, lchmod, const char *path, mode_t mode) {
    return hook_fchmodat(AT_FDCWD, path, mode, AT_SYMLINK_NOFOLLOW);
}

HOOK(int, fchmod, int file, mode_t mode) {
    const char *path = NULL;
    CHANGED(file, 0, finish(path ? SYS(fchmodat, AT_FDCWD, path, mode) : SYS(fchmod, file, mode)));
}

HOOK(int, fchownat, int folder, const char *path, uid_t user, gid_t group, int flags) {
    CHANGED(folder, flags, finish(SYS(fchownat, folder, path, user, group, flags)));
}

HOOK(int, chown, const char *path, uid_t user, gid_t group) {
    return hook_fchownat(AT_FDCWD, path, user, group, 0);
}

HOOK(int, lchown, const char *path, uid_t user, gid_t group) {
    return hook_fchownat(AT_FDCWD, path, user, group, AT_SYMLINK_NOFOLLOW);
}

HOOK(int, fchown, int file, uid_t user, gid_t group) {
    return hook_fchownat(file, "", user, group, AT_EMPTY_PATH);
}

HOOK(int, utimensat, int folder, const char *path, const struct timespec *times, int flags) {
    CHANGED(folder, flags, finish(SYS(utimensat, folder, path, times, flags)));
}

HOOK(int, futimens, int file, const struct timespec *times) {
    return file < 0 ? finish(-EBADF) : hook_utimensat(file, NULL, times, 0);
}

static int set_times(int folder, const char *path, const struct timeval *times, int flags) {
    if (!times) return hook_utimensat(folder, path, NULL, flags);
    struct timespec precise[2];
    TIMEVAL_TO_TIMESPEC(&times[0], &precise[0]);
    TIMEVAL_TO_TIMESPEC(&times[1], &precise[1]);
    return hook_utimensat(folder, path, precise, flags);
}

HOOK(int, futimesat, int folder, const char *path, const struct timeval *times) {
    return set_times(folder, path, times, 0);
}

HOOK(int, utimes, const char *path, const struct timeval *times) {
    return set_times(AT_FDCWD, path, times, 0);
}

HOOK(int, lutimes, const char *path, const struct timeval *times) {
    return set_times(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW);
}

HOOK(int, futimes, int file, const struct timeval *times) { return set_times(file, NULL, times, 0); }

HOOK(int, utime, const char *path, const struct utimbuf *times) {
    if (!times) return hook_utimes(path, NULL);
    return hook_utimes(path, (struct timeval[]){{times->actime, 0}, {times->modtime, 0}});
}

HOOK(int, setxattr, const char *path, const char *name, const void *value, size_t size, int flags) {
    CHANGED(AT_FDCWD, 0, finish(SYS(setxattr, path, name, value, size, flags)));
}

HOOK(int, lsetxattr, const char *path, const char *name, const void *value, size_t size, int flags) {
    CHANGED(AT_FDCWD, AT_SYMLINK_NOFOLLOW, finish(SYS(lsetxattr, path, name, value, size, flags)));
}

HOOK(int, fsetxattr, int file, const char *name, const void *value, size_t size, int flags) {
    const char *path = NULL;
    CHANGED(file, 0, finish(path ? SYS(setxattr, path, name, value, size, flags)
                                 : SYS(fsetxattr, file, name, value, size, flags)));
}

HOOK(int, removexattr, const char *path, const char *name) {
    CHANGED(AT_FDCWD, 0, finish(SYS(removexattr, path, name)));
}

HOOK(int, lremovexattr, const char *path, const char *name) {
    CHANGED(AT_FDCWD, AT_SYMLINK_NOFOLLOW, finish(SYS(lremovexattr, path, name)));
}

HOOK(int, fremovexattr, int file, const char *name) {
    const char *path = NULL;
    CHANGED(file, 0, finish(path ? SYS(removexattr, path, name) : SYS(fremovexattr, file, name)));
}
