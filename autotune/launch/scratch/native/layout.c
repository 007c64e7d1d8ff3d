/* Where the job's scratch files lie, from records of the form <letter><length>:<text>. */

#include "overlay.h"

#include <sys/mman.h>

static const Layout *_Atomic current;
static atomic_bool decided;

const char *value_in(char *const *environment, const char *name) {
    size_t length = strlen(name);
    for (; environment && *environment; environment++)
        if (!strncmp(*environment, name, length) && (*environment)[length] == '=')
            return *environment + length + 1;
    return NULL;
}

bool is_within(const char *path, const char *folder) {
    size_t length = strlen(folder);
    return !strncmp(path, folder, length) && (path[length] == '/' || !path[length]);
}

/* Going on without the layer would put the user's files at risk. */
static _Noreturn void give_up(void) {
    static const char message[] = "autotune: cannot read " LAYOUT_VARIABLE "\n";
    SYS(write, STDERR_FILENO, message, sizeof message - 1);
    _exit(125);
}

static void index_setting(Layout *found, const Setting *setting) {
    switch (setting->kind) {
    case STATE: found->state = setting; break;
    case TEMP: found->temp = setting; break;
    case USER_TEMP: found->user_temp = setting; break;
    case PRELOAD: found->preload = setting; break;
    case LIBRARY_PATH: found->library_path = setting; break;
    case TREE:
        if (setting->length > found->longest_tree) found->longest_tree = setting->length;
        if (setting > found->settings && !strcmp(setting[-1].text, "/")) found->top_tree = setting;
    }
}

static const Layout *parse(const char *text) {
    size_t size = strlen(text) + 1, most = 0;
    for (const char *at = text; *at; at++) most += *at == ':';
    size_t head = sizeof(Layout) + most * sizeof(Setting);
    Layout *found = mmap(NULL, head + sizeof LAYOUT_VARIABLE + 2 * size, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (found == MAP_FAILED) give_up();
    char *unused = (char *)found + head;
    found->assignment = unused;
    unused = stpcpy(stpcpy(unused, LAYOUT_VARIABLE "="), text) + 1;
    while (*text) {
        char kind = *text++;
        size_t length = 0;
        while (*text >= '0' && *text <= '9') length = length * 10 + (*text++ - '0');
        if (*text++ != ':' || strnlen(text, length) < length) give_up();
        Setting *setting = &found->settings[found->count++];
        *setting = (Setting){kind, length, memcpy(unused, text, length)};
        index_setting(found, setting);
        unused += length + 1;
        text += length;
    }
    if (!found->top_tree || !found->state || !found->temp || !found->user_temp || !found->preload ||
        found->longest_tree > PATH_MAX / 2)
        give_up();
    return found;
}

/* Python calls this to join a job after a fork, and with NULL to see the real files. */
EXPORT void autotune_use_layout(const char *text) {
    current = text && *text ? parse(text) : NULL;
    decided = true;
}

const Layout *layout(void) {
    /* Other libraries' constructors may open files before ours has run. */
    if (!decided && environ) autotune_use_layout(value_in(environ, LAYOUT_VARIABLE));
    return current;
}

/* The program may clear its environment before it opens a file. */
__attribute__((constructor)) static void start(void) { layout(); }

const Setting *find_setting(char kind, const char *text, size_t length) {
    const Layout *all = layout();
    for (const Setting *each = all->settings; each < all->settings + all->count; each++)
        if (each->kind == kind && each->length == length && !memcmp(each->text, text, length))
            return each;
    return NULL;
}
