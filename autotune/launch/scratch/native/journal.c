/* What the job tells the command line about the layer. The events are those of journal.py. */

#include "overlay.h"

#include <sys/uio.h>

enum { REMEMBERED = 1 << 10 };

static bool is_news(uint64_t hash) {
    static _Atomic uint64_t told[REMEMBERED];
    return atomic_exchange(&told[hash % REMEMBERED], hash) != hash;
}

void record(const char *event, const char *detail) {
    const Setting *state = layout()->state;
    char path[state->length + sizeof "/journal"];
    strcpy(stpcpy(path, state->text), "/journal");
    int journal = SYS(openat, AT_FDCWD, path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (journal < 0) return;
    struct iovec parts[] = {
        {(void *)event, strlen(event)}, {"\t", 1}, {(void *)detail, strlen(detail) + 1}};
    SYS(writev, journal, parts, 3);
    SYS(close, journal);
}

/* Records one example of each kind of new file that the job reads again. */
void note_read(const Place *place) {
    if (!place->at.changed || place->at.lower_mode || !S_ISREG(place->at.mode)) return;
    const char *name = strrchr(place->path, '/'), *extension = strrchr(name, '.');
    uint64_t kind = hash_of(place->path, name - place->path);
    if (is_news(kind + hash_of(extension, extension ? strlen(extension) : 0)))
        record("read back", place->path);
}

void note_missing(const Place *place) {
    if (place->at.in_new_folder && is_news(hash_of(place->path, place->at.length)))
        record("missing", place->path);
}
