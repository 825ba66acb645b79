/* From the flatbuffer to a `pg_model`. Of an entry point it reads only the signature and the stored program. */
#include <math.h>
#include <stdio.h>

#include "formulas.h"
#include "tables.h"

#define FORMAT_VERSION 1
#define PROGRAM_VERSION 1
#define MOST_NESTING 32
#define WORK_PER_BYTE 64 /* Real files need about 2. */

#define TOO_NEW "it was made by a newer pocketgraph; use a newer library, or convert the model again"

/* The fields of schema/model.fbs, in their order there. */
enum { SYMBOL_NAME, SYMBOL_LOW, SYMBOL_HIGH };
enum {
    QUANTIZATION_SCALES,
    QUANTIZATION_ZERO_POINTS,
    QUANTIZATION_AXIS,
    QUANTIZATION_BLOCK_SIZE,
    QUANTIZATION_HALF_SCALES,
    QUANTIZATION_INT4_ZERO_POINTS
};
enum { TENSOR_NAME, TENSOR_DTYPE, TENSOR_SHAPE, TENSOR_EXPRESSIONS, TENSOR_QUANTIZATION, TENSOR_DATA };
enum { ATTRIBUTE_NAME, ATTRIBUTE_INTEGERS, ATTRIBUTE_EXPRESSIONS, ATTRIBUTE_FLOATS, ATTRIBUTE_TEXT, ATTRIBUTE_GRAPH };
enum { NODE_NAME, NODE_OP, NODE_ATTRIBUTES, NODE_INPUTS, NODE_OUTPUTS, NODE_LOOKUP };
enum { GRAPH_TENSORS, GRAPH_NODES, GRAPH_INPUTS, GRAPH_OUTPUTS };
enum { PARTITION_DELEGATE };
enum { PROGRAM_VERSION_FIELD, PROGRAM_GRAPH, PROGRAM_REFUSAL };
enum {
    ENTRY_NAME,
    ENTRY_SYMBOLS,
    ENTRY_GRAPH,
    ENTRY_INPUT_NAMES,
    ENTRY_READS,
    ENTRY_OUTPUT_NAMES,
    ENTRY_WRITES,
    ENTRY_PARTITIONS,
    ENTRY_PROGRAM
};
enum { STATE_NAME, STATE_INITIAL };
enum { PREPROCESSING_MEAN, PREPROCESSING_STD, PREPROCESSING_RESIZE, PREPROCESSING_LAYOUT };
enum { ATTACHMENT_NAME, ATTACHMENT_DATA };
enum {
    MODEL_FORMAT_VERSION,
    MODEL_ENTRIES,
    MODEL_CONSTANTS,
    MODEL_STATES,
    MODEL_ROUNDING,
    MODEL_PREPROCESSING,
    MODEL_LABELS,
    MODEL_PROFILE,
    MODEL_METADATA,
    MODEL_ATTACHMENTS,
    MODEL_ARITHMETIC
};

typedef struct {
    uint64_t offset, size;
} span;

struct pg_own_cache {
    struct pg_own_cache *next;
    pg_cache cache;
};

typedef struct {
    pg_guard *guard;
    pg_model *model;
    pg_flatbuffer file;
    int32_t constant_count;
    pg_value *constants;
    pg_entry *entry;
    char *planned_for;
} decoder;

#define NEW(d, count, type) PG_NEW((d)->guard, &(d)->model->region, count, type)

static pg_cache *new_cache(decoder *d) {
    struct pg_own_cache *own = NEW(d, 1, struct pg_own_cache);
    own->next = d->model->caches;
    d->model->caches = own;
    return &own->cache;
}

void pg_free_caches(pg_model *model) {
    for (struct pg_own_cache *own = model->caches; own; own = own->next) pg_free_cache(&own->cache);
}

static const char **decode_texts(decoder *d, pg_vector items) {
    const char **texts = NEW(d, items.count, const char *);
    for (int32_t i = 0; i < items.count; i++) texts[i] = pg_text_at(items, i);
    return texts;
}

