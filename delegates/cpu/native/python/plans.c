/* Single plans of fixed sizes: a partition that runs in the interpreter's own arena, or a list for the C export. */
#include "binding.h"

#include "../cores.h"
#include "../session.h"

#define PLAN "pocketgraph.plan"
#define POOL "pocketgraph.pool"

static void free_plan(PyObject *capsule) {
    pg_free_plan(PyCapsule_GetPointer(capsule, PLAN));
    pg_drop_owner(capsule);
}

static bool read_target(PyObject *settings, pg_target *target) {
    const char *name;
    int is_foreign, threads, prefer_memory, lean, shares;
    long long cache_bytes, shared_cycles;
    if (!PyArg_ParseTuple(settings, "spiLLppi", &name, &is_foreign, &threads, &cache_bytes, &shared_cycles,
                          &prefer_memory, &lean, &shares))
        return false;
    pg_error error = {"there is no such target"};
    const bool is_found = is_foreign ? pg_foreign_target(name, target) : !pg_host_target(name, target, &error);
    if (!is_found || threads < 1 || threads > PG_MOST_THREADS) return pg_raise(PG_STATUS_BAD_ARGUMENT, &error);
    target->threads = threads;
    target->shares = shares > 0 ? shares : is_foreign ? threads : pg_host_shares(threads);
    target->prefer_memory = prefer_memory;
    target->lean = lean;
    if (cache_bytes > 0) target->cache_bytes = cache_bytes;
    if (shared_cycles > 0) target->shared_cycles = shared_cycles;
    return true;
}

static PyObject *make_plan(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *capsule, *settings;
    Py_ssize_t index;
    pg_target target;
    if (!PyArg_ParseTuple(arguments, "OnO!", &capsule, &index, &PyTuple_Type, &settings)) return NULL;
    pg_model *model = pg_model_in(capsule);
    if (!model || !read_target(settings, &target)) return NULL;
    if ((size_t)index >= model->info.entry_count) return PyErr_Format(PyExc_IndexError, "there is no such entry point");
    const pg_entry *entry = &model->entries[index];
    pg_tensor *inputs = PyMem_Calloc(entry->info.input_count + 1, sizeof *inputs);
    if (!inputs) return PyErr_NoMemory();
    for (size_t i = 0; i < entry->info.input_count; i++) inputs[i] = pg_declared_tensor(&entry->inputs[i]);

    pg_plan *plan;
    pg_error error;
    const pg_status status = pg_make_plan(model, entry, inputs, NULL, &target, &plan, &error);
    PyMem_Free(inputs);
    if (status) return pg_raise(status, &error);
    const long long arena_bytes = plan->arena_bytes;
    PyObject *wrapped = pg_capsule(plan, PLAN, free_plan, capsule);
    if (!wrapped) pg_free_plan(plan);
    return Py_BuildValue("NL", wrapped, arena_bytes);
}

/* ---- Listing ---- */

static PyObject *list_place(pg_place place) {
    const pg_buffer *b = place.buffer;
    if (!b) Py_RETURN_NONE;
    PyObject *data =
        b->data ? PyMemoryView_FromMemory((char *)b->data, (Py_ssize_t)b->bytes, PyBUF_READ) : Py_NewRef(Py_None);
    const pg_buffer *owner = b->owner ? b->owner : b;
    return Py_BuildValue("(NiLLiiN)L", PyLong_FromVoidPtr((void *)owner), b->home, (long long)owner->bytes,
                         (long long)b->position, owner->first, owner->last, data, (long long)place.offset);
}

static PyObject *list_step(const pg_step *step) {
#define NAMES(name, params, file) {#name, #params, #file},
    static const char *const kernels[][3] = {PG_KERNELS(NAMES)};
    static const char *const kinds[] = {"call", "label", "jump", "jump_unless", "start_loop", "count_trip"};
    PyObject *nodes = PyList_New(0), *operands = PyList_New(0);
    for (int i = 0; i < step->nodes->count; i++) pg_append_to(&nodes, PyLong_FromLong(step->nodes->at[i]->index));
    for (int i = 0; i < step->operand_count; i++) pg_append_to(&operands, list_place(step->operands[i]));
    PyObject *call = Py_NewRef(Py_None);
    if (step->kind == PG_CALL) {
        const char *const *names = kernels[step->kernel];
        PyObject *params = PyBytes_FromStringAndSize(step->params, (Py_ssize_t)pg_params_bytes(step->kernel));
        Py_DECREF(call);
        call = Py_BuildValue("sssNiNK", names[0], names[1], names[2], params, step->tasks, list_place(step->space),
                             (unsigned long long)(uintptr_t)step->run);
    }
    return Py_BuildValue("sNNiN", kinds[step->kind], nodes, operands, step->target ? step->target->number : 0, call);
}

