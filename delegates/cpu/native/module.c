/* The extension module: it checks a list of kernel calls once, and then runs it without the GIL and without allocating.
 * `_native.pyi` describes the functions. */
#include "executor.h"

#define PROGRAM "pocketgraph.cpu.program"
#define POOL "pocketgraph.cpu.pool"
#define MAX_THREADS 1024
#define FEW_BUFFERS 32

static int fail(const char *message, const char *subject) {
    PyErr_Format(PyExc_ValueError, message, subject);
    return 0;
}

static int measure_params(const char *name, const char *bytes, Py_ssize_t size, pg_tiling tiling, int *kernel,
                          pg_params *params, pg_extents *extents) {
    *kernel = pg_find_kernel(name);
    if (*kernel < 0) return fail("there is no kernel %s", name);
    if ((size_t)size != pg_params_bytes(*kernel)) return fail("the parameters of %s have the wrong size", name);
    memcpy(params, bytes, (size_t)size);
    return pg_measure(*kernel, params, tiling, extents) || fail("the parameters of %s contradict each other", name);
}

static PyObject *measure(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *name, *bytes;
    Py_ssize_t size;
    pg_tiling tiling;
    pg_params params;
    pg_extents extents;
    int kernel;
    if (!PyArg_ParseTuple(arguments, "sy#(iii)", &name, &bytes, &size, &tiling.lanes, &tiling.panel, &tiling.dot))
        return NULL;
    if (tiling.lanes < 1 || tiling.panel < 1 || tiling.dot < 0) return PyErr_Format(PyExc_ValueError, "no such tiling");
    if (!measure_params(name, bytes, size, tiling, &kernel, &params, &extents)) return NULL;
    PyObject *operands = PyTuple_New(PG_MAX_OPERANDS);
    for (int i = 0; operands && i < PG_MAX_OPERANDS; i++) {
        PyObject *extent = PyLong_FromLongLong(extents.operands[i]);
        if (!extent || PyTuple_SetItem(operands, i, extent)) Py_CLEAR(operands);
    }
    return Py_BuildValue("LLN", (long long)extents.tasks, (long long)extents.space, operands);
}

/* Reads `(buffer, offset)`, and checks that `bytes` from there lie in the buffer, and that it may be written if it is.
 */
static int read_place(const program *p, PyObject *pair, int64_t bytes, int written, const char *kernel, place *to) {
    *to = (place){-1, 0};
    if (!pair || pair == Py_None) return bytes == 0 || fail("an operand of %s is missing", kernel);
    if (!PyArg_ParseTuple(pair, "nn", &to->buffer, &to->offset)) return 0;
    if (to->buffer < 0 || to->buffer >= p->variable_count + p->constant_count)
        return fail("%s names no buffer", kernel);
    const int variable = to->buffer < p->variable_count;
    const Py_ssize_t size = variable ? p->variable_bytes[to->buffer] : p->constants[to->buffer - p->variable_count].len;
    if (to->offset < 0 || to->offset > size || bytes < 0 || bytes > size - to->offset)
        return fail("%s would reach outside a buffer", kernel);
    return !written || (variable && to->buffer >= p->input_count) ||
           fail("%s would write to an input or a constant", kernel);
}

static int read_call(program *p, const pg_kernel_set *set, PyObject *description, call *to) {
    const char *name, *bytes;
    Py_ssize_t size;
    PyObject *operands, *space;
    pg_extents extents;
    int kernel;
    if (!PyArg_ParseTuple(description, "sy#O!Op", &name, &bytes, &size, &PyTuple_Type, &operands, &space,
                          &to->shared) ||
        !measure_params(name, bytes, size, set->tiling, &kernel, &to->params, &extents))
        return 0;
    for (int i = 0; i < PG_MAX_OPERANDS; i++) {
        PyObject *pair = i < PyTuple_Size(operands) ? PyTuple_GetItem(operands, i) : NULL;
        if (!read_place(p, pair, extents.operands[i], extents.written >> i & 1, name, &to->operands[i])) return 0;
        if (to->operands[i].buffer >= 0) to->operand_count = i + 1, to->touched += extents.operands[i];
    }
    to->kernel = pg_kernel_of(set, kernel), to->tasks = (int32_t)extents.tasks,
    to->space_bytes = (Py_ssize_t)extents.space;
    to->multiplies = extents.multiplies;
    p->any_shared |= to->shared;
    return read_place(p, space, extents.space * (to->shared ? p->threads : 1), 1, name, &to->space);
}

