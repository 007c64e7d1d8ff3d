/* The calls that list a folder. One that the job has changed is served from a merged snapshot. */

#include "overlay.h"

#include <glob.h>
#include <stddef.h>

typedef struct dirent64 Entry;

typedef struct {
    Entry **items;
    size_t count, capacity;
} List;

/* Snapshots are reused and never unlinked, so that no lock is needed which a fork could strand. */
typedef struct Snapshot {
    DIR *_Atomic stream;
    List entries;
    size_t position;
    Entry current;
    struct Snapshot *next;
} Snapshot;

static Snapshot *_Atomic snapshots;

static Snapshot *snapshot_of(DIR *stream) {
    Snapshot *each = snapshots;
    while (each && each->stream != stream) each = each->next;
    return each;
}

static Snapshot *claim_snapshot(DIR *stream) {
    for (Snapshot *each = snapshots; each; each = each->next) {
        DIR *unused = NULL;
        if (atomic_compare_exchange_strong(&each->stream, &unused, stream)) return each;
    }
    Snapshot *made = calloc(1, sizeof *made);
    if (!made) return NULL;
    made->stream = stream;
    while (!atomic_compare_exchange_weak(&snapshots, &made->next, made)) continue;
    return made;
}

static int add(List *list, const Entry *entry) {
    if (list->count == list->capacity) {
        size_t capacity = 2 * list->capacity + 16;
        Entry **items = realloc(list->items, capacity * sizeof *items);
        if (!items) return -ENOMEM;
        list->items = items;
        list->capacity = capacity;
    }
    Entry *copy = malloc(entry->d_reclen);
    if (!copy) return -ENOMEM;
    list->items[list->count++] = memcpy(copy, entry, entry->d_reclen);
    return 0;
}

static void clear(List *list) {
    while (list->count) free(list->items[--list->count]);
    free(list->items);
    *list = (List){0};
}

static void release_snapshot(DIR *stream) {
    Snapshot *snapshot = stream ? snapshot_of(stream) : NULL;
    if (!snapshot) return;
    clear(&snapshot->entries);
    snapshot->stream = NULL;
}

/* In an upper folder, whiteouts get the type that BSD has for them. */
static int read_folder(List *list, const char *path, bool is_upper) {
    Entries entries;
    TRY(open_entries(&entries, path));
    int error = 0;
    for (const Entry *entry; !error && (entry = next_entry(&entries));) {
        error = add(list, entry);
        bool may_be_link = entry->d_type == DT_LNK || entry->d_type == DT_UNKNOWN;
        if (!error && is_upper && may_be_link && is_whiteout(entries.descriptor, entry->d_name))
            list->items[list->count - 1]->d_type = DT_WHT;
    }
    SYS(close, entries.descriptor);
    return entries.end < 0 ? entries.end : error;
}

static int by_name(const void *one, const void *other) {
    return strcmp((*(Entry *const *)one)->d_name, (*(Entry *const *)other)->d_name);
}

/* With a name, whether that entry of the folder is a root. Without, whether any is. */
static bool has_root(const Place *folder, const char *name) {
    const Layout *all = layout();
    for (const Setting *each = all->settings; each < all->settings + all->count; each++) {
        if (each->kind != ROOT || !is_within(each->text, folder->path)) continue;
        const char *rest = each->text + folder->at.length;
        if (*rest && !strchr(rest + 1, '/') && (!name || !strcmp(rest + 1, name))) return true;
    }
    return false;
}

/* Unchanged entries keep their order, which a dataset may depend on. */
static int merge(Place *folder, List *merged) {
    List above = {0};
    int error = folder->at.changed ? read_folder(&above, upper(folder), true) : 0;
    if (error == -ENOENT) error = 0;
    if (!error && is_merged(folder)) error = read_folder(merged, lower(folder), false);
    if (above.count) qsort(above.items, above.count, sizeof *above.items, by_name);
    size_t kept = 0;
    for (size_t i = 0; i < merged->count; i++) {
        Entry *entry = merged->items[i], **change = NULL;
        if (above.count) change = bsearch(&entry, above.items, above.count, sizeof entry, by_name);
        if (change) {
            if (entry->d_type != DT_DIR || (*change)->d_type != DT_DIR) entry->d_ino = (*change)->d_ino;
            entry->d_type = (*change)->d_type;
            (*change)->d_type = DT_WHT;
        }
        if (entry->d_type == DT_WHT || has_root(folder, entry->d_name))
            free(entry);
        else
            merged->items[kept++] = entry;
    }
    merged->count = kept;
    for (size_t i = 0; !error && i < above.count; i++)
        if (above.items[i]->d_type != DT_WHT) error = add(merged, above.items[i]);
    clear(&above);
    return error;
}

