/* Makes the libc calls that neither Python nor the shell's tools do, and prints what it sees. */

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHOW(call) (errno = 0, show(#call, (long)(call)))

static void show(const char *call, long result) {
    printf("%s: %s\n", call, result < 0 ? strerror(errno) : "ok");
}

static void print_file(const char *path) {
    char text[64] = "";
    FILE *file = fopen(path, "r");
    if (file) fread(text, 1, sizeof text - 1, file), fclose(file);
    printf("%s holds %s\n", path, text);
}

static int count(DIR *folder) {
    int entries = 0;
    while (readdir(folder)) entries++;
    return entries;
}

static void *append_and_rename(void *name) {
    char draft[32];
    snprintf(draft, sizeof draft, "a/%s", (char *)name);
    for (int i = 0; i < 50; i++) {
        int log = open("a/f", O_WRONLY | O_APPEND);
        write(log, "x", 1), close(log);
        close(creat(draft, 0644));
        rename(draft, name);
        closedir(opendir("a"));
    }
    return NULL;
}

static void use_streams(void) {
    SHOW(fopen("f", "wx") ? 0 : -1);
    FILE *file = fopen("a/new", "wx");
    fputs("first", file);
    fputs("second", freopen("f", "a", file));
    fclose(file);
    print_file("a/new"), print_file("f");
    SHOW(fputs("x", tmpfile()));
}

static void use_names(void) {
    char file[] = "a/XXXXXX.tmp", folder[] = "XXXXXX";
    SHOW(mkstemps(file, 4));
    SHOW(mkdtemp(folder) ? 0 : -1);
    SHOW(renameat2(AT_FDCWD, file, AT_FDCWD, "f", RENAME_NOREPLACE));
    SHOW(remove(file));
    SHOW(remove(folder));
    SHOW(remove("a/gone"));
    SHOW(remove("a"));
    SHOW(rmdir("."));
    SHOW(symlink("loop", "loop"));
    SHOW(open("loop", O_RDONLY));
    SHOW(realpath("a/gone", NULL) ? 0 : -1);
    puts(realpath("a/../a/new", NULL) + strlen(getcwd(NULL, 0)));
    int read_only = open("read_only", O_WRONLY | O_CREAT, 0400);
    struct stat status;
    SHOW(write(read_only, "x", 1));
    stat("read_only", &status);
    printf("%o\n", status.st_mode);
}

static void list(void) {
    struct dirent **entries;
    for (int i = 0, all = scandir("a", &entries, NULL, alphasort); i < all; i++) puts(entries[i]->d_name);
    glob_t found;
    glob("*/*", 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) puts(found.gl_pathv[i]);
    DIR *folder = fdopendir(open("a", O_RDONLY));
    readdir(folder);
    long position = telldir(folder);
    printf("%d\n", count(folder));
    seekdir(folder, position);
    printf("%d\n", count(folder));
    mkdirat(dirfd(folder), "later", 0777);
    rewinddir(folder);
    printf("%d\n", count(folder));
}

static void spawn(void) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, 1, "f", O_WRONLY | O_TRUNC, 0);
    pid_t child;
    posix_spawnp(&child, "cat", &actions, NULL, (char *[]){"cat", "a/new", NULL}, (char *[]){NULL});
    waitpid(child, NULL, 0);
    if (!vfork()) execle("/bin/sh", "sh", "-c", "echo $WORD >> f", NULL, (char *[]){"WORD=hi", NULL});
    wait(NULL);
    print_file("f");
}

static void use_threads_with_small_stacks(void) {
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 32 << 10);
    pthread_t threads[3];
    char *names[] = {"one", "two", "three"};
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], &small, append_and_rename, names[i]);
    for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
    struct stat status;
    stat("a/f", &status);
    printf("%ld\n", (long)status.st_size);
}

int main(void) {
    use_streams();
    use_names();
    use_threads_with_small_stacks();
    list();
    spawn();
}
