/* libpocketgraph runs .pocket files, which `pocketgraph convert` writes.
 *
 * A model is an open file. It never changes, and any number of threads may use it at once. A session holds what running
 * needs: working memory, threads and the model's state. One thread at a time uses a session.
 *
 * The library never aborts or prints, and has no global state. It trusts nothing in a file. A call that can fail gives
 * a status, and writes a message to its last argument unless that is NULL. All text is UTF-8. */
#ifndef POCKETGRAPH_H
#define POCKETGRAPH_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__) && !defined(PG_API)
#define PG_API __attribute__((visibility("default")))
#elif !defined(PG_API)
#define PG_API
#endif

/* The library's release, as in "0.1.0". */
PG_API const char *pg_version(void);

/* ---- Errors ---- */

typedef enum pg_status {
    PG_STATUS_OK = 0,
    PG_STATUS_BAD_ARGUMENT = 1,  /* A wrong type, shape, count, pointer or option. */
    PG_STATUS_CANNOT_READ = 2,   /* The system cannot open or map the file. */
    PG_STATUS_BAD_FILE = 3,      /* It is damaged, or is no .pocket file. */
    PG_STATUS_UNSUPPORTED = 4,   /* It is sound, but is too old or too new, or has a node with no kernel. */
    PG_STATUS_OUT_OF_MEMORY = 5, /* Nothing has leaked, and the call may be tried again. */
    PG_STATUS_OVER_LIMIT = 6,    /* A limit of `pg_model_options` was passed. */
    PG_STATUS_BAD_DATA = 7,      /* An index out of range, an integer divided by zero, or NaN to be quantized. */
    PG_STATUS_CANCELLED = 8
} pg_status;

/* One line that says what is wrong, where, and what to do. It holds no control characters. */
typedef struct pg_error {
    char message[512];
} pg_error;

/* ---- Tensors ---- */

#define PG_MAX_RANK 12

typedef enum pg_type {
    PG_TYPE_FLOAT32 = 0,
    PG_TYPE_FLOAT16 = 1,
    PG_TYPE_FLOAT64 = 2,
    PG_TYPE_INT8 = 4,
    PG_TYPE_INT16 = 5,
    PG_TYPE_INT32 = 6,
    PG_TYPE_INT64 = 7,
    PG_TYPE_UINT8 = 8,
    PG_TYPE_UINT16 = 9,
    PG_TYPE_UINT32 = 10,
    PG_TYPE_UINT64 = 11,
    PG_TYPE_BOOL = 12 /* One byte, 0 or 1. */
} pg_type;

/* An input or output in the caller's own memory: row-major, and aligned to its elements. */
typedef struct pg_tensor {
    pg_type type;
    int32_t rank;
    int64_t shape[PG_MAX_RANK];
    void *data;
    size_t bytes; /* How many `data` can hold. */
} pg_tensor;

/* ---- Models ---- */

typedef struct pg_model pg_model;

/* Set `size` to the struct's size, so that later releases can add fields. Zero means the default in every other. */
typedef struct pg_model_options {
    size_t size;
    bool skip_checksum;       /* The structure is verified all the same. */
    int64_t max_tensor_bytes; /* 4 GiB by default. */
    int64_t max_loop_trips;   /* A million by default. */
} pg_model_options;

/* The file is mapped, so it may be replaced or removed while the model is open, but not changed in place.
 * `options` may be NULL. */
PG_API pg_status pg_model_open(const char *path, const pg_model_options *options, pg_model **model, pg_error *error);

/* `length` bytes from `offset` on, such as an uncompressed asset of an APK. The descriptor stays the caller's, and may
 * be closed at once. */
PG_API pg_status pg_model_open_descriptor(int descriptor, int64_t offset, int64_t length,
                                          const pg_model_options *options, pg_model **model, pg_error *error);

/* The memory is not copied. It must stay as it is until the model and all its sessions are closed. */
PG_API pg_status pg_model_open_memory(const void *data, size_t bytes, const pg_model_options *options, pg_model **model,
                                      pg_error *error);

/* Sessions keep their model alive, so the two may be closed in any order. NULL is passed over. */
PG_API void pg_model_close(pg_model *model);

/* What follows describes a model. It is the model's own memory, and later releases may add fields at the end. */

typedef struct pg_model_info {
    size_t entry_count; /* The first is the default. */
    size_t label_count;
    const char *const *labels; /* Class names, in the order of the first output's last axis. */
    size_t attachment_count;
    const char *planned_for; /* Such as "gpu, npu", or "". This library runs those nodes on the CPU as well. */
} pg_model_info;

/* A function of the model. */
typedef struct pg_entry_info {
    const char *name;
    size_t input_count, output_count;
    bool has_sizes_from_data; /* Whether it computes sizes as it runs, as a detector or a voice does. */
} pg_entry_info;

typedef struct pg_tensor_info {
    const char *name;
    pg_type type;
    int32_t rank;
    int64_t shape[PG_MAX_RANK];          /* -1 for a free size. */
    const char *size_names[PG_MAX_RANK]; /* For a free size, its name or a formula, such as "length"; else NULL. */
    int64_t least[PG_MAX_RANK];          /* The bounds of each size. Those of a formula may be wider than it can be. */
    int64_t most[PG_MAX_RANK];
    float scale; /* 0 unless it is quantized. Then an element q stands for (q - zero_point) * scale. */
    int32_t zero_point;
} pg_tensor_info;

/* A file that travels with the model, such as a vocabulary. */
typedef struct pg_attachment {
    const char *name;
    const void *data;
    size_t bytes;
} pg_attachment;

