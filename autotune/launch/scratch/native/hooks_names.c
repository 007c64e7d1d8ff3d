/* The calls that make, remove or move a folder's entries. */

#include "overlay.h"

enum { NO_REPLACE = 1 }; /* RENAME_NOREPLACE, which old headers lack. */

static bool ends_in_dots(const char *path) {
    size_t end = strlen(path);
    while (end && path[end - 1] == '/') end--;
    size_t start = end;
    while (start && path[start - 1] != '/') start--;
    return end > start && end - start <= 2 && !strncmp(path + start, "..", end - start);
}

static int refuse(const char *name, void *state) {
    (void)name, (void)state;
    return -ENOTEMPTY;
}

/* An allowed folder carries the kernel's rule, so it outlasts removal and remaking. */
static bool is_emptied(const Place *place) {
    return S_ISDIR(place->at.mode) && find_setting(ALLOWED, place->path, place->at.length) &&
           !for_each_name(place->path, refuse, NULL);
}

static int locked_mkdir(int folder, const char *path, mode_t mode) {
    Place place;
    TRY(locate(&place, folder, path, false));
    if (!place.at.allowed) return make_folder(&place, mode);
    return is_emptied(&place) ? 0 : SYS(mkdirat, AT_FDCWD, lower(&place), mode);
}

int mkdir_in_layer(int folder, const char *path, mode_t mode) {
    return layout() ? LOCKED(locked_mkdir(folder, path, mode)) : SYS(mkdirat, folder, path, mode);
}

HOOK(int, mkdirat, int folder, const char *path, mode_t mode) {
    return finish(mkdir_in_layer(folder, path, mode));
}

HOOK(int, mkdir, const char *path, mode_t mode) { return hook_mkdirat(AT_FDCWD, path, mode); }

static int locked_unlink(int folder, const char *path, int flags) {
    Place place;
    bool is_folder = flags & AT_REMOVEDIR;
    TRY(locate(&place, folder, path, false));
    if (ends_in_dots(path)) return is_folder ? -EINVAL : -EISDIR;
    if (!place.at.allowed) return remove_place(&place, is_folder);
    return is_folder && is_emptied(&place) ? 0 : SYS(unlinkat, AT_FDCWD, lower(&place), flags);
}

int unlink_in_layer(int folder, const char *path, int flags) {
    return layout() ? LOCKED(locked_unlink(folder, path, flags)) : SYS(unlinkat, folder, path, flags);
}

HOOK(int, unlinkat, int folder, const char *path, int flags) {
    return finish(unlink_in_layer(folder, path, flags));
}

HOOK(int, unlink, const char *path) { return hook_unlinkat(AT_FDCWD, path, 0); }

HOOK(int, rmdir, const char *path) { return hook_unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }

HOOK(int, remove, const char *path) {
    int error = unlink_in_layer(AT_FDCWD, path, 0);
    return error == -EISDIR ? hook_rmdir(path) : finish(error);
}

static int real_rename(int from, const char *old, int to, const char *new, unsigned flags) {
#ifdef SYS_renameat
    if (!flags) return SYS(renameat, from, old, to, new);
#endif
    return SYS(renameat2, from, old, to, new, flags);
}

static int locked_rename(int from, const char *old, int to, const char *new, unsigned flags) {
    Place source, target;
    TRY(locate(&source, from, old, false));
    TRY(locate(&target, to, new, false));
    if (flags & NO_REPLACE && source.at.mode && target.at.mode) return -EEXIST;
    if (ends_in_dots(old) || ends_in_dots(new)) return -EBUSY;
    if (source.at.mode && !S_ISDIR(source.at.mode) && new[strlen(new) - 1] == '/') return -ENOTDIR;
    if (source.at.allowed && target.at.allowed)
        return real_rename(AT_FDCWD, lower(&source), AT_FDCWD, lower(&target), flags);
    return flags & ~NO_REPLACE ? -EINVAL : rename_place(&source, &target);
}

