#include "outputs.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "messages.h"
#include "npy.h"

/* An output is written under its staged name, and then renamed. */
typedef struct destination {
    char *path, *staged;
} destination;

static destination destination_of(const char *folder, size_t index) {
    const size_t room = strlen(folder) + 64;
    const destination made = {allocate(room, 1), allocate(room, 1)};
    snprintf(made.path, room, "%s/%zu.npy", folder, index);
    snprintf(made.staged, room, "%s/.%zu.npy.%ld", folder, index, (long)getpid());
    return made;
}

static void make_folder(const char *folder) {
    char *part = allocate(strlen(folder) + 1, 1);
    for (size_t i = 0; folder[i]; i++) {
        part[i] = folder[i];
        if (folder[i + 1] && folder[i + 1] != '/') continue;
        struct stat status;
        if (mkdir(part, 0777) && errno != EEXIST) fail("cannot make the folder %s: %s", part, strerror(errno));
        if (stat(part, &status) || !S_ISDIR(status.st_mode)) fail("%s is not a folder; give another in -o", part);
    }
    free(part);
}

static bool is_same_file(const char *path, const struct stat *other) {
    struct stat status;
    return !stat(path, &status) && status.st_dev == other->st_dev && status.st_ino == other->st_ino;
}

static void check_replaceable(const char *path, const arguments *command) {
    struct stat status;
    if (stat(path, &status)) return;
    if (!S_ISREG(status.st_mode)) fail("%s is not a plain file; move it, or give another folder in -o", path);
    bool is_read = is_same_file(command->model, &status);
    for (size_t i = 0; i < command->input_count; i++) is_read |= is_same_file(command->inputs[i], &status);
    if (is_read) fail("an output would replace the input %s; give another folder in -o", path);
}

/* On failure, errno has the reason. */
static bool stage(const char *path, const pg_tensor *tensor) {
    unlink(path); /* A process of the same number may have been killed here. */
    FILE *file = fopen(path, "wbx");
    if (!file) return false;
    write_npy(file, tensor);
    const bool failed = ferror(file);
    return !fclose(file) && !failed;
}

static _Noreturn void abandon(const destination *files, size_t count, size_t failed) {
    const int reason = errno;
    for (size_t i = 0; i < count; i++) unlink(files[i].staged);
    fail("cannot write %s: %s", files[failed].path, strerror(reason));
}

void save_outputs(const arguments *command, const pg_tensor *outputs, size_t count) {
    signal(SIGXFSZ, SIG_IGN); /* A limit on the size of files is then an error like a full disk. */
    make_folder(command->folder);
    destination *files = allocate(count, sizeof *files);
    for (size_t i = 0; i < count; i++) {
        files[i] = destination_of(command->folder, i);
        check_replaceable(files[i].path, command);
    }
    for (size_t i = 0; i < count; i++)
        if (!stage(files[i].staged, &outputs[i])) abandon(files, count, i);
    for (size_t i = 0; i < count; i++)
        if (rename(files[i].staged, files[i].path)) abandon(files, count, i);
    for (size_t i = 0; i < count; i++) {
        free(files[i].path);
        free(files[i].staged);
    }
    free(files);
}