static PyObject *list_plan(PyObject *module, PyObject *capsule) {
    (void)module;
    const pg_plan *plan = PyCapsule_GetPointer(capsule, PLAN);
    PyObject *steps = plan ? PyList_New(0) : NULL;
    for (const pg_step *step = plan ? plan->steps : NULL; steps && step; step = step->next)
        pg_append_to(&steps, list_step(step));
    return steps;
}

/* ---- Running ---- */

static void free_pool(PyObject *capsule) { pg_pool_destroy(PyCapsule_GetPointer(capsule, POOL)); }

static PyObject *make_pool(PyObject *module, PyObject *number) {
    (void)module;
    const long threads = PyLong_AsLong(number);
    if (threads < 1 || threads > PG_MOST_THREADS)
        return PyErr_Format(PyExc_ValueError, "the count of threads is out of range");
    pg_pool *pool = pg_pool_create((int)threads);
    PyObject *capsule = pool ? PyCapsule_New(pool, POOL, free_pool) : PyErr_NoMemory();
    if (pool && !capsule) pg_pool_destroy(pool);
    return capsule;
}

static bool hold_memory(const pg_plan *plan, PyObject *array, Py_ssize_t home, Py_buffer *buffer) {
    const pg_graph *graph = plan->entry->graph;
    const Py_ssize_t input = home - PG_FIRST_INPUT, output = input - graph->input_count;
    int64_t bytes = plan->arena_bytes;
    if (output >= 0) bytes = pg_elements(&plan->outputs[output]) * pg_type_size(graph->outputs[output]->type);
    else if (input >= 0) bytes = pg_elements(&plan->inputs[input]) * pg_type_size(graph->inputs[input]->type);
    if (PyObject_GetBuffer(array, buffer, input >= 0 && output < 0 ? PyBUF_SIMPLE : PyBUF_WRITABLE)) return false;
    if (home == PG_ARENA ? buffer->len >= bytes : buffer->len == bytes) return true;
    PyErr_Format(PyExc_ValueError, "buffer %zd has %zd bytes, not %lld", home, buffer->len, (long long)bytes);
    PyBuffer_Release(buffer);
    return false;
}

static PyObject *execute(const pg_plan *plan, pg_pool *pool, char *const *memory, bool is_timed) {
    pg_signal_watch watch;
    pg_execution how = {pool, pg_is_interrupted, &watch, NULL};
    if (is_timed && !(how.nanoseconds = PyMem_Calloc((size_t)plan->step_count + 1, sizeof *how.nanoseconds)))
        return PyErr_NoMemory();
    pg_error error;
    pg_release_gil(&watch);
    const pg_status status = pg_execute(plan, memory, &how, &error);
    pg_retake_gil(&watch);
    PyObject *times = status ? pg_raise(status, &error) : PyList_New(0);
    for (const pg_step *step = plan->steps; is_timed && times && step; step = step->next)
        pg_append_to(&times, PyFloat_FromDouble(1e-9 * (double)how.nanoseconds[step->number - 1]));
    PyMem_Free(how.nanoseconds);
    return times;
}

static PyObject *run_plan(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *plan_capsule, *pool_capsule, *arrays;
    int is_timed;
    if (!PyArg_ParseTuple(arguments, "OOO!p", &plan_capsule, &pool_capsule, &PyTuple_Type, &arrays, &is_timed))
        return NULL;
    const pg_plan *plan = PyCapsule_GetPointer(plan_capsule, PLAN);
    pg_pool *pool = plan ? PyCapsule_GetPointer(pool_capsule, POOL) : NULL;
    if (!pool) return NULL;
    const Py_ssize_t count = PG_FIRST_INPUT + plan->entry->graph->input_count + plan->entry->graph->output_count;
    if (PyTuple_Size(arrays) != count || pg_pool_threads(pool) != plan->threads)
        return PyErr_Format(PyExc_ValueError, "the buffers or the pool are not those of this plan");

    Py_buffer *buffers = PyMem_Calloc((size_t)count, sizeof *buffers);
    char **memory = PyMem_Calloc((size_t)count, sizeof *memory);
    Py_ssize_t held = 0;
    if (!buffers || !memory) PyErr_NoMemory();
    for (; buffers && memory && held < count && hold_memory(plan, PyTuple_GetItem(arrays, held), held, &buffers[held]);
         held++)
        memory[held] = buffers[held].buf;
    PyObject *times = held == count ? execute(plan, pool, memory, is_timed) : NULL;
    while (held) PyBuffer_Release(&buffers[--held]);
    PyMem_Free(buffers);
    PyMem_Free(memory);
    return times;
}

PyMethodDef pg_plan_methods[] = {
    {"make_plan", make_plan, METH_VARARGS, NULL},
    {"list_plan", list_plan, METH_O, NULL},
    {"make_pool", make_pool, METH_O, NULL},
    {"run_plan", run_plan, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
