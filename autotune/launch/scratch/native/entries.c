/* Reads a real folder without allocating. */

#include "overlay.h"

int open_entries(Entries *entries, const char *path) {
    entries->next = entries->end = 0;
    entries->descriptor = SYS(openat, AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return entries->descriptor < 0 ? entries->descriptor : 0;
}

/* After the last entry, `end` is 0 or an error. */
const struct dirent64 *next_entry(Entries *entries) {
    if (entries->next >= entries->end) {
        entries->next = 0;
        entries->end = SYS(getdents64, entries->descriptor, entries->buffer, sizeof entries->buffer);
        if (entries->end <= 0) return NULL;
    }
    const struct dirent64 *entry = (const void *)(entries->buffer + entries->next);
    entries->next += entry->d_reclen;
    return entry;
}

bool is_dots(const char *name) { return !strcmp(name, ".") || !strcmp(name, ".."); }

int for_each_name(const char *folder, int (*visit)(const char *name, void *state), void *state) {
    Entries entries;
    TRY(open_entries(&entries, folder));
    int result = 0;
    for (const struct dirent64 *entry; !result && (entry = next_entry(&entries));)
        if (!is_dots(entry->d_name)) result = visit(entry->d_name, state);
    SYS(close, entries.descriptor);
    return entries.end < 0 ? entries.end : result;
}