static void free_program(program *p) {
    for (Py_ssize_t i = 0; i < p->constant_count; i++) PyBuffer_Release(&p->constants[i]);
    PyMem_Free(p->constants);
    PyMem_Free(p->variable_bytes);
    PyMem_Free(p->calls);
    PyMem_Free(p);
}

static void release_program(PyObject *capsule) { free_program(PyCapsule_GetPointer(capsule, PROGRAM)); }

static int fill_program(program *p, const pg_kernel_set *set, PyObject *calls, PyObject *sizes, PyObject *constants) {
    p->call_count = PyTuple_Size(calls), p->variable_count = PyTuple_Size(sizes);
    p->calls = PyMem_Calloc((size_t)p->call_count + 1, sizeof(call));
    p->variable_bytes = PyMem_Calloc((size_t)p->variable_count + 1, sizeof(Py_ssize_t));
    p->constants = PyMem_Calloc((size_t)PyTuple_Size(constants) + 1, sizeof(Py_buffer));
    if (!p->calls || !p->variable_bytes || !p->constants) return PyErr_NoMemory(), 0;
    for (Py_ssize_t i = 0; i < p->variable_count; i++) {
        p->variable_bytes[i] = PyLong_AsSsize_t(PyTuple_GetItem(sizes, i));
        if (PyErr_Occurred()) return 0;
    }
    for (; p->constant_count < PyTuple_Size(constants); p->constant_count++) {
        PyObject *constant = PyTuple_GetItem(constants, p->constant_count);
        if (PyObject_GetBuffer(constant, &p->constants[p->constant_count], PyBUF_SIMPLE)) return 0;
    }
    for (Py_ssize_t i = 0; i < p->call_count; i++)
        if (!read_call(p, set, PyTuple_GetItem(calls, i), &p->calls[i])) return 0;
    return 1;
}

static PyObject *make_program(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *name;
    PyObject *calls, *sizes, *constants;
    Py_ssize_t inputs;
    int threads;
    if (!PyArg_ParseTuple(arguments, "sO!nO!O!i", &name, &PyTuple_Type, &calls, &inputs, &PyTuple_Type, &sizes,
                          &PyTuple_Type, &constants, &threads))
        return NULL;
    const pg_kernel_set *set = NULL;
    for (int i = 0; pg_usable_set(i); i++)
        if (!strcmp(pg_usable_set(i)->name, name)) set = pg_usable_set(i);
    if (!set) return PyErr_Format(PyExc_ValueError, "this processor cannot run the kernel set %s", name);
    if (inputs < 0 || inputs >= PyTuple_Size(sizes) || threads < 1 || threads > MAX_THREADS)
        return PyErr_Format(PyExc_ValueError, "a count of inputs or threads is out of range");
    program *p = PyMem_Calloc(1, sizeof(program));
    if (!p) return PyErr_NoMemory();
    p->input_count = inputs, p->threads = threads;
    PyObject *capsule =
        fill_program(p, set, calls, sizes, constants) ? PyCapsule_New(p, PROGRAM, release_program) : NULL;
    if (!capsule) free_program(p);
    return capsule;
}

static void release_pool(PyObject *capsule) { pg_pool_destroy(PyCapsule_GetPointer(capsule, POOL)); }

