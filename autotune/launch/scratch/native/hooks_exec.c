/* The calls that start a program. It may lie in the layer, and it gets this library even if its
 * parent has cleared the environment or overwritten LD_PRELOAD. */

#include "overlay.h"

#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>

#define PRELOADS "LD_PRELOAD"
#define LIBRARY_FOLDERS "LD_LIBRARY_PATH"

typedef char *const *Strings;

typedef struct Launch {
    int (*start)(const struct Launch *launch, const char *path, Strings environment);
    bool searches;
    Strings arguments;
    pid_t *pid;
    const posix_spawn_file_actions_t *actions;
    const posix_spawnattr_t *attributes;
} Launch;

static bool lacks(Strings environment, const char *name, const Setting *item) {
    const char *list = value_in(environment, name);
    return item && !(list && strstr(list, item->text));
}

static size_t extended_size(Strings environment, const char *name, const Setting *item) {
    if (!lacks(environment, name, item)) return 1;
    const char *list = value_in(environment, name);
    return strlen(name) + (list ? strlen(list) : 0) + item->length + sizeof "=:";
}

/* Writes the assignment that adds `item` to a list. Returns NULL if the list has it. */
static char *extend(char *assignment, Strings environment, const char *name, const Setting *item) {
    if (!lacks(environment, name, item)) return NULL;
    const char *list = value_in(environment, name);
    char *end = stpcpy(stpcpy(assignment, name), "=");
    if (list && *list) end = stpcpy(stpcpy(end, list), ":");
    strcpy(end, item->text);
    return assignment;
}

/* `environment` has room for one more. */
static void assign(char **environment, const char *assignment) {
    if (!assignment) return;
    size_t length = strcspn(assignment, "=") + 1;
    while (*environment && strncmp(*environment, assignment, length)) environment++;
    *environment = (char *)assignment;
}

/* All on the stack, since the caller may be the child of a vfork. */
static int start_in_layer(const Launch *launch, const char *path, Strings given) {
    const Layout *all = layout();
    if (!all) return launch->start(launch, path, given);
    Place place;
    if (!launch->searches || strchr(path, '/')) {
        int error = redirect(&place, AT_FDCWD, &path, true);
        /* File actions may change the folder that a relative path starts from. */
        if (error && !(launch->actions && *path != '/')) return error;
    }
    size_t count = 0;
    while (given && given[count]) count++;
    char *environment[count + 4];
    for (size_t i = 0; i < count + 4; i++) environment[i] = i < count ? given[i] : NULL;
    char preloads[extended_size(given, PRELOADS, all->preload)];
    char folders[extended_size(given, LIBRARY_FOLDERS, all->library_path)];
    assign(environment, extend(preloads, given, PRELOADS, all->preload));
    assign(environment, extend(folders, given, LIBRARY_FOLDERS, all->library_path));
    if (!value_in(given, LAYOUT_VARIABLE)) assign(environment, all->assignment);
    return launch->start(launch, path, environment);
}

static int replace_process(const Launch *launch, const char *path, Strings environment);
static int spawn_process(const Launch *launch, const char *path, Strings environment);

HOOK(int, execve, const char *path, Strings arguments, Strings environment) {
    Launch launch = {.start = replace_process, .arguments = arguments};
    return finish(start_in_layer(&launch, path, environment));
}

HOOK(int, execvpe, const char *file, Strings arguments, Strings environment) {
    Launch launch = {.start = replace_process, .searches = true, .arguments = arguments};
    return finish(start_in_layer(&launch, file, environment));
}

HOOK(int, execv, const char *path, Strings arguments) { return hook_execve(path, arguments, environ); }

HOOK(int, execvp, const char *file, Strings arguments) { return hook_execvpe(file, arguments, environ); }

/* The body of a hook whose arguments start at `first`, and are `arguments` for `call`. */
#define LISTED(call)                                                            \
    va_list rest;                                                               \
    size_t count = 1;                                                           \
    va_start(rest, first);                                                      \
    for (const char *each = first; each; each = va_arg(rest, char *)) count++;  \
    va_end(rest);                                                               \
    char *arguments[count];                                                     \
    arguments[0] = (char *)first;                                               \
    va_start(rest, first);                                                      \
    for (size_t i = 1; i < count; i++) arguments[i] = va_arg(rest, char *);     \
    int result = call;                                                          \
    va_end(rest);                                                               \
    return result

HOOK(int, execl, const char *path, const char *first, ...) { LISTED(hook_execv(path, arguments)); }

HOOK(int, execlp, const char *file, const char *first, ...) { LISTED(hook_execvp(file, arguments)); }

HOOK(int, execle, const char *path, const char *first, ...) {
    LISTED(hook_execve(path, arguments, va_arg(rest, Strings)));
}

HOOK(int, posix_spawn, pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
     const posix_spawnattr_t *attributes, Strings arguments, Strings environment) {
    Launch launch = {spawn_process, false, arguments, pid, actions, attributes};
    return -start_in_layer(&launch, path, environment);
}

HOOK(int, posix_spawnp, pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
     const posix_spawnattr_t *attributes, Strings arguments, Strings environment) {
    Launch launch = {spawn_process, true, arguments, pid, actions, attributes};
    return -start_in_layer(&launch, file, environment);
}

static __typeof__(&hook_execvpe) search_and_execute(void) { return NEXT(execvpe); }

/* Looking it up takes the loader's lock, which the child of a fork may find held. */
__attribute__((constructor)) static void look_up_early(void) { search_and_execute(); }

static int replace_process(const Launch *launch, const char *path, Strings environment) {
    if (!launch->searches) return SYS(execve, path, launch->arguments, environment);
    search_and_execute()(path, launch->arguments, environment);
    return -errno;
}

static int spawn_process(const Launch *launch, const char *path, Strings environment) {
    __typeof__(&hook_posix_spawn) spawn = launch->searches ? NEXT(posix_spawnp) : NEXT(posix_spawn);
    return -spawn(launch->pid, path, launch->actions, launch->attributes, launch->arguments, environment);
}

static void restore_list(const char *name, const Setting *item) {
    char assignment[extended_size(environ, name, item)];
    if (extend(assignment, environ, name, item)) setenv(name, assignment + strlen(name) + 1, true);
}

/* `system` and `popen` pass on the process's own environment, by a way that no hook sees. */
static void restore_environment(void) {
    const Layout *all = layout();
    if (!all) return;
    restore_list(PRELOADS, all->preload);
    restore_list(LIBRARY_FOLDERS, all->library_path);
    setenv(LAYOUT_VARIABLE, all->assignment + sizeof LAYOUT_VARIABLE, false);
}

HOOK(int, system, const char *command) {
    restore_environment();
    return NEXT(system)(command);
}

HOOK(FILE *, popen, const char *command, const char *mode) {
    restore_environment();
    return NEXT(popen)(command, mode);
}
