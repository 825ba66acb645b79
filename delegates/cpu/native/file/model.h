/* A decoded file: the stored program of each entry point, as schema/model.fbs describes it.
 *
 * Decoding checks the structure: each tensor is made once, before it is read, and each constant has its bytes and its
 * scales. Whether a node suits its op is for the planner to check. After that only the caches change. */
#ifndef PG_MODEL_H
#define PG_MODEL_H

#include <pthread.h>
#include <stdatomic.h>

#include "../layout.h"
#include "../memory.h"

/* Beside the kernels' element types: two int4 to a byte, and a type that no kernel has. */
enum { PG_I4 = PG_LOW_I4, PG_OTHER_TYPE = -1 };

#define PG_MOST_ELEMENTS ((1LL << 31) - (1 << 16))
#define PG_MOST_SYMBOLS 256

/* Integers, of which some may be formulas over the entry's symbols. */
typedef struct {
    int32_t count;
    const int64_t *numbers;
    const char **formulas; /* NULL if there is none; otherwise "" where `numbers` has the size. */
} pg_sizes;

typedef struct {
    int32_t count; /* Of scales; 0 if the tensor is not quantized. */
    int32_t zero_point_count, axis, block_size;
    const float *scales;
    const int32_t *zero_points;
    const uint16_t *half_scales;     /* If present, in place of `scales`. */
    const uint8_t *int4_zero_points; /* Likewise, two to a byte. */
} pg_quantization;

typedef struct pg_node pg_node;

typedef struct {
    const char *name;
    int type;
    pg_sizes shape;
    pg_quantization quantization;

    const void *data; /* Of a constant; otherwise NULL. */
    pg_cache *cache;

    int32_t index; /* Among the computed tensors of its entry point, those of subgraphs too. */
    const pg_node *maker;
    const pg_node *sole_reader; /* If one node reads it, and it is no output of its graph. */
    bool is_read;
} pg_value;

typedef struct {
    int32_t input_count, node_count, output_count;
    const pg_value **inputs, **outputs;
    pg_node *nodes;
} pg_graph;

typedef struct {
    const char *name;
    pg_sizes integers;
    int32_t float_count;
    const double *floats;
    const char *text;
    const pg_graph *graph;
} pg_attribute;

struct pg_node {
    const char *name, *op;
    const char *kind; /* Its attribute of that name, such as "add", or else its op. */
    int32_t input_count, output_count, attribute_count;
    const pg_value **inputs, **outputs;
    pg_attribute *attributes;
    const pg_value *table; /* Or NULL. */
    int32_t index;         /* In its entry point, where a node comes before those of its subgraphs. */
    const struct pg_rule *rule;
    pg_cache *cache;
};

typedef struct {
    const char *name;
    int64_t low, high;
    bool is_counted; /* Whether a node gives it its size, and not an input. */
} pg_symbol;

/* The graph's inputs are the entry's own and then the states that it reads; its outputs likewise. */
typedef struct {
    pg_entry_info info;
    pg_tensor_info *inputs, *outputs;
    const pg_graph *graph;
    int32_t value_count, node_count, symbol_count;
    pg_symbol *symbols;
    int32_t *reads, *writes; /* Positions among the model's states. */
    int32_t stretch_count;   /* 0 unless a size depends on data. */
    const struct pg_stretch *stretches;
} pg_entry;

/* A `bind_size` node. */
typedef struct {
    const pg_node *node;
    int32_t symbol;
    const pg_sizes *most;
    bool is_limit;
} pg_binder;

/* Nodes whose sizes are known once the stretches before them have run, and the sizes that they give in turn. */
typedef struct pg_stretch {
    pg_entry entry;
    int32_t binder_count;
    const pg_binder *binders;
} pg_stretch;

void pg_cut_stretches(pg_guard *, pg_region *, pg_entry *);

typedef struct {
    const char *name;
    const pg_value *initial;
} pg_state;

/* As the file has it, and not validated. */
typedef struct {
    const double *mean, *std;
    int32_t mean_count, std_count;
    uint32_t resize;
    uint8_t layout;
} pg_preprocessing;

/* A constant that stays in its owner's memory, with a cache that outlives the model. */
typedef struct {
    const void *data;
    int64_t bytes;
    pg_cache *cache;
} pg_loan;

/* A span's offset counts from the start of the segment, or else is a position among the loans. */
typedef struct {
    const uint8_t *flatbuffer, *segment;
    int64_t flatbuffer_bytes, segment_bytes;
    const pg_loan *loans;
    int64_t loan_count;
} pg_source;

/* `Arithmetic` of the schema. */
enum { PG_ONLY_FP32, PG_FP16_IF_NATIVE, PG_FP16_EVERYWHERE };

struct pg_model {
    pg_model_info info;
    pg_model_options options; /* With the defaults filled in. */
    pg_entry *entries;
    pg_attachment *attachments;
    const pg_preprocessing *preprocessing;
    int32_t state_count;
    pg_state *states;
    bool has_fixed_rounding;
    uint8_t arithmetic;

    pg_source source;
    bool is_mapped; /* Whether the segment is a file's pages, which the system can read again if they are dropped. */
    void *mapping;  /* If the model made it. */
    size_t mapping_bytes;

    pg_region region;
    struct pg_own_cache *caches;
    pthread_mutex_t planning; /* Guards the caches. */
    atomic_int users;
};

void pg_decode(pg_guard *, pg_model *);

pg_status pg_model_open_source(const pg_source *, const pg_model_options *, pg_model **, pg_error *);
void pg_free_caches(pg_model *);

/* Says that these bytes of a constant have been packed, so that the system may take their pages back. */
void pg_release_pages(const pg_model *, const void *data, int64_t bytes);

static inline const pg_preprocessing *pg_model_preprocessing(const pg_model *model) { return model->preprocessing; }

/* ---- Values ---- */

static inline bool pg_is_quantized(const pg_value *value) { return value->quantization.count > 0; }
static inline bool pg_has_one_scale(const pg_value *value) {
    return pg_is_quantized(value) && value->quantization.axis < 0;
}

/* Whether integer kernels can read or write it. */
static inline bool pg_is_activation(const pg_value *value) {
    return pg_has_one_scale(value) && (value->type == PG_I8 || value->type == PG_U8 || value->type == PG_I16);
}

static inline float pg_scale(const pg_value *value, int64_t i) {
    const pg_quantization *q = &value->quantization;
    if (q->count == 1) i = 0;
    return q->half_scales ? half_to_float(q->half_scales[i]) : q->scales[i];
}

static inline int32_t pg_zero_point(const pg_value *value, int64_t i) {
    const pg_quantization *q = &value->quantization;
    if (q->zero_point_count == 1) i = 0;
    return q->int4_zero_points ? ((q->int4_zero_points[i / 2] >> i % 2 * 4 & 15) ^ 8) - 8 : q->zero_points[i];
}

/* The type of the numbers that it stands for. */
static inline int pg_real_type(const pg_value *value) {
    return pg_is_quantized(value) || value->type == PG_F16 ? PG_F32 : value->type;
}

int64_t pg_greatest(int integer_type);
static inline int64_t pg_least(int integer_type) {
    return integer_type == PG_U8 || integer_type == PG_BOOL ? 0 : -pg_greatest(integer_type) - 1;
}

bool pg_stored_alike(const pg_value *, const pg_value *);

/* Of a constant. */
int64_t pg_element_count(const pg_value *);
int64_t pg_constant_bytes(const pg_value *);

/* The header's number for one of the kernels' types, and a name for the header's. */
pg_type pg_public_type(int type);
const char *pg_type_name(pg_type);

#endif