/* The formulas are in the next field. */
static pg_sizes decode_sizes(decoder *d, pg_table table, int numbers_field) {
    pg_sizes sizes = {0};
    sizes.numbers = pg_numbers_field(table, numbers_field, sizeof(int64_t), &sizes.count);
    const pg_vector formulas = pg_vector_field(table, numbers_field + 1);
    pg_expect(d->guard, !formulas.count || formulas.count == sizes.count, "a size has no formula");
    if (formulas.count) sizes.formulas = decode_texts(d, formulas);
    return sizes;
}

/* ---- Tensors ---- */

static pg_loan decode_span(decoder *d, pg_table table, int field) {
    const pg_source *source = &d->model->source;
    span place = {0};
    pg_expect(d->guard, pg_read_field(table, field, &place, sizeof place), "a constant has no data");
    if (source->loans) {
        pg_expect(d->guard, place.offset < (uint64_t)source->loan_count, "a constant has no data");
        return source->loans[place.offset];
    }
    const uint64_t bytes = (uint64_t)source->segment_bytes;
    pg_expect(d->guard, place.offset <= bytes && place.size <= bytes - place.offset, "some weights lie outside it");
    return (pg_loan){source->segment + place.offset, (int64_t)place.size, NULL};
}

static int decode_type(decoder *d, pg_table tensor) {
    static const int8_t types[] = {PG_F32, PG_F16, PG_OTHER_TYPE, PG_I4,         PG_I8,         PG_I16, PG_I32,
                                   PG_I64, PG_U8,  PG_OTHER_TYPE, PG_OTHER_TYPE, PG_OTHER_TYPE, PG_BOOL};
    uint8_t number = 0;
    pg_read_field(tensor, TENSOR_DTYPE, &number, sizeof number);
    if (number >= sizeof types) pg_fail(d->guard, PG_STATUS_UNSUPPORTED, "a tensor's type is unknown: " TOO_NEW);
    return types[number];
}

/* Scales in the segment, which only a constant in blocks may have. */
static void decode_compact_scales(decoder *d, pg_table table, int type, pg_quantization *q) {
    const pg_loan scales = decode_span(d, table, QUANTIZATION_HALF_SCALES);
    const bool has_blocks = q->axis >= 0 && q->block_size > 0 && scales.bytes <= 2 * PG_MOST_ELEMENTS;
    pg_expect(d->guard, has_blocks && scales.bytes % 2 == 0, "a tensor's scales make no sense");
    q->count = (int32_t)(scales.bytes / 2);
    q->half_scales = pg_aligned_data(&d->file, scales.data, scales.bytes, 2);
    if (type != PG_I4) return;
    const pg_loan zero_points = decode_span(d, table, QUANTIZATION_INT4_ZERO_POINTS);
    pg_expect(d->guard, zero_points.bytes == (q->count + 1LL) / 2, "a tensor's zero points make no sense");
    q->int4_zero_points = zero_points.data;
    q->zero_point_count = q->count;
}

static pg_quantization decode_quantization(decoder *d, pg_table table, int type) {
    pg_quantization q = {.axis = -1};
    if (!table.is_present) return q;
    q.scales = pg_numbers_field(table, QUANTIZATION_SCALES, sizeof(float), &q.count);
    q.zero_points = pg_numbers_field(table, QUANTIZATION_ZERO_POINTS, sizeof(int32_t), &q.zero_point_count);
    pg_read_field(table, QUANTIZATION_AXIS, &q.axis, sizeof q.axis);
    pg_read_field(table, QUANTIZATION_BLOCK_SIZE, &q.block_size, sizeof q.block_size);
    if (!q.count) decode_compact_scales(d, table, type, &q);

    bool sound = q.count > 0 && (q.zero_point_count == 1 || q.zero_point_count == q.count);
    sound &= type != PG_F32 && type != PG_F16 && type != PG_BOOL;
    sound &= q.axis >= 0 ? q.block_size >= 0 : q.count == 1 && !q.block_size;
    if (q.half_scales)
        for (int32_t i = 0; i < q.count; i++) sound &= (uint16_t)(q.half_scales[i] - 1) < 0x7bff;
    else
        for (int32_t i = 0; i < q.count; i++) sound &= q.scales[i] > 0 && q.scales[i] < INFINITY;
    for (int32_t i = 0; !q.int4_zero_points && i < q.zero_point_count; i++)
        sound &= q.zero_points[i] >= pg_least(type) && q.zero_points[i] <= pg_greatest(type);
    pg_expect(d->guard, sound, "a tensor's scales or zero points make no sense");
    return q;
}

