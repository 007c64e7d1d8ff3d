/* The calls that open a file, or make a temporary one. */

#include "overlay.h"

#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>

enum { TEMPLATE_LETTERS = 6, MAX_ATTEMPTS = 1000, MAX_MODE_LENGTH = 64 };

static bool is_unnamed(int flags) { return (flags & O_TMPFILE) == O_TMPFILE; }

static bool follows(int flags) {
    return !(flags & O_NOFOLLOW) && !(flags & O_CREAT && flags & O_EXCL);
}

static int prepare(Place *place, int folder, const char **path, int *flags, mode_t mode) {
    TRY(locate(place, folder, *path, follows(*flags)));
    if (is_unnamed(*flags) && S_ISDIR(place->at.mode)) {
        TRY(copy_up(place, false));
        *path = upper(place);
        return 0;
    }
    int created = prepare_file(place, *flags, mode);
    *path = physical(place);
    *flags &= ~O_EXCL;
    return created;
}

/* Rewrites the path and the flags for the kernel. Returns 1 if the file had to be created. */
static int redirect_open(Place *place, int folder, const char **path, int *flags, mode_t mode) {
    if (!layout()) return 0;
    if (*flags & O_PATH || !(*flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC))) {
        TRY(redirect(place, folder, path, follows(*flags)));
        note_read(place);
        return 0;
    }
    TRY(locate(place, folder, *path, follows(*flags)));
    if (place->at.allowed) {
        if (!place->direct) *path = place->path;
        return 0;
    }
    if (*flags & O_CREAT && (*path)[strlen(*path) - 1] == '/') return -EISDIR;
    return LOCKED(prepare(place, folder, path, flags, mode));
}

int open_in_layer(int folder, const char *path, int flags, mode_t mode) {
    Place place;
    int created = redirect_open(&place, folder, &path, &flags, mode);
    TRY(created);
    /* Outside the lock, since opening a pipe waits for its reader. */
    int file = SYS(openat, folder, path, flags, mode);
    struct stat status;
    if (file >= 0 && created && (mode & 0600) != 0600 && !SYS(fstat, file, &status))
        SYS(fchmod, file, status.st_mode & mode);
    return file;
}

#define MODE_AFTER(flags)                                                       \
    ({                                                                          \
        va_list rest_;                                                          \
        va_start(rest_, flags);                                                 \
        mode_t mode_ = flags & O_CREAT || is_unnamed(flags) ? va_arg(rest_, mode_t) : 0; \
        va_end(rest_);                                                          \
        mode_;                                                                  \
    })

HOOK(int, open, const char *path, int flags, ...) {
    return finish(open_in_layer(AT_FDCWD, path, flags, MODE_AFTER(flags)));
}
ALIAS(open64, open);

HOOK(int, openat, int folder, const char *path, int flags, ...) {
    return finish(open_in_layer(folder, path, flags, MODE_AFTER(flags)));
}
ALIAS(openat64, openat);

HOOK(int, __open_2, const char *path, int flags) {
    return finish(open_in_layer(AT_FDCWD, path, flags, 0));
}
ALIAS(__open64_2, __open_2);

HOOK(int, __openat_2, int folder, const char *path, int flags) {
    return finish(open_in_layer(folder, path, flags, 0));
}
ALIAS(__openat64_2, __openat_2);

HOOK(int, creat, const char *path, mode_t mode) {
    return finish(open_in_layer(AT_FDCWD, path, O_WRONLY | O_CREAT | O_TRUNC, mode));
}
ALIAS(creat64, creat);

static int truncate_in_layer(const char *path, off_t length) {
    Place place;
    int flags = O_WRONLY;
    TRY(redirect_open(&place, AT_FDCWD, &path, &flags, 0));
    return SYS(truncate, path, length);
}

HOOK(int, truncate, const char *path, off_t length) { return finish(truncate_in_layer(path, length)); }
ALIAS(truncate64, truncate);

