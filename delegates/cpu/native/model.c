/* Opening, describing and closing a model. */
#define _DEFAULT_SOURCE
#define _FILE_OFFSET_BITS 64

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "file/checksum.h"
#include "options.h"
#include "plan/plan.h"

#define IDENTIFIER "PCKT"
#define SEGMENT_ALIGNMENT 64
#define FEWEST_RELEASED_BYTES (64 << 10)

typedef struct {
    uint64_t segment_start, file_bytes;
    char identifier[4];
    uint32_t checksum;
} footer;

typedef struct {
    pg_guard guard;
    pg_model *model;
} opening;

static void decode_and_check(void *context) {
    opening *o = context;
    pg_decode(&o->guard, o->model);
    for (size_t i = 0; i < o->model->info.entry_count; i++) pg_find_rules(&o->guard, o->model->entries[i].graph);
}

static pg_status read_options(const pg_model_options *given, pg_model_options *options, pg_error *error) {
    *options = (pg_model_options){0};
    const pg_status status = pg_read_options(given, options, sizeof *options, error);
    if (status) return status;
    if (options->max_tensor_bytes < 0 || options->max_loop_trips < 0)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "a limit is negative; give 0 for the default");
    if (!options->max_tensor_bytes) options->max_tensor_bytes = 4LL << 30;
    if (!options->max_loop_trips) options->max_loop_trips = 1000000;
    return PG_STATUS_OK;
}

pg_status pg_model_open_source(const pg_source *source, const pg_model_options *given, pg_model **result,
                               pg_error *error) {
    pg_model_options options;
    pg_status status = read_options(given, &options, error);
    if (status) return status;
    pg_model *model = calloc(1, sizeof *model);
    if (!model || pthread_mutex_init(&model->planning, NULL)) {
        free(model);
        return pg_report(error, PG_STATUS_OUT_OF_MEMORY, "there is no memory for a model");
    }
    model->options = options;
    model->source = *source;
    atomic_init(&model->users, 1);

    opening o = {.model = model};
    status = pg_attempt(&o.guard, error, decode_and_check, &o);
    if (status) pg_model_close(model);
    else *result = model;
    return status;
}

static pg_status unframe(const uint8_t *data, size_t bytes, bool skip_checksum, pg_source *source, pg_error *error) {
    if (bytes < 8 || memcmp(data + 4, IDENTIFIER, 4))
        return pg_report(error, PG_STATUS_BAD_FILE,
                         "it is not a .pocket file, or its start is damaged; make one with `pocketgraph convert`");
    footer end = {0};
    if (bytes >= 8 + sizeof end) memcpy(&end, data + bytes - sizeof end, sizeof end);
    if (memcmp(end.identifier, IDENTIFIER, 4) || end.file_bytes != bytes)
        return pg_report(error, PG_STATUS_BAD_FILE, "it is cut short, or its end is damaged; copy or convert it again");
    if (!skip_checksum && pg_checksum(data, bytes - sizeof end.checksum) != end.checksum)
        return pg_report(error, PG_STATUS_BAD_FILE,
                         "it is damaged: its checksum does not match; copy or convert it again");
    if (end.segment_start > bytes - sizeof end || end.segment_start % SEGMENT_ALIGNMENT)
        return pg_report(error, PG_STATUS_BAD_FILE, "its weights lie outside it; copy or convert it again");
    *source = (pg_source){
        .flatbuffer = data,
        .flatbuffer_bytes = (int64_t)end.segment_start,
        .segment = data + end.segment_start,
        .segment_bytes = (int64_t)(bytes - sizeof end - end.segment_start),
    };
    return PG_STATUS_OK;
}

pg_status pg_model_open_memory(const void *data, size_t bytes, const pg_model_options *given, pg_model **model,
                               pg_error *error) {
    if (model) *model = NULL;
    if (!model || (!data && bytes)) return pg_report_null(error);
    pg_model_options options;
    pg_source source;
    pg_status status = read_options(given, &options, error);
    if (!status) status = unframe(data, bytes, options.skip_checksum, &source, error);
    return status ? status : pg_model_open_source(&source, given, model, error);
}

static pg_status report_errno(pg_error *error) {
    const int number = errno;
    char reason[128] = "";
    if (strerror_r(number, reason, sizeof reason)) reason[0] = 0;
    return pg_report(error, number == ENOMEM ? PG_STATUS_OUT_OF_MEMORY : PG_STATUS_CANNOT_READ, "it cannot be read: %s",
                     reason);
}

static pg_status size_of_file(int descriptor, int64_t *bytes, pg_error *error) {
    struct stat facts;
    if (fstat(descriptor, &facts)) return report_errno(error);
    if (!S_ISREG(facts.st_mode))
        return pg_report(error, PG_STATUS_CANNOT_READ, "it is a folder, a pipe or a device; give a .pocket file");
    *bytes = facts.st_size;
    return PG_STATUS_OK;
}