static pg_value decode_tensor(decoder *d, pg_table table) {
    pg_value value = {.name = pg_text_field(table, TENSOR_NAME), .type = decode_type(d, table), .index = -1};
    value.shape = decode_sizes(d, table, TENSOR_SHAPE);
    value.quantization = decode_quantization(d, pg_table_field(table, TENSOR_QUANTIZATION), value.type);
    return value;
}

/* Whether kernels could read it. Others may belong to the portable graph alone. */
static bool is_usable(const pg_value *constant) {
    int64_t count = 1;
    for (int32_t axis = 0; axis < constant->shape.count; axis++) {
        const int64_t size = constant->shape.numbers[axis];
        if (size < 0 || size > PG_MOST_ELEMENTS || (count *= pg_max(size, 1)) > PG_MOST_ELEMENTS) return false;
    }
    return constant->type != PG_OTHER_TYPE && constant->shape.count <= PG_MAX_RANK && !constant->shape.formulas;
}

static bool has_its_scales(const pg_value *constant) {
    const pg_quantization *q = &constant->quantization;
    if (q->axis < 0) return constant->type != PG_I4 || q->count;
    if (q->axis >= constant->shape.count) return false;
    const int64_t size = constant->shape.numbers[q->axis];
    if (!q->block_size) return q->count == size;
    return size && q->count == pg_element_count(constant) / size * pg_divide_up(size, q->block_size);
}

static pg_value decode_constant(decoder *d, pg_table table) {
    pg_value constant = decode_tensor(d, table);
    const pg_loan stored = decode_span(d, table, TENSOR_DATA);
    if (!is_usable(&constant)) return (pg_value){.name = constant.name, .type = PG_OTHER_TYPE};
    pg_expect(d->guard, stored.bytes == pg_constant_bytes(&constant), "a constant has the wrong storage");
    pg_expect(d->guard, has_its_scales(&constant), "a constant has the wrong number of scales");
    constant.data = pg_aligned_data(&d->file, stored.data, stored.bytes, (size_t)pg_type_size(constant.type));
    constant.cache = stored.cache ? stored.cache : new_cache(d);
    return constant;
}

static void require_kernels(decoder *d, const pg_value *value, bool has_kernels) {
    if (has_kernels) return;
    pg_fail(d->guard, PG_STATUS_UNSUPPORTED, "no kernel takes the tensor \"%.160s\"; convert the model again",
            value->name);
}

static pg_value *constant_at(decoder *d, int64_t index) {
    pg_expect(d->guard, index >= 0 && index < d->constant_count, "a constant is missing");
    require_kernels(d, &d->constants[index], d->constants[index].type != PG_OTHER_TYPE);
    return &d->constants[index];
}

/* ---- Graphs ---- */

typedef struct {
    int32_t count;
    pg_value *values;
} scope;

/* The tensors that a graph takes or, with a `maker`, that a node makes. */
static const pg_value **define(decoder *d, scope tensors, pg_table table, int field, const pg_node *maker,
                               int32_t *count) {
    const int32_t *indices = pg_numbers_field(table, field, sizeof(int32_t), count);
    const pg_value **values = NEW(d, *count, const pg_value *);
    for (int32_t i = 0; i < *count; i++) {
        const bool is_new = indices[i] >= 0 && indices[i] < tensors.count && tensors.values[indices[i]].index < 0;
        pg_expect(d->guard, is_new, "a tensor is defined twice");
        pg_value *value = &tensors.values[indices[i]];
        require_kernels(d, value, value->type != PG_OTHER_TYPE && value->type != PG_I4);
        require_kernels(d, value, !pg_is_quantized(value) || pg_is_activation(value));
        require_kernels(d, value, value->shape.count <= PG_MAX_RANK);
        value->index = d->entry->value_count++;
        value->maker = maker;
        values[i] = value;
    }
    return values;
}

