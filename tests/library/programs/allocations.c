/* allocations MODEL: makes each of the library's allocations fail in turn, and prints how many there are.
 *
 * The linker's --wrap sends the library's calls here. This program's own are renamed to __real_malloc and so on. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "calls.h"

int __real_posix_memalign(void **, size_t, size_t);
void *__real_mmap64(void *, size_t, int, int, int, off_t);
int __real_munmap(void *, size_t);
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

static atomic_long requests, doomed_request, blocks, mappings;

static bool is_doomed(void) { return ++requests == doomed_request; }

static void *counted(void *block) {
    blocks += block != NULL;
    return block;
}

void *__wrap_malloc(size_t bytes) { return is_doomed() ? NULL : counted(__real_malloc(bytes)); }

void *__wrap_calloc(size_t count, size_t size) { return is_doomed() ? NULL : counted(__real_calloc(count, size)); }

int __wrap_posix_memalign(void **block, size_t alignment, size_t bytes) {
    const int failure = is_doomed() ? ENOMEM : __real_posix_memalign(block, alignment, bytes);
    if (!failure) counted(*block);
    return failure;
}

void __wrap_free(void *block) {
    blocks -= block != NULL;
    __real_free(block);
}

void *__wrap_mmap64(void *address, size_t bytes, int protection, int flags, int descriptor, off_t offset) {
    if (is_doomed()) {
        errno = ENOMEM;
        return MAP_FAILED;
    }
    mappings++;
    return __real_mmap64(address, bytes, protection, flags, descriptor, offset);
}

int __wrap_munmap(void *address, size_t bytes) {
    mappings--;
    return __real_munmap(address, bytes);
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *), void *context) {
    return is_doomed() ? EAGAIN : __real_pthread_create(thread, attributes, start, context);
}

/* A call that runs out of memory says so, and works when it is tried again. */
#define RETRIED(call)                                                                                                  \
    do {                                                                                                               \
        error.message[0] = 0;                                                                                          \
        const pg_status status = (call);                                                                               \
        if (!status) break;                                                                                            \
        EXPECT(status == PG_STATUS_OUT_OF_MEMORY && error.message[0]);                                                 \
        EXPECT(!(call));                                                                                               \
    } while (0)

static uint64_t use_model(const char *path) {
    const pg_session_options options = {.size = sizeof options, .threads = 2, .has_seed = true};
    pg_model *model;
    pg_session *session;
    pg_error error;
    uint64_t digest = 1;
    RETRIED(pg_model_open(path, NULL, &model, &error));
    if (pg_model_describe(model)->label_count) RETRIED(call_preprocess(model, 31, 17, &digest, &error));
    RETRIED(pg_session_open(model, &options, &session, &error));
    for (size_t entry = 0; pg_model_entry(model, entry); entry++) {
        RETRIED(call_entry(model, session, entry, (inputs){.free_size = 5}, &digest, &error));
        RETRIED(call_entry(model, session, entry, (inputs){.free_size = 19}, &digest, &error));
        const long before = requests;
        EXPECT(!call_entry(model, session, entry, (inputs){.free_size = 5}, &digest, &error));
        EXPECT(requests == before); /* A size that is prepared allocates nothing. */
    }
    pg_session_close(session);
    pg_model_close(model);
    EXPECT(blocks == 0 && mappings == 0);
    return digest;
}

int main(int count, char **words) {
    EXPECT(count == 2);
    const uint64_t expected = use_model(words[1]);
    const long total = requests;
    for (doomed_request = 1; doomed_request <= total; doomed_request++) {
        requests = 0;
        EXPECT(use_model(words[1]) == expected);
    }
    printf("%ld\n", total);
    return 0;
}
