/* Resolves a path as the job sees it: the user's files, overlaid with what the job has changed. */

#include "overlay.h"

enum { MAX_LINKS = 40, CACHED_FOLDERS = 1 << 15 };

/* The job cannot change lower folders, and on a network disk each look-up costs. */
static _Atomic uint64_t lower_folders[CACHED_FOLDERS];

/* The names that are yet to be resolved. They end the buffer, so that more fit in front. */
typedef struct {
    char *rest;
    char buffer[PATH_MAX];
} Pending;

uint64_t hash_of(const char *text, size_t length) {
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    while (length--) hash = (hash ^ (unsigned char)*text++) * 0x100000001b3;
    return hash;
}

long mode_at(const char *path) {
    struct stat status;
    long error = SYS(newfstatat, AT_FDCWD, path, &status, AT_SYMLINK_NOFOLLOW);
    if (error == -ENOENT || error == -ENOTDIR) return 0;
    return error ? error : (long)status.st_mode;
}

bool is_whiteout(int folder, const char *path) {
    char target[sizeof WHITEOUT];
    long length = SYS(readlinkat, folder, path, target, sizeof target);
    return length == sizeof WHITEOUT - 1 && !memcmp(target, WHITEOUT, length);
}

long descriptor_path(int descriptor, char *buffer, size_t size) {
    long length;
    if (descriptor == AT_FDCWD) {
        TRY(length = SYS(getcwd, buffer, size));
        length--;
    } else {
        if (descriptor < 0) return -EBADF;
        char link[32] = "/proc/self/fd/", *digit = link + strlen(link);
        for (int rest = descriptor; rest >= 10; rest /= 10) digit++;
        do *digit-- = '0' + descriptor % 10;
        while (descriptor /= 10);
        length = SYS(readlinkat, AT_FDCWD, link, buffer, size);
        if (length < 0) return -EBADF;
        if ((size_t)length == size) return -ENAMETOOLONG;
        buffer[length] = 0;
    }
    return buffer[0] == '/' ? length : -EBADF;
}

const char *visible(const char *path) {
    const Layout *all = layout();
    for (const Setting *each = all->settings; each < all->settings + all->count; each++)
        if (each->kind == TREE && is_within(path, each->text))
            return path[each->length] ? path + each->length : "/";
    return path;
}

char *upper(Place *place) {
    const Setting *tree = place->at.tree;
    return memcpy(place->path - tree->length, tree->text, tree->length);
}

const char *lower(const Place *place) { return place->at.length ? place->path : "/"; }

bool is_merged(const Place *place) {
    return S_ISDIR(place->at.mode) && S_ISDIR(place->at.lower_mode);
}

/* A folder keeps its identity when the job first writes into it. */
static bool is_read_in_place(const Place *place) {
    return place->at.allowed || is_merged(place) || (place->at.mode && !place->at.changed);
}

const char *physical(Place *place) { return is_read_in_place(place) ? lower(place) : upper(place); }

void return_to(Place *place, Node node) {
    place->at = node;
    place->path[node.length] = 0;
}

static void go_to_top(Place *place) {
    bool allowed = find_setting(ALLOWED, "/", 1);
    return_to(place, (Node){0, layout()->top_tree, S_IFDIR, S_IFDIR, true, allowed, false});
}

int append_name(Place *place, const char *name, size_t length) {
    char *end = place->path + place->at.length;
    if (length + 2 > (size_t)(place->text + sizeof place->text - end)) return -ENAMETOOLONG;
    *end++ = '/';
    *(char *)mempcpy(end, name, length) = 0;
    place->at.length += length + 1;
    return 0;
}

static long lower_mode_of(const Place *place) {
    uint64_t hash = hash_of(place->path, place->at.length);
    _Atomic uint64_t *slot = &lower_folders[hash % CACHED_FOLDERS];
    if (*slot == hash) return S_IFDIR;
    long mode = mode_at(place->path);
    if (mode > 0 && S_ISDIR(mode)) *slot = hash;
    return mode;
}

int descend(Place *place, const char *name, size_t length) {
    Node parent = place->at, *at = &place->at;
    TRY(append_name(place, name, length));
    const Setting *mount = find_setting(MOUNT, place->path, at->length);
    if (mount) at->tree = mount + 1;
    at->allowed = parent.allowed || find_setting(ALLOWED, place->path, at->length);
    at->in_new_folder = !S_ISDIR(parent.lower_mode);
    long below = 0, above = 0;
    if (at->allowed)
        TRY(below = mode_at(place->path));
    else if (!at->in_new_folder)
        TRY(below = lower_mode_of(place));
    if (!at->allowed && (parent.changed || mount)) TRY(above = mode_at(upper(place)));
    at->lower_mode = below;
    at->changed = above != 0;
    at->mode = above ? above : below;
    if (S_ISLNK(above) && is_whiteout(AT_FDCWD, upper(place))) at->mode = 0;
    return 0;
}

static size_t room_in(const Pending *pending) { return pending->rest - pending->buffer; }

/* Makes the first `length` bytes of the buffer the next names. */
static int prepend(Pending *pending, size_t length) {
    if (length + 1 >= room_in(pending)) return -ENAMETOOLONG;
    *--pending->rest = '/';
    pending->rest = memmove(pending->rest - length, pending->buffer, length);
    return 0;
}