/* The tensors that a graph gives or, with a `reader`, that a node reads. */
static const pg_value **use(decoder *d, scope tensors, pg_table table, int field, const pg_node *reader,
                            int32_t *count) {
    const int32_t *indices = pg_numbers_field(table, field, sizeof(int32_t), count);
    const pg_value **values = NEW(d, *count, const pg_value *);
    for (int32_t i = 0; i < *count; i++) {
        if (indices[i] < 0) {
            values[i] = constant_at(d, -1LL - indices[i]);
            continue;
        }
        const bool is_made = indices[i] < tensors.count && tensors.values[indices[i]].index >= 0;
        pg_expect(d->guard, is_made, "a tensor is read before it is made");
        pg_value *value = &tensors.values[indices[i]];
        value->sole_reader = !value->is_read || value->sole_reader == reader ? reader : NULL;
        value->is_read = true;
        values[i] = value;
    }
    return values;
}

static const pg_graph *decode_graph(decoder *, pg_table, int depth);

static pg_attribute decode_attribute(decoder *d, pg_table table, int depth) {
    pg_attribute attribute = {.name = pg_text_field(table, ATTRIBUTE_NAME)};
    attribute.integers = decode_sizes(d, table, ATTRIBUTE_INTEGERS);
    attribute.floats = pg_numbers_field(table, ATTRIBUTE_FLOATS, sizeof(double), &attribute.float_count);
    attribute.text = pg_text_field(table, ATTRIBUTE_TEXT);
    const pg_table graph = pg_table_field(table, ATTRIBUTE_GRAPH);
    if (graph.is_present) attribute.graph = decode_graph(d, graph, depth + 1);
    return attribute;
}

static void decode_node(decoder *d, scope tensors, pg_table table, int depth, pg_node *node) {
    node->name = pg_text_field(table, NODE_NAME);
    node->op = pg_text_field(table, NODE_OP);
    node->kind = node->op;
    node->index = d->entry->node_count++;
    node->cache = new_cache(d);

    const pg_vector attributes = pg_vector_field(table, NODE_ATTRIBUTES);
    node->attribute_count = attributes.count;
    node->attributes = NEW(d, attributes.count, pg_attribute);
    for (int32_t i = 0; i < attributes.count; i++) {
        node->attributes[i] = decode_attribute(d, pg_table_at(attributes, i), depth);
        if (!strcmp(node->attributes[i].name, "kind")) node->kind = node->attributes[i].text;
    }

    int32_t lookup = 0;
    pg_read_field(table, NODE_LOOKUP, &lookup, sizeof lookup);
    if (lookup) node->table = constant_at(d, -1LL - lookup);
    node->inputs = use(d, tensors, table, NODE_INPUTS, node, &node->input_count);
    node->outputs = define(d, tensors, table, NODE_OUTPUTS, node, &node->output_count);
}

static const pg_graph *decode_graph(decoder *d, pg_table table, int depth) {
    if (depth > MOST_NESTING)
        pg_fail(d->guard, PG_STATUS_UNSUPPORTED, "it has more than %d levels of branches and loops", MOST_NESTING);
    const pg_vector declared = pg_vector_field(table, GRAPH_TENSORS), nodes = pg_vector_field(table, GRAPH_NODES);
    const scope tensors = {declared.count, NEW(d, declared.count, pg_value)};
    for (int32_t i = 0; i < declared.count; i++) tensors.values[i] = decode_tensor(d, pg_table_at(declared, i));

    pg_graph *graph = NEW(d, 1, pg_graph);
    graph->inputs = define(d, tensors, table, GRAPH_INPUTS, NULL, &graph->input_count);
    graph->node_count = nodes.count;
    graph->nodes = NEW(d, nodes.count, pg_node);
    for (int32_t i = 0; i < nodes.count; i++) decode_node(d, tensors, pg_table_at(nodes, i), depth, &graph->nodes[i]);
    graph->outputs = use(d, tensors, table, GRAPH_OUTPUTS, NULL, &graph->output_count);
    for (int32_t i = 0; i < graph->output_count; i++)
        require_kernels(d, graph->outputs[i], graph->outputs[i]->type != PG_I4);
    return graph;
}