static PyObject *make_pool(PyObject *module, PyObject *arguments) {
    (void)module;
    int threads;
    if (!PyArg_ParseTuple(arguments, "i", &threads)) return NULL;
    if (threads < 1 || threads > MAX_THREADS)
        return PyErr_Format(PyExc_ValueError, "the count of threads is out of range");
    pg_pool *pool = pg_pool_create(threads);
    if (!pool) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(pool, POOL, release_pool);
    if (!capsule) pg_pool_destroy(pool);
    return capsule;
}

/* Takes hold of the variables' memory; gives how many it holds, which is fewer than all after an error. */
static Py_ssize_t hold_variables(const program *p, PyObject *arrays, Py_buffer *to) {
    for (Py_ssize_t i = 0; i < p->variable_count; i++) {
        if (PyObject_GetBuffer(PyTuple_GetItem(arrays, i), &to[i], i < p->input_count ? PyBUF_SIMPLE : PyBUF_WRITABLE))
            return i;
        if (i + 1 < p->variable_count ? to[i].len == p->variable_bytes[i] : to[i].len >= p->variable_bytes[i]) continue;
        PyErr_Format(PyExc_ValueError, "buffer %zd has %zd bytes, not %zd", i, to[i].len, p->variable_bytes[i]);
        PyBuffer_Release(&to[i]);
        return i;
    }
    return p->variable_count;
}

static PyObject *run_program(const program *p, pg_pool *pool, PyObject *arrays, int64_t *times) {
    Py_buffer few[FEW_BUFFERS];
    Py_buffer *variables =
        p->variable_count <= FEW_BUFFERS ? few : PyMem_Calloc((size_t)p->variable_count, sizeof(Py_buffer));
    if (!variables) return PyErr_NoMemory();
    PyObject *result = NULL;
    Py_ssize_t held = hold_variables(p, arrays, variables);
    if (held == p->variable_count) {
        int status = PG_OK;
        const Py_ssize_t index = pg_execute(p, pool, variables, times, &status);
        if (status != PG_INTERRUPTED) result = status ? Py_BuildValue("ni", index, status) : Py_NewRef(Py_None);
    }
    while (held > 0) PyBuffer_Release(&variables[--held]);
    if (variables != few) PyMem_Free(variables);
    return result;
}

static PyObject *run(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count < 3 || count > 4 || !PyTuple_Check(arguments[2]))
        return PyErr_Format(PyExc_TypeError, "run takes a program, a pool, a tuple of buffers and maybe the times");
    const program *p = PyCapsule_GetPointer(arguments[0], PROGRAM);
    pg_pool *pool = p ? PyCapsule_GetPointer(arguments[1], POOL) : NULL;
    Py_buffer times = {0};
    if (!pool || (count == 4 && PyObject_GetBuffer(arguments[3], &times, PyBUF_WRITABLE))) return NULL;
    const int fits = PyTuple_Size(arguments[2]) == p->variable_count && pg_pool_threads(pool) == p->threads &&
                     (count == 3 || times.len == p->call_count * (Py_ssize_t)sizeof(int64_t));
    PyObject *result =
        fits ? run_program(p, pool, arguments[2], times.buf)
             : PyErr_Format(PyExc_ValueError, "the buffers, the pool or the times are not those of this program");
    if (count == 4) PyBuffer_Release(&times);
    return result;
}

static PyObject *kernel_sets(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *sets = PyDict_New();
    for (int i = 0; sets && pg_usable_set(i); i++) {
        const pg_kernel_set *set = pg_usable_set(i);
        PyObject *tiling = Py_BuildValue("iii", set->tiling.lanes, set->tiling.panel, set->tiling.dot);
        if (!tiling || PyDict_SetItemString(sets, set->name, tiling)) Py_CLEAR(sets);
        Py_XDECREF(tiling);
    }
    return sets;
}

static PyMethodDef methods[] = {
    {"kernel_sets", kernel_sets, METH_NOARGS, NULL},
    {"measure", measure, METH_VARARGS, NULL},
    {"make_program", make_program, METH_VARARGS, NULL},
    {"make_pool", make_pool, METH_VARARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
