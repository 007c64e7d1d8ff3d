/* Preloaded, this makes every write below $SLOW_FOLDER take as long as it would at $SLOW_MB_PER_S.
 * It lies under Python and C++ alike, so it cannot tell who is writing. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

static ssize_t delayed(int file, ssize_t bytes) {
    const char *folder = getenv("SLOW_FOLDER"), *rate = getenv("SLOW_MB_PER_S");
    char link[64], path[4096] = "";
    int error = errno;
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (bytes > 0 && folder && rate && readlink(link, path, sizeof path - 1) > 0 &&
        !strncmp(path, folder, strlen(folder))) {
        long long ns = bytes * 1e3 / atof(rate);
        struct timespec left = {ns / 1000000000, ns % 1000000000};
        while (nanosleep(&left, &left)) {
        }
    }
    errno = error;
    return bytes;
}

ssize_t write(int file, const void *data, size_t size) {
    static ssize_t (*real)(int, const void *, size_t);
    real = real ? real : dlsym(RTLD_NEXT, "write");
    return delayed(file, real(file, data, size));
}

ssize_t writev(int file, const struct iovec *parts, int count) {
    static ssize_t (*real)(int, const struct iovec *, int);
    real = real ? real : dlsym(RTLD_NEXT, "writev");
    return delayed(file, real(file, parts, count));
}
