/* Unix sockets that have a path. */

#include "overlay.h"

#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

enum { SOCKET_LETTERS = 8, PATH_SIZE = sizeof((struct sockaddr_un *)0)->sun_path };

static bool read_path(const struct sockaddr_un *address, socklen_t size, char path[PATH_SIZE + 1]) {
    size_t start = offsetof(struct sockaddr_un, sun_path);
    if (!layout() || !address || size <= start || size > sizeof *address) return false;
    if (address->sun_family != AF_UNIX || !address->sun_path[0]) return false;
    *(char *)mempcpy(path, address->sun_path, size - start) = 0;
    return true;
}

static int bind_in_layer(int socket, const struct sockaddr_un *address, socklen_t size) {
    char path[PATH_SIZE + 1];
    if (!read_path(address, size, path)) return SYS(bind, socket, address, size);
    {
        Place place;
        TRY(locate(&place, AT_FDCWD, path, false));
        if (place.at.allowed) return SYS(bind, socket, address, size);
        if (place.at.mode) return -EADDRINUSE;
    }
    /* A path in the upper tree would be too long for a socket, so a link stands there. */
    struct sockaddr_un real = {.sun_family = AF_UNIX};
    const Setting *temp = layout()->temp;
    if (temp->length + sizeof "/socket-" + SOCKET_LETTERS > PATH_SIZE) return -ENAMETOOLONG;
    random_letters(stpcpy(stpcpy(real.sun_path, temp->text), "/socket-"), SOCKET_LETTERS);
    TRY(SYS(bind, socket, &real, sizeof real));
    return symlink_in_layer(real.sun_path, AT_FDCWD, path);
}

HOOK(int, bind, int socket, const struct sockaddr_un *address, socklen_t size) {
    return finish(bind_in_layer(socket, address, size));
}

HOOK(int, connect, int socket, const struct sockaddr_un *address, socklen_t size) {
    char given[PATH_SIZE + 1];
    if (!read_path(address, size, given)) return NEXT(connect)(socket, address, size);
    Place place;
    const char *path = given;
    if (finish(redirect(&place, AT_FDCWD, &path, true))) return -1;
    if (path == given) return NEXT(connect)(socket, address, size);
    if (strlen(path) >= PATH_SIZE) return finish(-ENAMETOOLONG);
    struct sockaddr_un real = {.sun_family = AF_UNIX};
    strcpy(real.sun_path, path);
    return NEXT(connect)(socket, &real, sizeof real);
}