/* Copies `mode` to `rewritten`, without its "x" if the file has been created here. */
static int redirect_stream(Place *place, const char **path, const char *mode, char *rewritten) {
    if (strlen(mode) >= MAX_MODE_LENGTH) return -EINVAL;
    size_t letters = strcspn(strcpy(rewritten, mode), ",");
    char *exclusive = memchr(rewritten, 'x', letters);
    int flags = memchr(mode, '+', letters) ? O_RDWR : 0;
    if (*mode == 'w') flags |= O_CREAT | O_TRUNC;
    if (*mode == 'a') flags |= O_CREAT;
    int created = 0;
    if (exclusive) flags |= O_EXCL;
    if (*path) TRY(created = redirect_open(place, AT_FDCWD, path, &flags, 0666));
    if (created && exclusive) *exclusive = 'b';
    return 0;
}

HOOK(FILE *, fopen, const char *path, const char *mode) {
    Place place;
    char rewritten[MAX_MODE_LENGTH];
    if (finish(redirect_stream(&place, &path, mode, rewritten))) return NULL;
    return NEXT(fopen)(path, rewritten);
}
ALIAS(fopen64, fopen);

HOOK(FILE *, freopen, const char *path, const char *mode, FILE *stream) {
    Place place;
    char rewritten[MAX_MODE_LENGTH];
    if (finish(redirect_stream(&place, &path, mode, rewritten))) return NULL;
    return NEXT(freopen)(path, rewritten, stream);
}
ALIAS(freopen64, freopen);

/* libc carries these out in the child, out of our sight. */
HOOK(int, posix_spawn_file_actions_addopen, posix_spawn_file_actions_t *actions, int descriptor,
     const char *path, int flags, mode_t mode) {
    Place place;
    int error = redirect_open(&place, AT_FDCWD, &path, &flags, mode);
    if (error < 0) return -error;
    return NEXT(posix_spawn_file_actions_addopen)(actions, descriptor, path, flags, mode);
}

static int make_temporary(char *template, int suffix, int flags, bool folder) {
    long start = (long)strlen(template) - suffix - TEMPLATE_LETTERS;
    if (suffix < 0 || start < 0 || strspn(template + start, "X") < TEMPLATE_LETTERS) return -EINVAL;
    flags = (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL;
    int result = -EEXIST;
    for (int attempt = 0; attempt < MAX_ATTEMPTS && result == -EEXIST; attempt++) {
        random_letters(template + start, TEMPLATE_LETTERS);
        result = folder ? mkdir_in_layer(AT_FDCWD, template, 0700)
                        : open_in_layer(AT_FDCWD, template, flags, 0600);
    }
    return result;
}

HOOK(int, mkostemps, char *template, int suffix, int flags) {
    return finish(make_temporary(template, suffix, flags, false));
}
ALIAS(mkostemps64, mkostemps);

HOOK(int, mkostemp, char *template, int flags) { return hook_mkostemps(template, 0, flags); }
ALIAS(mkostemp64, mkostemp);

HOOK(int, mkstemps, char *template, int suffix) { return hook_mkostemps(template, suffix, 0); }
ALIAS(mkstemps64, mkstemps);

HOOK(int, mkstemp, char *template) { return hook_mkostemps(template, 0, 0); }
ALIAS(mkstemp64, mkstemp);

HOOK(char *, mkdtemp, char *template) {
    return finish(make_temporary(template, 0, 0, true)) ? NULL : template;
}

/* libc's own ignores $TMPDIR, and would be refused by the kernel. */
HOOK(FILE *, tmpfile, void) {
    char path[] = P_tmpdir "/tmpfXXXXXX";
    int file = hook_mkstemp(path);
    if (file < 0) return NULL;
    unlink_in_layer(AT_FDCWD, path, 0);
    FILE *stream = fdopen(file, "w+b");
    if (!stream) SYS(close, file);
    return stream;
}
ALIAS(tmpfile64, tmpfile);