/* ---- Entry points ---- */

static void decode_symbols(decoder *d, pg_vector symbols) {
    if (symbols.count > PG_MOST_SYMBOLS)
        pg_fail(d->guard, PG_STATUS_UNSUPPORTED, "it has over %d free sizes; fix some with --input-shape",
                PG_MOST_SYMBOLS);
    d->entry->symbol_count = symbols.count;
    d->entry->symbols = NEW(d, symbols.count, pg_symbol);
    for (int32_t i = 0; i < symbols.count; i++) {
        const pg_table table = pg_table_at(symbols, i);
        pg_symbol *symbol = &d->entry->symbols[i];
        symbol->name = pg_text_field(table, SYMBOL_NAME);
        pg_read_field(table, SYMBOL_LOW, &symbol->low, sizeof symbol->low);
        pg_read_field(table, SYMBOL_HIGH, &symbol->high, sizeof symbol->high);
        pg_expect(d->guard, 0 <= symbol->low && symbol->low <= symbol->high, "a size has no bounds");
    }
}

static pg_tensor_info describe(decoder *d, const char *name, const pg_value *value) {
    pg_interval bounds[PG_MOST_SYMBOLS];
    for (int32_t i = 0; i < d->entry->symbol_count; i++)
        bounds[i] = (pg_interval){d->entry->symbols[i].low, d->entry->symbols[i].high};

    pg_tensor_info info = {.name = name, .type = pg_public_type(value->type), .rank = value->shape.count};
    for (int32_t axis = 0; axis < info.rank; axis++) {
        const char *formula = value->shape.formulas ? value->shape.formulas[axis] : "";
        pg_interval size = {value->shape.numbers[axis], value->shape.numbers[axis]};
        if (*formula) size = pg_evaluate(d->guard, d->entry, formula, bounds, NULL);
        pg_expect(d->guard, size.high >= 0, "a size is negative");
        info.shape[axis] = *formula ? -1 : size.low;
        info.size_names[axis] = *formula ? formula : NULL;
        info.least[axis] = pg_max(size.low, 0);
        info.most[axis] = size.high;
    }
    if (pg_has_one_scale(value)) {
        info.scale = pg_scale(value, 0);
        info.zero_point = pg_zero_point(value, 0);
    }
    return info;
}

static int32_t find_state(decoder *d, const char *name, const pg_value *used_as) {
    int32_t i = 0;
    while (i < d->model->state_count && strcmp(d->model->states[i].name, name)) i++;
    pg_spend(&d->file, i * (int64_t)strlen(name) / 16 + i);
    pg_expect(d->guard, i < d->model->state_count, "a state is missing");
    const pg_value *initial = d->model->states[i].initial;
    bool same = pg_stored_alike(initial, used_as) && initial->shape.count == used_as->shape.count;
    for (int32_t axis = 0; same && axis < initial->shape.count; axis++)
        same = !used_as->shape.formulas && initial->shape.numbers[axis] == used_as->shape.numbers[axis];
    pg_expect(d->guard, same, "a state is used as another type");
    return i;
}

