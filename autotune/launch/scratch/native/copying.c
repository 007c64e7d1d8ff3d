/* Operations on real files, from which changes are made. */

#include "overlay.h"

#include <time.h>

void random_letters(char *letters, size_t count) {
    static const char alphabet[] = "abcdefghijklmnopqrstuvwxyz234567";
    static _Atomic uint64_t calls;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t seed[] = {calls++, SYS(gettid, 0), now.tv_sec, now.tv_nsec};
    uint64_t bits = hash_of((const char *)seed, sizeof seed);
    for (size_t i = 0; i < count; i++, bits = bits << 5 | bits >> 59) letters[i] = alphabet[bits >> 59];
}

int make_parents(char *path) {
    char *slash = strrchr(path, '/');
    if (slash == path) return 0;
    *slash = 0;
    int error = make_folders(path);
    *slash = '/';
    return error;
}

int make_folders(char *path) {
    if (mode_at(path) > 0) return 0;
    TRY(make_parents(path));
    int error = SYS(mkdirat, AT_FDCWD, path, 0777);
    return error == -EEXIST ? 0 : error;
}

int rename_path(const char *source, const char *target) {
#ifdef SYS_renameat
    return SYS(renameat, AT_FDCWD, source, AT_FDCWD, target);
#else
    return SYS(renameat2, AT_FDCWD, source, AT_FDCWD, target, 0);
#endif
}

static int copy_range(int reader, int writer, off_t start, off_t end) {
    TRY(SYS(lseek, writer, start, SEEK_SET));
    while (start < end) {
        long sent = SYS(sendfile, writer, reader, &start, (size_t)(end - start));
        if (!sent) break;
        if (sent != -EINTR) TRY(sent);
    }
    return 0;
}

/* Holes stay holes: an LMDB file may be a sparse terabyte. */
static int copy_contents(int reader, int writer, off_t size) {
    for (off_t done = 0; done < size;) {
        off_t start = SYS(lseek, reader, done, SEEK_DATA);
        if (start == -ENXIO) break;
        off_t end = start < 0 ? start : SYS(lseek, reader, start, SEEK_HOLE);
        if (end <= done) start = done, end = size;
        TRY(copy_range(reader, writer, start, end));
        done = end;
    }
    return SYS(ftruncate, writer, size);
}

static __attribute__((noinline)) int copy_link(const char *source, const char *target) {
    char text[PATH_MAX];
    long length = SYS(readlinkat, AT_FDCWD, source, text, sizeof text - 1);
    TRY(length);
    text[length] = 0;
    return SYS(symlinkat, text, AT_FDCWD, target);
}

int copy_file(const char *source, const char *target, bool contents) {
    struct stat status;
    TRY(SYS(newfstatat, AT_FDCWD, source, &status, AT_SYMLINK_NOFOLLOW));
    if (S_ISLNK(status.st_mode)) return copy_link(source, target);
    if (!S_ISREG(status.st_mode)) return -EPERM;
    int writer = SYS(openat, AT_FDCWD, target, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    TRY(writer);
    int error = 0;
    if (contents) {
        int reader = SYS(openat, AT_FDCWD, source, O_RDONLY | O_CLOEXEC);
        error = reader < 0 ? reader : copy_contents(reader, writer, status.st_size);
        if (reader >= 0) SYS(close, reader);
    }
    struct timespec times[] = {status.st_atim, status.st_mtim};
    SYS(fchmod, writer, status.st_mode & ALLPERMS);
    SYS(utimensat, writer, NULL, times, 0);
    int closing = SYS(close, writer);
    return error ? error : closing;
}
