#include "planner.h"

/* Far beyond any size, and small enough that sums and products with a size cannot overflow. */
#define LARGEST_INTEGER (1LL << 31)

const pg_attribute *pg_attribute_of(const pg_node *node, const char *name) {
    for (int32_t i = 0; i < node->attribute_count; i++)
        if (!strcmp(node->attributes[i].name, name)) return &node->attributes[i];
    return NULL;
}

static int64_t integer_of(pg_planner *p, const pg_sizes *sizes, int32_t i) {
    if (!sizes->formulas || !*sizes->formulas[i]) return sizes->numbers[i];
    bool uses[PG_MOST_SYMBOLS] = {0};
    const int64_t number = pg_evaluate(&p->guard, p->entry, sizes->formulas[i], p->symbols, uses).low;
    for (int32_t symbol = 0; symbol < p->entry->symbol_count; symbol++) {
        pg_check(p, !(uses[symbol] && p->is_misdeclared[symbol]), "it counts on a size that a broadcast has changed");
        p->plan->depends_on[symbol] |= uses[symbol];
    }
    return number;
}

int64_t pg_integer_attribute(pg_planner *p, const pg_node *node, const char *name, int64_t otherwise) {
    const pg_attribute *found = pg_attribute_of(node, name);
    if (!found) return otherwise;
    pg_expect(&p->guard, found->integers.count == 1, "an attribute is no integer");
    return integer_of(p, &found->integers, 0);
}

void pg_integer_attributes(pg_planner *p, const pg_node *node, const char *name, int count, int64_t otherwise,
                           int64_t *to) {
    const pg_attribute *found = pg_attribute_of(node, name);
    pg_expect(&p->guard, !found || found->integers.count == count, "an attribute has the wrong number of items");
    for (int i = 0; i < count; i++)
        to[i] = pg_clamp(found ? integer_of(p, &found->integers, i) : otherwise, -LARGEST_INTEGER, LARGEST_INTEGER);
}

double pg_float_attribute(pg_planner *p, const pg_node *node, const char *name, double otherwise) {
    const pg_attribute *found = pg_attribute_of(node, name);
    pg_expect(&p->guard, !found || found->float_count == 1, "an attribute is no number");
    return found ? found->floats[0] : otherwise;
}

pg_bounds pg_bounds_attribute(pg_planner *p, const pg_node *node, const char *name) {
    const pg_attribute *found = pg_attribute_of(node, name);
    if (!found) return PG_UNBOUNDED;
    pg_expect(&p->guard, found->float_count == 2 && found->floats[0] <= found->floats[1], "a clamp is empty");
    return (pg_bounds){found->floats[0], found->floats[1]};
}

pg_shape pg_shape_attribute(pg_planner *p, const pg_node *node, const char *name) {
    const pg_attribute *found = pg_attribute_of(node, name);
    pg_expect(&p->guard, found && found->integers.count <= PG_MAX_RANK, "an attribute is missing, or too long");
    pg_shape shape = {.rank = found->integers.count};
    for (int axis = 0; axis < shape.rank; axis++) shape.at[axis] = pg_size(p, integer_of(p, &found->integers, axis));
    return shape;
}

int pg_axis_attribute(pg_planner *p, const pg_node *node, int rank) {
    const int64_t axis = pg_integer_attribute(p, node, "axis", 0);
    pg_expect(&p->guard, axis >= 0 && axis < rank, "an axis is not in its tensor");
    return (int)axis;
}

int pg_find_word(const char *words, const char *word) {
    const size_t length = strlen(word);
    for (int i = 0; *words; i++) {
        const char *end = strchr(words, ' ');
        if ((size_t)(end - words) == length && !memcmp(words, word, length)) return i;
        words = end + 1;
    }
    return -1;
}

int pg_choice_attribute(pg_planner *p, const pg_node *node, const char *name, const char *choices) {
    const pg_attribute *found = pg_attribute_of(node, name);
    const int choice = found ? pg_find_word(choices, found->text) : 0;
    if (choice < 0)
        pg_fail(&p->guard, PG_STATUS_UNSUPPORTED, "its %s \"%.40s\" is unknown; use a newer library", name,
                found->text);
    return choice;
}