/* The inputs or the outputs: those with names, and in the next field the states. */
static size_t decode_side(decoder *d, pg_table entry, int names_field, const pg_value **values, int32_t count,
                          pg_tensor_info **infos, int32_t **states) {
    const pg_vector names = pg_vector_field(entry, names_field), state_names = pg_vector_field(entry, names_field + 1);
    pg_expect(d->guard, (int64_t)names.count + state_names.count == count, "an input or output has no name");
    *infos = NEW(d, names.count, pg_tensor_info);
    for (int32_t i = 0; i < names.count; i++) (*infos)[i] = describe(d, pg_text_at(names, i), values[i]);
    *states = NEW(d, state_names.count, int32_t);
    for (int32_t i = 0; i < state_names.count; i++)
        (*states)[i] = find_state(d, pg_text_at(state_names, i), values[names.count + i]);
    return (size_t)names.count;
}

#define PLANNED_FOR_BYTES 64

static void note_accelerators(decoder *d, pg_vector partitions) {
    for (int32_t i = 0; i < partitions.count; i++) {
        const char *name = pg_text_field(pg_table_at(partitions, i), PARTITION_DELEGATE);
        if (!strcmp(name, "cpu") || strstr(d->planned_for, name)) continue;
        const size_t used = strlen(d->planned_for);
        if (used + strlen(name) + 3 <= PLANNED_FOR_BYTES)
            snprintf(d->planned_for + used, PLANNED_FOR_BYTES - used, "%s%s", used ? ", " : "", name);
    }
}

static pg_table stored_graph(decoder *d, pg_table program) {
    if (!program.is_present)
        pg_fail(d->guard, PG_STATUS_UNSUPPORTED,
                "it has no stored program, as an older pocketgraph wrote it; add one with "
                "`pocketgraph convert OLD.pocket -o NEW.pocket`");
    uint32_t version = 0;
    pg_read_field(program, PROGRAM_VERSION_FIELD, &version, sizeof version);
    if (version > PROGRAM_VERSION) pg_fail(d->guard, PG_STATUS_UNSUPPORTED, "its program is unknown: " TOO_NEW);
    const pg_table graph = pg_table_field(program, PROGRAM_GRAPH);
    if (!graph.is_present)
        pg_fail(d->guard, PG_STATUS_UNSUPPORTED, "%.400s; end the model before it, or run it from Python",
                pg_text_field(program, PROGRAM_REFUSAL));
    return graph;
}

static void decode_entry(decoder *d, pg_table table) {
    pg_entry *entry = d->entry;
    entry->info.name = pg_text_field(table, ENTRY_NAME);
    decode_symbols(d, pg_vector_field(table, ENTRY_SYMBOLS));
    const pg_graph *graph = decode_graph(d, stored_graph(d, pg_table_field(table, ENTRY_PROGRAM)), 0);
    entry->graph = graph;
    entry->info.input_count =
        decode_side(d, table, ENTRY_INPUT_NAMES, graph->inputs, graph->input_count, &entry->inputs, &entry->reads);
    entry->info.output_count =
        decode_side(d, table, ENTRY_OUTPUT_NAMES, graph->outputs, graph->output_count, &entry->outputs, &entry->writes);
    pg_cut_stretches(d->guard, &d->model->region, entry);
    note_accelerators(d, pg_vector_field(table, ENTRY_PARTITIONS));
}

/* ---- The model ---- */

static void decode_states(decoder *d, pg_vector states) {
    d->model->states = NEW(d, states.count, pg_state);
    d->model->state_count = states.count;
    for (int32_t i = 0; i < states.count; i++) {
        const pg_table table = pg_table_at(states, i);
        uint32_t initial = 0;
        pg_read_field(table, STATE_INITIAL, &initial, sizeof initial);
        pg_expect(d->guard, initial < (uint32_t)d->constant_count, "a state has no first value");
        d->model->states[i] = (pg_state){pg_text_field(table, STATE_NAME), &d->constants[initial]};
        pg_spend(&d->file, pg_constant_bytes(&d->constants[initial]) / 1024); /* Each session copies them. */
    }
}

