/* The multipliers, ranges and functions with which kernels finish their results.
 * They follow schema/integer.py and schema/fixed_point.py step for step, since integer results must be the same bits.
 */
#ifndef PG_NUMBERS_H
#define PG_NUMBERS_H

#include "fusion.h"

/* The integer that stands for `real` in a tensor of one scale. */
int32_t pg_quantize(const pg_value *, double real);

/* How a node with this fused clamp stores the value. */
pg_stored pg_stored_as(const pg_value *, pg_bounds clamp);

bool pg_has_only_activations(const pg_node *);

/* The first two inputs' scales times each other, over the output's if it has one. */
float pg_product_multiplier(const pg_node *, int64_t channel);

/* What turns a sum of `count` centred inputs into steps of the output. With 1, it is a requantization's. */
float pg_average_multiplier(const pg_node *, int64_t count);

/* The same under `fixed` rounding. */
pg_multiplier pg_fixed_multiplier(double real);
pg_multiplier pg_fixed_product_multiplier(const pg_node *, int64_t channel);
pg_multiplier pg_fixed_average_multiplier(const pg_node *, int64_t count);

/* A quantized sum or difference, with its inputs `swapped` or not. */
pg_sum pg_sum_of(pg_planner *, const pg_node *, bool swapped);

/* A function of one tensor: `unary`, `clamp` or `leaky_relu`. */
bool pg_is_activation_node(const pg_node *);

/* Its function on floats; PG_NOT is for integers alone. */
enum { PG_NOT = PG_LOG10 + 1 };
pg_activation pg_activation_of(pg_planner *, const pg_node *);

/* PG_ADD and its kin, for a `binary` or `compare` node. */
int pg_binary_op_of(pg_planner *, const pg_node *);

/* The node's table in the stored program, which has `count` entries at least. */
pg_array pg_table_of(pg_planner *, const pg_node *, int type, int64_t count);

/* Of a layer whose kernel writes `type`. */
pg_epilogue pg_epilogue_of(pg_planner *, const pg_fused_layer *, int type);

/* From floats to the int8 of this value. */
pg_rounding pg_rounding_to(const pg_value *);

#endif