pg_status pg_model_open_descriptor(int descriptor, int64_t offset, int64_t length, const pg_model_options *options,
                                   pg_model **model, pg_error *error) {
    if (!model) return pg_report_null(error);
    *model = NULL;
    int64_t file_bytes = 0;
    pg_status status = size_of_file(descriptor, &file_bytes, error);
    if (status) return status;
    if (offset < 0 || length < 0 || length > file_bytes - offset || length > PTRDIFF_MAX / 2)
        return pg_report(error, PG_STATUS_BAD_ARGUMENT, "%lld bytes from %lld on are not in a file of %lld",
                         (long long)length, (long long)offset, (long long)file_bytes);
    if (!length) return pg_model_open_memory(NULL, 0, options, model, error);

    const int64_t skipped = offset % sysconf(_SC_PAGESIZE);
    const size_t bytes = (size_t)(skipped + length);
    char *mapping = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, (off_t)(offset - skipped));
    if (mapping == MAP_FAILED) return report_errno(error);
    status = pg_model_open_memory(mapping + skipped, (size_t)length, options, model, error);
    if (status) {
        munmap(mapping, bytes);
        return status;
    }
    (*model)->is_mapped = true;
    (*model)->mapping = mapping;
    (*model)->mapping_bytes = bytes;
    return PG_STATUS_OK;
}

pg_status pg_model_open(const char *path, const pg_model_options *options, pg_model **model, pg_error *error) {
    if (model) *model = NULL;
    if (!path || !model) return pg_report_null(error);
    pg_error cause;
    int64_t bytes = 0;
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    pg_status status = descriptor < 0 ? report_errno(&cause) : size_of_file(descriptor, &bytes, &cause);
    if (!status) status = pg_model_open_descriptor(descriptor, 0, bytes, options, model, &cause);
    if (descriptor >= 0) close(descriptor);
    return status ? pg_report(error, status, "\"%.200s\": %s", path, cause.message) : PG_STATUS_OK;
}

void pg_model_close(pg_model *model) {
    if (!model || atomic_fetch_sub(&model->users, 1) > 1) return;
    pg_free_caches(model);
    pg_free_region(&model->region);
    if (model->mapping) munmap(model->mapping, model->mapping_bytes);
    pthread_mutex_destroy(&model->planning);
    free(model);
}

void pg_release_pages(const pg_model *model, const void *data, int64_t bytes) {
    const uintptr_t start = (uintptr_t)data, segment = (uintptr_t)model->source.segment;
    const bool is_in_file = model->is_mapped && start - segment < (uintptr_t)model->source.segment_bytes;
    if (!is_in_file || bytes < FEWEST_RELEASED_BYTES) return;
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    const uintptr_t first = (start + page - 1) / page * page, end = (start + (uintptr_t)bytes) / page * page;
    if (first < end) madvise((void *)first, end - first, MADV_DONTNEED);
}

/* ---- Descriptions ---- */

static const pg_entry *entry_at(const pg_model *model, size_t entry) {
    return model && entry < model->info.entry_count ? &model->entries[entry] : NULL;
}

const pg_model_info *pg_model_describe(const pg_model *model) { return model ? &model->info : NULL; }

const pg_entry_info *pg_model_entry(const pg_model *model, size_t entry) {
    const pg_entry *found = entry_at(model, entry);
    return found ? &found->info : NULL;
}

const pg_tensor_info *pg_model_input(const pg_model *model, size_t entry, size_t input) {
    const pg_entry *found = entry_at(model, entry);
    return found && input < found->info.input_count ? &found->inputs[input] : NULL;
}

const pg_tensor_info *pg_model_output(const pg_model *model, size_t entry, size_t output) {
    const pg_entry *found = entry_at(model, entry);
    return found && output < found->info.output_count ? &found->outputs[output] : NULL;
}

const pg_attachment *pg_model_attachment(const pg_model *model, size_t attachment) {
    return model && attachment < model->info.attachment_count ? &model->attachments[attachment] : NULL;
}

pg_status pg_model_find_entry(const pg_model *model, const char *name, size_t *entry, pg_error *error) {
    if (!model || !name || !entry) return pg_report_null(error);
    pg_error known = {""};
    for (size_t i = 0; i < model->info.entry_count; i++) {
        if (!strcmp(model->entries[i].info.name, name)) {
            *entry = i;
            return PG_STATUS_OK;
        }
        pg_report(&known, PG_STATUS_OK, "%s%s\"%s\"", known.message, i ? ", " : "", model->entries[i].info.name);
    }
    return pg_report(error, PG_STATUS_BAD_ARGUMENT, "the model has no entry point \"%.160s\"; choose from %s", name,
                     known.message);
}