static bool has_names(Pending *pending) {
    while (*pending->rest == '/') pending->rest++;
    return *pending->rest;
}

static bool is_in_temp(const Place *place) {
    const Setting *temp = layout()->temp;
    return place->at.length > temp->length && is_within(place->path, temp->text) &&
           !strchr(place->path + temp->length + 1, '/');
}

/* Whether this link stands in the job's temporary folder for an entry of the user's. */
static bool is_mirror(const Place *link, const char *target) {
    const Layout *all = layout();
    return is_in_temp(link) && is_within(target, all->user_temp->text) &&
           !strcmp(target + all->user_temp->length, link->path + all->temp->length);
}

/* Returns 1 if it has gone on to the link's target. */
static int follow_link(Place *place, Node parent, Pending *pending, bool wanted) {
    if (!wanted && !is_in_temp(place)) return 0;
    long length = SYS(readlinkat, AT_FDCWD, physical(place), pending->buffer, room_in(pending));
    TRY(length);
    if ((size_t)length == room_in(pending)) return -ENAMETOOLONG;
    pending->buffer[length] = 0;
    if (!wanted && !is_mirror(place, pending->buffer)) return 0;
    if (place->at.changed || is_in_temp(place)) place->direct = false;
    if (pending->buffer[0] == '/')
        go_to_top(place);
    else
        return_to(place, parent);
    TRY(prepend(pending, length));
    return 1;
}

/* Walking down again costs less than the stack that a trail of nodes would need. */
static int go_to_parent(Place *place, Pending *pending) {
    size_t length = place->at.length ? (size_t)(strrchr(place->path, '/') - place->path) : 0;
    if (length >= room_in(pending)) return -ENAMETOOLONG;
    memcpy(pending->buffer, place->path, length);
    if (!is_merged(place)) place->direct = false;
    go_to_top(place);
    return prepend(pending, length);
}

static int walk(Place *place, Pending *pending, bool follow) {
    place->path = place->text + layout()->longest_tree;
    place->direct = true;
    place->in_proc = false;
    go_to_top(place);
    for (int links = 0; has_names(pending);) {
        if (!S_ISDIR(place->at.mode)) return place->at.mode ? -ENOTDIR : -ENOENT;
        const char *name = pending->rest;
        size_t length = strcspn(name, "/");
        pending->rest += length;
        if (length <= 2 && !strncmp(name, "..", length)) {
            if (length == 2) TRY(go_to_parent(place, pending));
            continue;
        }
        if (!place->at.length && length == 4 && !memcmp(name, "proc", 4)) {
            /* Its links are the kernel's own, and need not name a path. */
            place->in_proc = place->at.allowed = true;
            place->at.changed = false;
            return append_name(place, name, strlen(name));
        }
        Node parent = place->at;
        TRY(descend(place, name, length));
        if (find_setting(TREE, place->path, place->at.length)) {
            /* A working folder or a descriptor that exists in the upper tree alone. */
            place->direct = false;
            go_to_top(place);
        } else if (S_ISLNK(place->at.mode)) {
            int followed = follow_link(place, parent, pending, has_names(pending) || follow);
            TRY(followed);
            if ((links += followed) > MAX_LINKS) return -ELOOP;
        }
    }
    if (!is_read_in_place(place)) place->direct = false;
    return 0;
}

int locate(Place *place, int folder, const char *path, bool follow) {
    if (!path) return -EFAULT;
    size_t length = strlen(path);
    if (!length) return -ENOENT;
    if (length >= PATH_MAX - 1) return -ENAMETOOLONG;
    Pending pending;
    pending.rest = memcpy(pending.buffer + PATH_MAX - length - 1, path, length + 1);
    if (*path != '/') {
        long start = descriptor_path(folder, pending.buffer, room_in(&pending));
        TRY(start);
        TRY(prepend(&pending, start));
    }
    TRY(walk(place, &pending, follow));
    mode_t mode = place->at.mode;
    return path[length - 1] == '/' && mode && !S_ISDIR(mode) && !S_ISLNK(mode) ? -ENOTDIR : 0;
}

int locate_descriptor(Place *place, int descriptor) {
    TRY(descriptor_path(descriptor, place->text, sizeof place->text));
    Pending pending;
    size_t size = strlen(place->text) + 1;
    pending.rest = memcpy(pending.buffer + PATH_MAX - size, place->text, size);
    return walk(place, &pending, false);
}

int redirect(Place *place, int folder, const char **path, bool follow) {
    place->at = (Node){0};
    if (!layout() || !*path || !**path) return 0;
    int error = locate(place, folder, *path, follow || (*path)[strlen(*path) - 1] == '/');
    if (error == -ENOENT || error == -ENOTDIR || error == -ELOOP) return error;
    if (error) {
        /* The kernel needs neither the folders above the working folder nor a short path. */
        place->at = (Node){0};
        return 0;
    }
    if (!place->at.mode && !place->at.allowed) {
        note_missing(place);
        return -ENOENT;
    }
    if (!place->direct) *path = physical(place);
    return 0;
}
