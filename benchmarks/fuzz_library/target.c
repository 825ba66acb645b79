/* What libFuzzer calls: open a file, read all that describes it, and run every entry on every usable kernel set. */
#include <string.h>
#include <time.h>

#include "calls.h"

/* A changed file may be a sound model that is merely huge. These keep such a one quick. */
enum { MOST_BYTES = 256 << 10, MOST_TRIPS = 20, MOST_MILLISECONDS = 300, MOST_ENTRIES = 4 };

static const char *const KERNEL_SETS[] = {
    "portable", "avx2", "avxvnni", "avx512", "avx512vnni", "neon", "dotprod", "i8mm",
};
enum { KERNEL_SET_COUNT = sizeof KERNEL_SETS / sizeof *KERNEL_SETS };

/* What is read is summed here, so that the compiler keeps the reads for the sanitizers to check. */
static volatile size_t sink;

static pg_status checked(pg_status status, const pg_error *error) {
    EXPECT(status <= PG_STATUS_CANCELLED);
    if (!status) return status;
    EXPECT(error->message[0] && memchr(error->message, 0, sizeof error->message));
    for (const char *letter = error->message; *letter; letter++) EXPECT((uint8_t)*letter >= ' ' && *letter != 0x7f);
    return status;
}

static void read_tensor_info(const pg_tensor_info *info) {
    sink += strlen(info->name);
    EXPECT(info->rank >= 0 && info->rank <= PG_MAX_RANK);
    for (int axis = 0; axis < info->rank; axis++) {
        if (info->shape[axis] == -1) sink += strlen(info->size_names[axis]);
        else EXPECT(info->shape[axis] >= 0 && !info->size_names[axis]);
    }
}

static void read_descriptions(const pg_model *model) {
    const pg_model_info *info = pg_model_describe(model);
    sink += strlen(info->planned_for);
    for (size_t i = 0; i < info->label_count; i++) sink += strlen(info->labels[i]);
    for (size_t i = 0; i < info->attachment_count; i++) {
        const pg_attachment *attachment = pg_model_attachment(model, i);
        const uint8_t *data = attachment->data;
        sink += strlen(attachment->name) + (attachment->bytes ? data[0] + data[attachment->bytes - 1] : 0);
    }
    EXPECT(info->entry_count);
    for (size_t entry = 0; entry < info->entry_count; entry++) {
        const pg_entry_info *described = pg_model_entry(model, entry);
        size_t found;
        EXPECT(!pg_model_find_entry(model, described->name, &found, NULL));
        for (size_t i = 0; i < described->input_count; i++) read_tensor_info(pg_model_input(model, entry, i));
        for (size_t i = 0; i < described->output_count; i++) read_tensor_info(pg_model_output(model, entry, i));
    }
}

static bool is_late(void *deadline) { return clock() > *(clock_t *)deadline; }

static bool has_free_size(const pg_model *model, size_t entry) {
    for (size_t i = 0; i < pg_model_entry(model, entry)->input_count; i++) {
        const pg_tensor_info *input = pg_model_input(model, entry, i);
        for (int axis = 0; axis < input->rank; axis++)
            if (input->shape[axis] == -1) return true;
    }
    return false;
}

/* False if nothing ran, so that other kernel sets are not worth the time. */
static bool run_entries(const pg_model *model, pg_session *session, uint32_t *random) {
    bool ran = false;
    uint64_t digest = 0;
    pg_error error;
    for (size_t entry = 0; entry < MOST_ENTRIES && pg_model_entry(model, entry); entry++) {
        for (int round = 0; round < (has_free_size(model, entry) ? 3 : 1); round++) {
            const int64_t free_size = next_random(random) % (3 << 2 * round);
            const inputs given = {free_size, next_random(random), next_random(random) % 4 == 0};
            const pg_status status = checked(call_entry(model, session, entry, given, &digest, &error), &error);
            ran |= status == PG_STATUS_OK || status == PG_STATUS_BAD_DATA;
        }
    }
    pg_session_reset(session);
    return ran;
}

static void generate_text(pg_model *model, uint32_t *random) {
    static const char *const TEXTS[] = {"It'LL be 1234\r\n\n  <|end|><think>",
                                        " a\u0323\u0301\u1e69 \u1100\u1161\u11a8 \U0001f680", "", "\xff"};
    clock_t deadline = clock() + MOST_MILLISECONDS * (CLOCKS_PER_SEC / 1000);
    const pg_session_options session = {.size = sizeof session, .is_cancelled = is_late, .context = &deadline};
    const pg_generator_options options = {sizeof options, 1.5f, 50, 0.9f, *random, *random % 2 ? TEXTS[1] : NULL};
    pg_generator *generator;
    pg_error error;
    if (checked(pg_generator_open(model, &session, &options, &generator, &error), &error)) return;
    for (size_t i = 0; i < sizeof TEXTS / sizeof *TEXTS; i++) {
        const bool is_turn = next_random(random) % 2;
        checked((is_turn ? pg_generator_chat : pg_generator_complete)(generator, TEXTS[i], &error), &error);
        const char *piece;
        for (int count = 0; count < 8 && !checked(pg_generator_next(generator, &piece, &error), &error); count++)
            sink += piece ? strlen(piece) : 0;
    }
    pg_generator_close(generator);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes) {
    const pg_model_options limits = {sizeof limits, .max_tensor_bytes = MOST_BYTES, .max_loop_trips = MOST_TRIPS};
    pg_model *model;
    pg_error error;
    if (checked(pg_model_open_memory(data, bytes, &limits, &model, &error), &error)) return 0;
    read_descriptions(model);

    /* The file's checksum seeds every choice, so that a finding repeats. */
    uint32_t random;
    memcpy(&random, data + bytes - sizeof random, sizeof random);
    uint64_t digest = 0;
    if (pg_model_describe(model)->label_count)
        checked(call_preprocess(model, 1 + next_random(&random) % 24, 1 + random % 19, &digest, &error), &error);

    generate_text(model, &random);

    const uint32_t first = next_random(&random) % KERNEL_SET_COUNT;
    for (uint32_t i = 0; i < KERNEL_SET_COUNT; i++) {
        clock_t deadline = clock() + MOST_MILLISECONDS * (CLOCKS_PER_SEC / 1000);
        const pg_session_options options = {
            .size = sizeof options,
            .threads = next_random(&random) % 16 ? 1 : 3,
            .prefer_memory = next_random(&random) % 4 == 0,
            .kernel_set = KERNEL_SETS[(first + i) % KERNEL_SET_COUNT],
            .is_cancelled = is_late,
            .context = &deadline,
            .has_seed = true,
        };
        pg_session *session;
        if (checked(pg_session_open(model, &options, &session, &error), &error)) continue;
        const bool ran = run_entries(model, session, &random);
        pg_session_close(session);
        if (!ran || is_late(&deadline)) break;
    }
    pg_model_close(model);
    return 0;
}
