/* A file is "\x93NUMPY", two bytes of version, the header's length in two bytes (four from version 2), the header, and
 * the elements. The header is Python text: {'descr': '<f4', 'fortran_order': False, 'shape': (1, 3), } */
#include "npy.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "elements.h"
#include "messages.h"

#define MAGIC "\x93NUMPY"
enum { MAGIC_BYTES = 6, MOST_HEADER_BYTES = 1 << 20, HEADER_ALIGNMENT = 64 };

static _Noreturn void fail_header(const char *path) { fail("%s has a damaged header; save it again with NumPy", path); }

static _Noreturn void fail_short(const char *path) { fail("%s is cut short; copy or save it again", path); }

static void read_exactly(FILE *file, void *data, size_t bytes, const char *path) {
    if (fread(data, 1, bytes, file) == bytes) return;
    if (ferror(file)) fail("cannot read %s: %s", path, strerror(errno));
    fail_short(path);
}

static char *read_header(FILE *file, const char *path) {
    char magic[MAGIC_BYTES] = {0};
    if (!fread(magic, 1, MAGIC_BYTES, file) && ferror(file)) fail("cannot read %s: %s", path, strerror(errno));
    if (!memcmp(magic, "PK", 2)) fail("%s is an archive, such as .npz; save each input with numpy.save", path);
    if (memcmp(magic, MAGIC, MAGIC_BYTES)) fail("%s is not a .npy file; save the input with numpy.save", path);

    uint8_t version[2];
    read_exactly(file, version, sizeof version, path);
    if (version[0] < 1 || version[0] > 3)
        fail("%s is of .npy version %d, and only 1 to 3 are known; save it again with NumPy", path, version[0]);
    uint32_t length = 0;
    read_exactly(file, &length, version[0] == 1 ? 2 : 4, path);
    if (length > MOST_HEADER_BYTES) fail_header(path);
    char *header = allocate(length + 1, 1);
    read_exactly(file, header, length, path);
    return header;
}

static const char *skip_spaces(const char *text) { return text + strspn(text, " \t\r\n"); }

static const char *value_of(const char *key, const char *header, const char *path) {
    const char *found = strstr(header, key);
    const char *colon = found ? strchr(found, ':') : NULL;
    if (!colon) fail_header(path);
    return skip_spaces(colon + 1);
}

static const element_type *parse_type(const char *text, bool *is_big_endian, const char *path) {
    if (*text == '[') fail("%s holds records, not plain numbers; save one of their fields", path);
    if (*text != '\'' && *text != '"') fail_header(path);
    const char *name = text + 1, *end = strchr(name, *text);
    if (!end || end == name) fail_header(path);
    *is_big_endian = *name == '>';
    const char *kind = strchr("<>|=", *name) ? name + 1 : name;
    const element_type *type = kind < end ? find_type(*kind, strtoul(kind + 1, NULL, 10)) : NULL;
    if (!type)
        fail("%s holds the type '%.*s', which no model takes; save it as float32 or as integers", path,
             (int)(end - name), name);
    return type;
}

static void parse_shape(const char *text, pg_tensor *tensor, const char *path) {
    if (*text != '(') fail_header(path);
    for (text = skip_spaces(text + 1); *text != ')';) {
        if (!isdigit((unsigned char)*text)) fail_header(path);
        if (tensor->rank == PG_MAX_RANK) fail("%s has more than %d axes, which no model takes", path, PG_MAX_RANK);
        char *end;
        tensor->shape[tensor->rank++] = strtoll(text, &end, 10);
        text = skip_spaces(end + (*end == 'L')); /* Python 2 wrote 3L. */
        if (*text != ',' && *text != ')') fail_header(path);
        text = skip_spaces(text + (*text == ','));
    }
}

static void swap_bytes(uint8_t *data, size_t bytes, size_t element_bytes) {
    for (uint8_t *element = data; element < data + bytes; element += element_bytes) {
        for (size_t low = 0, high = element_bytes - 1; low < high; low++, high--) {
            const uint8_t byte = element[low];
            element[low] = element[high];
            element[high] = byte;
        }
    }
}

/* In Fortran's order the first axis changes fastest. */
static void to_row_major(pg_tensor *tensor, size_t element_bytes) {
    uint8_t *ordered = allocate(tensor->bytes, 1);
    for (size_t from = 0; from < tensor->bytes / element_bytes; from++) {
        size_t to = 0, rest = from;
        for (int axis = 0; axis < tensor->rank; axis++) {
            const size_t extent = (size_t)tensor->shape[axis];
            to = to * extent + rest % extent;
            rest /= extent;
        }
        memcpy(ordered + to * element_bytes, (uint8_t *)tensor->data + from * element_bytes, element_bytes);
    }
    free(tensor->data);
    tensor->data = ordered;
}

pg_tensor read_npy(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) fail("cannot read %s: %s", path, strerror(errno));

    char *header = read_header(file, path);
    bool is_big_endian;
    const element_type *type = parse_type(value_of("descr", header, path), &is_big_endian, path);
    pg_tensor tensor = {.type = type->type, .bytes = type->bytes};
    parse_shape(value_of("shape", header, path), &tensor, path);
    const char *order = value_of("fortran_order", header, path);
    const bool is_fortran = !strncmp(order, "True", 4);
    if (!is_fortran && strncmp(order, "False", 5)) fail_header(path);
    free(header);

    for (int axis = 0; axis < tensor.rank; axis++)
        if (__builtin_mul_overflow(tensor.bytes, tensor.shape[axis], &tensor.bytes)) fail_header(path);
    struct stat status; /* A damaged shape must not pass for a lack of memory. A pipe has no size to check. */
    if (!fstat(fileno(file), &status) && S_ISREG(status.st_mode) && (uint64_t)status.st_size < tensor.bytes)
        fail_short(path);
    tensor.data = allocate(tensor.bytes, 1);
    read_exactly(file, tensor.data, tensor.bytes, path);
    fclose(file);

    if (is_big_endian) swap_bytes(tensor.data, tensor.bytes, type->bytes);
    if (is_fortran) to_row_major(&tensor, type->bytes);
    if (tensor.type == PG_TYPE_BOOL) /* NumPy takes any byte but 0 as true. */
        for (uint8_t *byte = tensor.data; byte < (uint8_t *)tensor.data + tensor.bytes; byte++) *byte = *byte != 0;
    return tensor;
}

void write_npy(FILE *file, const pg_tensor *tensor) {
    const element_type *type = describe_type(tensor->type);
    char header[128 + 24 * PG_MAX_RANK];
    int length = sprintf(header, "{'descr': '<%c%zu', 'fortran_order': False, 'shape': (", type->kind, type->bytes);
    size_t bytes = type->bytes;
    for (int axis = 0; axis < tensor->rank; axis++) {
        length += sprintf(header + length, "%" PRId64 ", ", tensor->shape[axis]);
        bytes *= (size_t)tensor->shape[axis];
    }
    length += sprintf(header + length, ")}");

    /* Spaces and a newline pad the header, so that the elements are aligned. */
    const int before = MAGIC_BYTES + 4;
    const int padded = ((before + length) / HEADER_ALIGNMENT + 1) * HEADER_ALIGNMENT - before;
    fprintf(file, "%s%c%c%c%c%-*s\n", MAGIC, 1, 0, padded & 255, padded >> 8, padded - 1, header);
    fwrite(tensor->data, 1, bytes, file);
}
