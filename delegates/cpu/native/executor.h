/* A program, which is a checked list of kernel calls, and what runs it. */
#ifndef PG_EXECUTOR_H
#define PG_EXECUTOR_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "extents.h"
#include "pool.h"
#include "sets.h"

typedef struct {
    Py_ssize_t buffer; /* -1 for an operand that the call does not use. */
    Py_ssize_t offset;
} place;

typedef struct {
    pg_kernel kernel;
    pg_params params;
    place operands[PG_MAX_OPERANDS], space;
    Py_ssize_t space_bytes; /* For each thread. */
    int64_t touched;        /* Bytes of all its operands. */
    int32_t tasks;
    int operand_count, shared, multiplies;
} call;

/* Buffers are numbered: first the variables (inputs, outputs, scratch), which each run brings, then the constants. */
typedef struct {
    Py_ssize_t call_count, input_count, variable_count, constant_count;
    call *calls;
    Py_ssize_t *variable_bytes;
    Py_buffer *constants;
    int threads, any_shared;
} program;

/* Gives the index of the call that failed, or the count of calls. It lets go of the GIL meanwhile, and if another
 * thread has the pool, it runs alone. After PG_INTERRUPTED, a Python exception is set. */
Py_ssize_t pg_execute(const program *, pg_pool *, const Py_buffer *variables, int64_t *times, int *status);

#endif
