/* sessions MODEL ...: four sessions on one model, each on its own thread, give what one gives by itself.
 * They start together on a fresh model, so they race to pack its weights, and the last to end frees it. */
#include <pthread.h>

#include "calls.h"

enum { SESSIONS = 4, ROUNDS = 6 };

typedef struct worker {
    pg_model *model;
    pthread_barrier_t *opened;
    int number;
    uint64_t digest;
} worker;

static pg_model *open_model(const char *path) {
    pg_model *model;
    EXPECT(!pg_model_open(path, NULL, &model, NULL));
    return model;
}

static void *work(void *context) {
    worker *self = context;
    const pg_session_options options = {
        .size = sizeof options,
        .threads = 1 + self->number % 2,
        .prefer_memory = self->number == 3,
        .has_seed = true,
    };
    pg_session *session;
    pg_error error;
    EXPECT(!pg_session_open(self->model, &options, &session, &error));
    if (self->opened) pthread_barrier_wait(self->opened);
    for (int round = 0; round < ROUNDS; round++) {
        const inputs given = {.free_size = 4 + (5 * round + 3 * self->number) % 13, .seed = (uint32_t)round};
        for (size_t entry = 0; pg_model_entry(self->model, entry); entry++)
            EXPECT(!call_entry(self->model, session, entry, given, &self->digest, &error));
    }
    pg_session_close(session);
    return NULL;
}

static void check(const char *path) {
    pg_model *model = open_model(path);
    pthread_barrier_t opened;
    pthread_barrier_init(&opened, NULL, SESSIONS + 1);
    worker workers[SESSIONS];
    pthread_t threads[SESSIONS];
    for (int i = 0; i < SESSIONS; i++) {
        workers[i] = (worker){model, &opened, i, 0};
        EXPECT(!pthread_create(&threads[i], NULL, work, &workers[i]));
    }
    pthread_barrier_wait(&opened);
    pg_model_close(model);

    for (int i = 0; i < SESSIONS; i++) {
        worker alone = {open_model(path), NULL, i, 0};
        work(&alone);
        pg_model_close(alone.model);
        pthread_join(threads[i], NULL);
        EXPECT(alone.digest && workers[i].digest == alone.digest);
    }
    pthread_barrier_destroy(&opened);
}

int main(int count, char **paths) {
    for (int i = 1; i < count; i++) check(paths[i]);
    printf("%d\n", count - 1);
    return 0;
}