HOOK(int, renameat2, int from, const char *old, int to, const char *new, unsigned flags) {
    return finish(layout() ? LOCKED(locked_rename(from, old, to, new, flags))
                           : real_rename(from, old, to, new, flags));
}

HOOK(int, renameat, int from, const char *old, int to, const char *new) {
    return hook_renameat2(from, old, to, new, 0);
}

HOOK(int, rename, const char *old, const char *new) {
    return hook_renameat2(AT_FDCWD, old, AT_FDCWD, new, 0);
}

/* Makes room at `*path`, and points it to where the new entry belongs. */
static int redirect_new(Place *place, int folder, const char **path) {
    TRY(locate(place, folder, *path, false));
    *path = place->at.allowed ? lower(place) : upper(place);
    return place->at.allowed ? 0 : vacate(place);
}

/* If the entry could not be made, what was deleted there stays deleted. */
static int settle(Place *place, int error) {
    if (error && !place->at.allowed) hide(place);
    return error;
}

static int locked_symlink(const char *target, int folder, const char *path) {
    Place place;
    TRY(redirect_new(&place, folder, &path));
    return settle(&place, SYS(symlinkat, target, AT_FDCWD, path));
}

int symlink_in_layer(const char *target, int folder, const char *path) {
    return layout() ? LOCKED(locked_symlink(target, folder, path)) : SYS(symlinkat, target, folder, path);
}

HOOK(int, symlinkat, const char *target, int folder, const char *path) {
    return finish(symlink_in_layer(target, folder, path));
}

HOOK(int, symlink, const char *target, const char *path) {
    return hook_symlinkat(target, AT_FDCWD, path);
}

static int locked_link(int from, const char *old, int to, const char *new, int flags) {
    Place source, target;
    bool by_descriptor = flags & AT_EMPTY_PATH && old && !*old;
    if (!by_descriptor) {
        TRY(locate(&source, from, old, flags & AT_SYMLINK_FOLLOW));
        /* A link to the user's own file would let a later write reach it. */
        if (!source.at.allowed) TRY(copy_up(&source, true));
        old = source.at.allowed ? lower(&source) : upper(&source);
    }
    TRY(redirect_new(&target, to, &new));
    return settle(&target, SYS(linkat, from, old, AT_FDCWD, new, flags));
}

HOOK(int, linkat, int from, const char *old, int to, const char *new, int flags) {
    return finish(layout() ? LOCKED(locked_link(from, old, to, new, flags))
                           : SYS(linkat, from, old, to, new, flags));
}

HOOK(int, link, const char *old, const char *new) {
    return hook_linkat(AT_FDCWD, old, AT_FDCWD, new, 0);
}

static int locked_mknod(int folder, const char *path, mode_t mode, dev_t device) {
    Place place;
    TRY(redirect_new(&place, folder, &path));
    return settle(&place, SYS(mknodat, AT_FDCWD, path, mode, device));
}

HOOK(int, mknodat, int folder, const char *path, mode_t mode, dev_t device) {
    return finish(layout() ? LOCKED(locked_mknod(folder, path, mode, device))
                           : SYS(mknodat, folder, path, mode, device));
}

HOOK(int, mknod, const char *path, mode_t mode, dev_t device) {
    return hook_mknodat(AT_FDCWD, path, mode, device);
}

HOOK(int, __xmknodat, int version, int folder, const char *path, mode_t mode, dev_t *device) {
    (void)version;
    return hook_mknodat(folder, path, mode, *device);
}

HOOK(int, __xmknod, int version, const char *path, mode_t mode, dev_t *device) {
    return hook___xmknodat(version, AT_FDCWD, path, mode, device);
}

HOOK(int, mkfifoat, int folder, const char *path, mode_t mode) {
    return hook_mknodat(folder, path, mode | S_IFIFO, 0);
}

HOOK(int, mkfifo, const char *path, mode_t mode) { return hook_mkfifoat(AT_FDCWD, path, mode); }
