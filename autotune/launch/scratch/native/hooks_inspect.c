/* The calls that take a path and change no file. */

#include "overlay.h"

#include <spawn.h>

/* The body of a hook whose parameter `path` is redirected for `call`. */
#define REDIRECTED(folder, follow, call)                              \
    Place place;                                                      \
    if (finish(redirect(&place, folder, &path, follow))) return -1;   \
    return call

static bool follows(int flags) { return !(flags & AT_SYMLINK_NOFOLLOW); }

int stat_in_layer(int folder, const char *path, struct stat *status, int flags) {
    Place place;
    TRY(redirect(&place, folder, &path, follows(flags)));
    return SYS(newfstatat, folder, path, status, flags);
}

HOOK(int, fstatat, int folder, const char *path, struct stat *status, int flags) {
    return finish(stat_in_layer(folder, path, status, flags));
}
ALIAS(fstatat64, fstatat);

HOOK(int, stat, const char *path, struct stat *status) {
    return hook_fstatat(AT_FDCWD, path, status, 0);
}
ALIAS(stat64, stat);

HOOK(int, lstat, const char *path, struct stat *status) {
    return hook_fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
ALIAS(lstat64, lstat);

/* What the three above compile to before glibc 2.33, and so in most wheels. */
HOOK(int, __fxstatat, int version, int folder, const char *path, struct stat *status, int flags) {
    (void)version;
    return hook_fstatat(folder, path, status, flags);
}
ALIAS(__fxstatat64, __fxstatat);

HOOK(int, __xstat, int version, const char *path, struct stat *status) {
    return hook___fxstatat(version, AT_FDCWD, path, status, 0);
}
ALIAS(__xstat64, __xstat);

HOOK(int, __lxstat, int version, const char *path, struct stat *status) {
    return hook___fxstatat(version, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
ALIAS(__lxstat64, __lxstat);

HOOK(int, statx, int folder, const char *path, int flags, unsigned mask, void *status) {
    /* libc's own makes up for a kernel that lacks the call. */
    if (!NEXT(statx)) return finish(-ENOSYS);
    REDIRECTED(folder, follows(flags), NEXT(statx)(folder, path, flags, mask, status));
}

HOOK(int, access, const char *path, int mode) {
    REDIRECTED(AT_FDCWD, true, finish(SYS(faccessat, AT_FDCWD, path, mode)));
}

HOOK(int, faccessat, int folder, const char *path, int mode, int flags) {
    REDIRECTED(folder, follows(flags), NEXT(faccessat)(folder, path, mode, flags));
}

HOOK(int, euidaccess, const char *path, int mode) {
    return hook_faccessat(AT_FDCWD, path, mode, AT_EACCESS);
}
ALIAS(eaccess, euidaccess);

HOOK(ssize_t, readlinkat, int folder, const char *path, char *buffer, size_t size) {
    REDIRECTED(folder, false, finish(SYS(readlinkat, folder, path, buffer, size)));
}

HOOK(ssize_t, readlink, const char *path, char *buffer, size_t size) {
    return hook_readlinkat(AT_FDCWD, path, buffer, size);
}

HOOK(ssize_t, __readlinkat_chk, int folder, const char *path, char *buffer, size_t size, size_t room) {
    if (size > room) abort();
    return hook_readlinkat(folder, path, buffer, size);
}

HOOK(ssize_t, __readlink_chk, const char *path, char *buffer, size_t size, size_t room) {
    return hook___readlinkat_chk(AT_FDCWD, path, buffer, size, room);
}

HOOK(int, statfs, const char *path, void *status) {
    REDIRECTED(AT_FDCWD, true, finish(SYS(statfs, path, status)));
}
ALIAS(statfs64, statfs);

HOOK(int, statvfs, const char *path, void *status) {
    REDIRECTED(AT_FDCWD, true, NEXT(statvfs)(path, status));
}
ALIAS(statvfs64, statvfs);

HOOK(long, pathconf, const char *path, int name) {
    REDIRECTED(AT_FDCWD, true, NEXT(pathconf)(path, name));
}

HOOK(ssize_t, getxattr, const char *path, const char *name, void *value, size_t size) {
    REDIRECTED(AT_FDCWD, true, finish(SYS(getxattr, path, name, value, size)));
}

HOOK(ssize_t, lgetxattr, const char *path, const char *name, void *value, size_t size) {
    REDIRECTED(AT_FDCWD, false, finish(SYS(lgetxattr, path, name, value, size)));
}

HOOK(ssize_t, listxattr, const char *path, char *names, size_t size) {
    REDIRECTED(AT_FDCWD, true, finish(SYS(listxattr, path, names, size)));
}

HOOK(ssize_t, llistxattr, const char *path, char *names, size_t size) {
    REDIRECTED(AT_FDCWD, false, finish(SYS(llistxattr, path, names, size)));
}

HOOK(int, inotify_add_watch, int watcher, const char *path, uint32_t mask) {
    REDIRECTED(AT_FDCWD, true, finish(SYS(inotify_add_watch, watcher, path, mask)));
}

HOOK(int, chdir, const char *path) { REDIRECTED(AT_FDCWD, true, finish(SYS(chdir, path))); }

HOOK(int, posix_spawn_file_actions_addchdir_np, posix_spawn_file_actions_t *actions, const char *path) {
    Place place;
    if (!NEXT(posix_spawn_file_actions_addchdir_np)) return ENOSYS;
    int error = redirect(&place, AT_FDCWD, &path, true);
    return error ? -error : NEXT(posix_spawn_file_actions_addchdir_np)(actions, path);
}

HOOK(char *, getcwd, char *buffer, size_t size) {
    char real[PATH_MAX];
    if (!layout() || descriptor_path(AT_FDCWD, real, sizeof real) < 0)
        return NEXT(getcwd)(buffer, size);
    const char *path = visible(real);
    if (!buffer && !size) return strdup(path);
    if (strlen(path) >= size) return finish(size ? -ERANGE : -EINVAL), NULL;
    if (!buffer) buffer = malloc(size);
    return buffer ? strcpy(buffer, path) : NULL;
}

HOOK(char *, __getcwd_chk, char *buffer, size_t size, size_t room) {
    if (size > room) abort();
    return hook_getcwd(buffer, size);
}

HOOK(char *, get_current_dir_name, void) { return hook_getcwd(NULL, 0); }

HOOK(char *, realpath, const char *path, char *resolved) {
    Place place;
    if (finish(redirect(&place, AT_FDCWD, &path, true))) return NULL;
    const char *found;
    if (place.at.mode && !place.in_proc) {
        found = lower(&place);
    } else {
        char *real = malloc(PATH_MAX);
        found = real && NEXT(realpath)(path, real) ? strcpy(place.text, real) : NULL;
        free(real);
        if (!found) return NULL;
        if (layout()) found = visible(found);
    }
    return resolved ? strcpy(resolved, found) : strdup(found);
}

HOOK(char *, __realpath_chk, const char *path, char *resolved, size_t room) {
    if (room < PATH_MAX) abort();
    return hook_realpath(path, resolved);
}

HOOK(char *, canonicalize_file_name, const char *path) { return hook_realpath(path, NULL); }
