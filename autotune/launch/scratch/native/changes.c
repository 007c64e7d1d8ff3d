/* Copy-on-write: makes each change in the upper tree, and fails where the real one would. */

#include "overlay.h"

#include <sys/file.h>

enum { LARGE_COPY_BYTES = 128 << 20, STAGED_LETTERS = 12, ALREADY_HELD = INT_MAX };

#define STAGED_SIZE(place) ((place)->at.tree->length + sizeof "/staging/" + STAGED_LETTERS)

typedef struct {
    Place *source, *target;
} Move;

/* A signal handler that writes must not wait for its own thread. */
static __thread bool holding __attribute__((tls_model("initial-exec")));

/* A scheduler may start a shell on a node where no Python process has made the roots yet. */
static void make_roots(void) {
    const Layout *all = layout();
    for (const Setting *each = all->settings; each < all->settings + all->count; each++) {
        if (each->kind != ROOT) continue;
        char path[each->length + sizeof "/staging"];
        make_parents(strcpy(path, each->text));
        SYS(mkdirat, AT_FDCWD, path, 0700);
        make_folders(strcat(path, "/staging"));
    }
    SYS(mkdirat, AT_FDCWD, all->state->text, 0777);
}

int lock_layer(void) {
    if (holding) return ALREADY_HELD;
    const Setting *state = layout()->state;
    char path[state->length + sizeof "/lock"];
    strcpy(stpcpy(path, state->text), "/lock");
    int lock = SYS(openat, AT_FDCWD, path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (lock == -ENOENT) {
        make_roots();
        lock = SYS(openat, AT_FDCWD, path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    }
    TRY(lock);
    holding = true;
    /* Any other error means a cluster file system that has no locks. */
    while (SYS(flock, lock, LOCK_EX) == -EINTR) continue;
    return lock;
}

void unlock_layer(int lock) {
    if (lock == ALREADY_HELD) return;
    /* Closing is not enough: a child forked meanwhile shares the lock. */
    SYS(flock, lock, LOCK_UN);
    SYS(close, lock);
    holding = false;
}

static int check_writable(const char *path) { return SYS(faccessat, AT_FDCWD, path, W_OK); }

static int check_parent(Place *place) {
    char *slash = strrchr(place->path, '/');
    if (!slash) return -EBUSY;
    *slash = 0;
    const char *real = slash == place->path ? "/" : place->path;
    int error = check_writable(place->at.in_new_folder ? upper(place) : real);
    *slash = '/';
    return error;
}

/* Names the file that is built before it appears, whole, in the tree. */
static void stage(const Place *place, char *staged) {
    strcpy(staged, place->at.tree->text);
    char *name = stpcpy(strrchr(staged, '/'), "/staging/");
    random_letters(name, STAGED_LETTERS);
    name[STAGED_LETTERS] = 0;
}

static int publish(int error, const char *staged, Place *place) {
    if (!error) error = make_parents(upper(place));
    if (!error) error = rename_path(staged, upper(place));
    if (error) SYS(unlinkat, AT_FDCWD, staged, 0);
    return error;
}

int hide(Place *place) {
    if (!place->at.lower_mode) return 0;
    char staged[STAGED_SIZE(place)];
    stage(place, staged);
    return publish(SYS(symlinkat, WHITEOUT, AT_FDCWD, staged), staged, place);
}

int copy_up(Place *place, bool contents) {
    if (!place->at.mode) return note_missing(place), -ENOENT;
    if (S_ISDIR(place->at.mode)) return make_folders(upper(place));
    if (place->at.changed) return 0;
    struct stat status;
    TRY(SYS(newfstatat, AT_FDCWD, place->path, &status, AT_SYMLINK_NOFOLLOW));
    if (contents && status.st_size >= LARGE_COPY_BYTES) record("large copy", place->path);
    char staged[STAGED_SIZE(place)];
    stage(place, staged);
    TRY(publish(copy_file(place->path, staged, contents), staged, place));
    place->at.changed = true;
    return 0;
}

/* Creates or copies the file as `open` with these flags needs. Returns 1 if it is new. */
int prepare_file(Place *place, int flags, mode_t mode) {
    if (place->at.mode) {
        if (flags & O_CREAT && flags & O_EXCL) return -EEXIST;
        if (!S_ISREG(place->at.mode) || place->at.changed) return 0;
        TRY(check_writable(place->path));
        return copy_up(place, !(flags & O_TRUNC));
    }
    if (!(flags & O_CREAT)) return note_missing(place), -ENOENT;
    TRY(check_parent(place));
    char staged[STAGED_SIZE(place)];
    stage(place, staged);
    int file = SYS(openat, AT_FDCWD, staged, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode | 0600);
    TRY(file);
    TRY(publish(SYS(close, file), staged, place));
    place->at.mode = S_IFREG;
    place->at.changed = true;
    return 1;
}

/* Makes room for a new entry in the upper tree. */
int vacate(Place *place) {
    if (place->at.mode) return -EEXIST;
    TRY(check_parent(place));
    TRY(make_parents(upper(place)));
    return place->at.changed ? SYS(unlinkat, AT_FDCWD, upper(place), 0) : 0;
}

/* Hides an entry of a deleted lower folder from the new folder that takes its name. */
static int mask(const char *name, void *state) {
    Place *place = state;
    Node folder = place->at;
    TRY(append_name(place, name, strlen(name)));
    long above = mode_at(upper(place)), error = above < 0 ? above : 0;
    if (!above)
        error = SYS(symlinkat, WHITEOUT, AT_FDCWD, upper(place));
    else if (above > 0 && S_ISDIR(above) && S_ISDIR(mode_at(place->path)))
        error = for_each_name(place->path, mask, place);
    return_to(place, folder);
    return error;
}

static int drop_whiteouts(const char *name, void *state) {
    Place *place = state;
    Node folder = place->at;
    TRY(append_name(place, name, strlen(name)));
    const char *path = place->at.allowed ? place->path : upper(place);
    int error = 0;
    if (is_whiteout(AT_FDCWD, path))
        error = SYS(unlinkat, AT_FDCWD, path, 0);
    else if (S_ISDIR(mode_at(path)))
        error = for_each_name(path, drop_whiteouts, place);
    return_to(place, folder);
    return error;
}

static int remove_upper_folder(Place *place) {
    TRY(for_each_name(upper(place), drop_whiteouts, place));
    return SYS(unlinkat, AT_FDCWD, upper(place), AT_REMOVEDIR);
}

int make_folder(Place *place, mode_t mode) {
    TRY(vacate(place));
    int error = SYS(mkdirat, AT_FDCWD, upper(place), mode);
    if (error) return hide(place), error;
    return S_ISDIR(place->at.lower_mode) ? for_each_name(place->path, mask, place) : 0;
}

static int refuse_if_present(const char *name, void *state) {
    Place *place = state;
    Node folder = place->at;
    int error = descend(place, name, strlen(name));
    if (!error && place->at.mode && !find_setting(ROOT, place->path, place->at.length))
        error = -ENOTEMPTY;
    return_to(place, folder);
    return error;
}

static int check_empty(Place *folder) {
    if (is_merged(folder)) TRY(for_each_name(lower(folder), refuse_if_present, folder));
    return folder->at.changed ? for_each_name(upper(folder), refuse_if_present, folder) : 0;
}

int remove_place(Place *place, bool folder) {
    if (!place->at.mode) return note_missing(place), -ENOENT;
    if (S_ISDIR(place->at.mode) != folder) return folder ? -ENOTDIR : -EISDIR;
    if (folder) TRY(check_empty(place));
    TRY(check_parent(place));
    if (folder && place->at.changed)
        TRY(remove_upper_folder(place));
    else if (place->at.changed && !place->at.lower_mode)
        TRY(SYS(unlinkat, AT_FDCWD, upper(place), 0));
    return hide(place);
}

static int copy_tree_up(Place *place);

static int copy_child_up(const char *name, void *state) {
    Place *place = state;
    Node folder = place->at;
    int error = descend(place, name, strlen(name));
    if (!error && place->at.mode) error = copy_tree_up(place);
    return_to(place, folder);
    return error;
}

static int copy_tree_up(Place *place) {
    TRY(copy_up(place, true));
    return is_merged(place) ? for_each_name(place->path, copy_child_up, place) : 0;
}

static char *writable_path(Place *place) { return place->at.allowed ? place->path : upper(place); }

static int move(Move *both);

static int move_child(const char *name, void *state) {
    Move *both = state;
    Node source = both->source->at, target = both->target->at;
    int error = append_name(both->source, name, strlen(name));
    if (!error) error = append_name(both->target, name, strlen(name));
    if (!error) error = move(both);
    return_to(both->source, source);
    return_to(both->target, target);
    return error;
}

/* Renames, or copies where only the layer stands between two paths of one file system. */
static int move(Move *both) {
    char *source = writable_path(both->source), *target = writable_path(both->target);
    int error = rename_path(source, target);
    /* EACCES: the kernel lets the job write an allowed file, but not the folder around it. */
    if (error != -EXDEV && error != -EACCES) return error;
    long from = mode_at(source), to = mode_at(target);
    TRY(from);
    TRY(to);
    if (S_ISDIR(from)) {
        TRY(make_folders(target));
        TRY(for_each_name(source, move_child, both));
        return SYS(unlinkat, AT_FDCWD, source, AT_REMOVEDIR);
    }
    if (to && (S_ISLNK(to) || S_ISLNK(from))) TRY(SYS(unlinkat, AT_FDCWD, target, 0));
    TRY(copy_file(source, target, true));
    return SYS(unlinkat, AT_FDCWD, source, 0);
}

static bool holds_allowed_path(const Place *folder) {
    const Layout *all = layout();
    for (const Setting *each = all->settings; each < all->settings + all->count; each++)
        if (each->kind == ALLOWED && is_within(each->text, folder->path)) return true;
    return false;
}

static int check_rename(Place *source, Place *target) {
    bool folder = S_ISDIR(source->at.mode);
    if (is_within(target->path, source->path)) return -EINVAL;
    if (is_within(source->path, target->path)) return -ENOTEMPTY;
    if (target->at.mode && S_ISDIR(target->at.mode) != folder) return folder ? -ENOTDIR : -EISDIR;
    if (S_ISDIR(target->at.mode)) TRY(check_empty(target));
    if (is_merged(source) && holds_allowed_path(source)) return -EBUSY;
    TRY(check_parent(source));
    return check_parent(target);
}

int rename_place(Place *source, Place *target) {
    if (!source->at.mode) return note_missing(source), -ENOENT;
    if (!strcmp(source->path, target->path)) return 0;
    TRY(check_rename(source, target));
    bool folder = S_ISDIR(source->at.mode);
    if (!source->at.allowed) TRY(copy_tree_up(source));
    TRY(make_parents(writable_path(target)));
    if (target->at.changed && folder)
        TRY(target->at.mode ? remove_upper_folder(target) : SYS(unlinkat, AT_FDCWD, upper(target), 0));
    int error = move(&(Move){source, target});
    if (error) {
        if (target->at.changed && !mode_at(upper(target))) hide(target);
        return error;
    }
    if (is_merged(source) && !source->at.allowed)
        TRY(for_each_name(writable_path(target), drop_whiteouts, target));
    if (folder && S_ISDIR(target->at.lower_mode) && !target->at.allowed)
        TRY(for_each_name(target->path, mask, target));
    return source->at.allowed ? 0 : hide(source);
}