static void decode_preprocessing(decoder *d, pg_table table) {
    if (!table.is_present) return;
    pg_preprocessing *steps = NEW(d, 1, pg_preprocessing);
    steps->mean = pg_numbers_field(table, PREPROCESSING_MEAN, sizeof(double), &steps->mean_count);
    steps->std = pg_numbers_field(table, PREPROCESSING_STD, sizeof(double), &steps->std_count);
    pg_read_field(table, PREPROCESSING_RESIZE, &steps->resize, sizeof steps->resize);
    pg_read_field(table, PREPROCESSING_LAYOUT, &steps->layout, sizeof steps->layout);
    d->model->preprocessing = steps;
}

static void decode_attachments(decoder *d, pg_vector attachments) {
    d->model->attachments = NEW(d, attachments.count, pg_attachment);
    d->model->info.attachment_count = (size_t)attachments.count;
    for (int32_t i = 0; i < attachments.count; i++) {
        const pg_table table = pg_table_at(attachments, i);
        const pg_loan stored = decode_span(d, table, ATTACHMENT_DATA);
        const char *name = pg_text_field(table, ATTACHMENT_NAME);
        d->model->attachments[i] = (pg_attachment){name, stored.data, (size_t)stored.bytes};
    }
}

static void check_versions(decoder *d, pg_table root) {
    uint32_t version = 0;
    uint8_t rounding = 0;
    pg_read_field(root, MODEL_FORMAT_VERSION, &version, sizeof version);
    pg_read_field(root, MODEL_ROUNDING, &rounding, sizeof rounding);
    pg_expect(d->guard, version, "it states no format version");
    if (version > FORMAT_VERSION)
        pg_fail(d->guard, PG_STATUS_UNSUPPORTED, "its format is version %u, not %d: " TOO_NEW, version, FORMAT_VERSION);
    if (rounding > 1) pg_fail(d->guard, PG_STATUS_UNSUPPORTED, "its rounding is unknown: " TOO_NEW);
    d->model->has_fixed_rounding = rounding;
    pg_read_field(root, MODEL_ARITHMETIC, &d->model->arithmetic, sizeof d->model->arithmetic);
    if (d->model->arithmetic > PG_FP16_EVERYWHERE)
        pg_fail(d->guard, PG_STATUS_UNSUPPORTED, "its arithmetic is unknown: " TOO_NEW);
}

void pg_decode(pg_guard *guard, pg_model *model) {
    const pg_source *source = &model->source;
    const int64_t work = WORK_PER_BYTE * (source->flatbuffer_bytes + source->segment_bytes) + (1 << 20);
    decoder d = {.guard = guard, .model = model};
    d.file = (pg_flatbuffer){guard, &model->region, source->flatbuffer, source->flatbuffer_bytes, work};
    const pg_table root = pg_root_table(&d.file);
    check_versions(&d, root);

    const pg_vector constants = pg_vector_field(root, MODEL_CONSTANTS);
    d.constant_count = constants.count;
    d.constants = NEW(&d, constants.count, pg_value);
    for (int32_t i = 0; i < constants.count; i++) d.constants[i] = decode_constant(&d, pg_table_at(constants, i));
    decode_states(&d, pg_vector_field(root, MODEL_STATES));

    const pg_vector entries = pg_vector_field(root, MODEL_ENTRIES);
    pg_expect(guard, entries.count, "it has no entry point");
    d.planned_for = NEW(&d, PLANNED_FOR_BYTES, char);
    model->entries = NEW(&d, entries.count, pg_entry);
    for (int32_t i = 0; i < entries.count; i++) {
        d.entry = &model->entries[i];
        decode_entry(&d, pg_table_at(entries, i));
    }
    model->info.entry_count = (size_t)entries.count;
    model->info.planned_for = d.planned_for;

    const pg_vector labels = pg_vector_field(root, MODEL_LABELS);
    model->info.label_count = (size_t)labels.count;
    model->info.labels = decode_texts(&d, labels);
    decode_preprocessing(&d, pg_table_field(root, MODEL_PREPROCESSING));
    decode_attachments(&d, pg_vector_field(root, MODEL_ATTACHMENTS));
}