static int take_snapshot(DIR *stream, Place *folder) {
    if (!S_ISDIR(folder->at.mode) || !(folder->at.changed || has_root(folder, NULL))) return 0;
    Snapshot *snapshot = claim_snapshot(stream);
    if (!snapshot) return -ENOMEM;
    snapshot->position = 0;
    return merge(folder, &snapshot->entries);
}

static int take_snapshot_by_descriptor(DIR *stream) {
    Place folder;
    return layout() && !locate_descriptor(&folder, dirfd(stream)) ? take_snapshot(stream, &folder) : 0;
}

HOOK(int, closedir, DIR *stream) {
    release_snapshot(stream);
    return NEXT(closedir)(stream);
}

static DIR *close_on_error(DIR *stream, int error) {
    if (!error) return stream;
    hook_closedir(stream);
    return finish(error), NULL;
}

HOOK(DIR *, opendir, const char *path) {
    Place folder;
    if (finish(redirect(&folder, AT_FDCWD, &path, true))) return NULL;
    DIR *stream = NEXT(opendir)(path);
    return stream ? close_on_error(stream, take_snapshot(stream, &folder)) : NULL;
}

HOOK(DIR *, fdopendir, int descriptor) {
    DIR *stream = NEXT(fdopendir)(descriptor);
    return stream ? close_on_error(stream, take_snapshot_by_descriptor(stream)) : NULL;
}

HOOK(Entry *, readdir, DIR *stream) {
    Snapshot *snapshot = snapshot_of(stream);
    if (!snapshot) return NEXT(readdir)(stream);
    if (snapshot->position >= snapshot->entries.count) return NULL;
    /* Callers may copy a whole structure, which is longer than the entry. */
    snapshot->current = (Entry){0};
    const Entry *entry = snapshot->entries.items[snapshot->position++];
    memcpy(&snapshot->current, entry, offsetof(Entry, d_name) + strlen(entry->d_name));
    snapshot->current.d_off = snapshot->position;
    return &snapshot->current;
}
ALIAS(readdir64, readdir);

HOOK(int, readdir_r, DIR *stream, Entry *entry, Entry **result) {
    if (!snapshot_of(stream)) return NEXT(readdir_r)(stream, entry, result);
    Entry *found = hook_readdir(stream);
    *result = found ? memcpy(entry, found, offsetof(Entry, d_name) + strlen(found->d_name) + 1) : NULL;
    return 0;
}
ALIAS(readdir64_r, readdir_r);

HOOK(void, rewinddir, DIR *stream) {
    NEXT(rewinddir)(stream);
    release_snapshot(stream);
    take_snapshot_by_descriptor(stream);
}

HOOK(long, telldir, DIR *stream) {
    Snapshot *snapshot = snapshot_of(stream);
    return snapshot ? (long)snapshot->position : NEXT(telldir)(stream);
}

HOOK(void, seekdir, DIR *stream, long position) {
    Snapshot *snapshot = snapshot_of(stream);
    if (snapshot)
        snapshot->position = position;
    else
        NEXT(seekdir)(stream, position);
}

/* libc's own `scandir` and `glob` read folders by a way that no hook sees. */
HOOK(int, scandir, const char *path, Entry ***found, int (*wanted)(const Entry *),
     int (*compare)(const void *, const void *)) {
    DIR *stream = hook_opendir(path);
    if (!stream) return -1;
    List list = {0};
    int error = 0;
    for (const Entry *entry; !error && (entry = hook_readdir(stream));)
        if (!wanted || wanted(entry)) error = add(&list, entry);
    hook_closedir(stream);
    if (error) return clear(&list), finish(error);
    if (compare && list.count) qsort(list.items, list.count, sizeof *list.items, compare);
    *found = list.items;
    return list.count;
}
ALIAS(scandir64, scandir);

static void *glob_opendir(const char *path) { return hook_opendir(path); }

static struct dirent *glob_readdir(void *stream) { return (struct dirent *)hook_readdir(stream); }

static void glob_closedir(void *stream) { hook_closedir(stream); }

static int glob_stat(const char *path, struct stat *status) {
    return finish(stat_in_layer(AT_FDCWD, path, status, 0));
}

static int glob_lstat(const char *path, struct stat *status) {
    return finish(stat_in_layer(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW));
}

HOOK(int, glob, const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found) {
    if (!(flags & GLOB_ALTDIRFUNC)) {
        found->gl_opendir = glob_opendir;
        found->gl_readdir = glob_readdir;
        found->gl_closedir = glob_closedir;
        found->gl_stat = glob_stat;
    }
    /* Programs built before glibc 2.27 leave this one unset. */
    found->gl_lstat = glob_lstat;
    return NEXT(glob)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
}
ALIAS(glob64, glob);