/* Each gives NULL for an index past the end. */
PG_API const pg_model_info *pg_model_describe(const pg_model *model);
PG_API const pg_entry_info *pg_model_entry(const pg_model *model, size_t entry);
PG_API const pg_tensor_info *pg_model_input(const pg_model *model, size_t entry, size_t input);
PG_API const pg_tensor_info *pg_model_output(const pg_model *model, size_t entry, size_t output);
PG_API const pg_attachment *pg_model_attachment(const pg_model *model, size_t attachment);

PG_API pg_status pg_model_find_entry(const pg_model *model, const char *name, size_t *entry, pg_error *error);

/* ---- Pictures ---- */

/* Upright pixels of 8 bits, red first. */
typedef struct pg_picture {
    const uint8_t *pixels;
    int32_t width, height;
    int32_t pixel_bytes; /* 3 for RGB, or 4 for RGBA as in an Android bitmap, whose last byte is passed over. */
    size_t row_bytes;
} pg_picture;

/* Scales, crops and normalizes a picture for an input, as the file states and as `pocketgraph run` does.
 * It sets the tensor's type and shape. If its `data` is NULL, it does only that, and sets the `bytes` needed. */
PG_API pg_status pg_model_preprocess(const pg_model *model, size_t entry, size_t input, const pg_picture *picture,
                                     pg_tensor *tensor, pg_error *error);

/* ---- Sessions ---- */

typedef struct pg_session pg_session;

/* `size` and zeros are as in `pg_model_options`. */
typedef struct pg_session_options {
    size_t size;
    int32_t threads;        /* 1 by default, and at most 256. On a phone, give the number of big cores. */
    bool prefer_memory;     /* Leaves out Winograd's algorithm, whose weights take up to 8 times the memory. */
    const char *kernel_set; /* Such as "neon". By default, the fastest that the processor can run. */

    /* Called on the running thread between two layers. If it gives true, the run ends with PG_STATUS_CANCELLED. */
    bool (*is_cancelled)(void *context);
    void *context;

    /* With a seed, the model's random ops repeat, from each opening or reset on. Otherwise the clock gives one. */
    bool has_seed;
    uint64_t seed;
} pg_session_options;

/* The sessions of a model share its packed weights. `options` may be NULL. */
PG_API pg_status pg_session_open(pg_model *model, const pg_session_options *options, pg_session **session,
                                 pg_error *error);
PG_API void pg_session_close(pg_session *session);

/* The name of the kernels that it runs. */
PG_API const char *pg_session_kernel_set(const pg_session *session);

/* Gets ready for inputs of these types and shapes, whose `data` is not read. It sets each output's type and shape, and
 * its `bytes` to what a run needs. The first call packs the weights; a further size takes little time, and the latest
 * 64 are kept. A run prepares by itself if need be.
 * With `has_sizes_from_data`, the shapes and the bytes are bounds, which may be very wide, and the rest is done by the
 * run. */
PG_API pg_status pg_session_prepare(pg_session *session, size_t entry, const pg_tensor *inputs, size_t input_count,
                                    pg_tensor *outputs, size_t output_count, pg_error *error);

/* Of each output, give `data` and `bytes`; the run sets its type and shape. No output may overlap another tensor.
 * At a size that is prepared it allocates nothing. A run that fails leaves the model's state as it was.
 *
 * With `has_sizes_from_data`, a run allocates when it meets new sizes, and an output needs only the bytes of its true
 * shape. Or give it 0 `bytes`: the run then sets `data` to memory that the caller may read, but not change or free,
 * until the session's next call. That may be an input's. */
PG_API pg_status pg_session_run(pg_session *session, size_t entry, const pg_tensor *inputs, size_t input_count,
                                pg_tensor *outputs, size_t output_count, pg_error *error);

/* Puts the state that persists between runs back to what it starts from. */
PG_API void pg_session_reset(pg_session *session);

/* ---- Text, from a language model that `convert hf:ORG/NAME` wrote ---- */

typedef struct pg_generator pg_generator;

/* `size` and zeros are as in `pg_model_options`. */
typedef struct pg_generator_options {
    size_t size;
    float temperature;  /* 0 always takes the likeliest token. */
    int32_t top_k;      /* Chooses among this many of the likeliest tokens. All by default. */
    float top_p;        /* And among the fewest of those that hold this share of the chance. All by default. */
    uint64_t seed;      /* The same seed gives the same text. */
    const char *system; /* The system message of every chat, which is copied. By default, the model's own. */
} pg_generator_options;

/* It has a session of its own, and one thread at a time uses it. Either options may be NULL. */
PG_API pg_status pg_generator_open(pg_model *model, const pg_session_options *session_options,
                                   const pg_generator_options *options, pg_generator **generator, pg_error *error);
PG_API void pg_generator_close(pg_generator *generator);

/* Adds a turn of the user's to the chat, and starts the answer. An answer that was not read to its end stays as far as
 * it came. If the turn does not fit the model's context, the status is PG_STATUS_OVER_LIMIT and it is not added. */
PG_API pg_status pg_generator_chat(pg_generator *generator, const char *message, pg_error *error);

/* Forgets all before, and starts on what follows `prompt`, with no chat template. */
PG_API pg_status pg_generator_complete(pg_generator *generator, const char *prompt, pg_error *error);

/* Generates one token. `piece` holds whole characters, so it may be empty, and stays until the next call. It is NULL
 * once the model has ended its text. PG_STATUS_OVER_LIMIT means that the context is full. */
PG_API pg_status pg_generator_next(pg_generator *generator, const char **piece, pg_error *error);

/* Forgets the chat. */
PG_API void pg_generator_reset(pg_generator *generator);

#ifdef __cplusplus
}
#endif

#endif
