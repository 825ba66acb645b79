/* A whole model on the CPU. A call takes NumPy arrays and gives a dict of them, with no Python in between. */
#include "binding.h"

#include "../session.h"

#define SESSION "pocketgraph.session"

/* The objects are borrowed from the arguments of `open_session`, which the capsule keeps. */
typedef struct {
    pg_session *session;
    const pg_model *model;
    PyObject *array_type, *make_array;
    PyObject *outputs; /* For each entry, a name and a dtype for each output. */
    pg_signal_watch watch;
    pg_tensor *tensors; /* With `buffers`, room for any entry's inputs and outputs. */
    Py_buffer *buffers;
} holder;

static void free_holder(holder *h) {
    pg_session_close(h->session);
    PyMem_Free(h->tensors);
    PyMem_Free(h->buffers);
    PyMem_Free(h);
}

static void close_session(PyObject *capsule) {
    free_holder(PyCapsule_GetPointer(capsule, SESSION));
    pg_drop_owner(capsule);
}

static bool fill_holder(holder *h, PyObject *arguments) {
    pg_session_options options = {.size = sizeof options, .is_cancelled = pg_is_interrupted, .context = &h->watch};
    PyObject *capsule;
    unsigned long long seed;
    if (!PyArg_ParseTuple(arguments, "OisKOOO!", &capsule, &options.threads, &options.kernel_set, &seed, &h->array_type,
                          &h->make_array, &PyTuple_Type, &h->outputs))
        return false;
    options.has_seed = true;
    options.seed = seed;
    pg_model *model = pg_model_in(capsule);
    if (!model) return false;
    size_t most = 1;
    for (size_t i = 0; i < model->info.entry_count; i++) {
        const pg_entry_info *entry = &model->entries[i].info;
        if (entry->input_count + entry->output_count > most) most = entry->input_count + entry->output_count;
    }
    h->model = model;
    h->tensors = PyMem_Calloc(most, sizeof *h->tensors);
    h->buffers = PyMem_Calloc(most, sizeof *h->buffers);
    if (!h->tensors || !h->buffers) return PyErr_NoMemory();
    pg_error error;
    const pg_status status = pg_session_open(model, &options, &h->session, &error);
    return !status || pg_raise(status, &error);
}

static PyObject *open_session(PyObject *module, PyObject *arguments) {
    (void)module;
    holder *h = PyMem_Calloc(1, sizeof *h);
    if (!h) return PyErr_NoMemory();
    PyObject *capsule = fill_holder(h, arguments) ? pg_capsule(h, SESSION, close_session, arguments) : NULL;
    if (!capsule) free_holder(h);
    return capsule;
}

/* By the codes of the `struct` module. An array that is swapped or not aligned has a prefix before its code. */
static bool holds_type(const Py_buffer *buffer, pg_type type) {
    const char code = buffer->format[1] ? 0 : buffer->format[0];
    const bool is_signed = code == 'b' || code == 'h' || code == 'i' || code == 'l' || code == 'q';
    switch (type) {
    case PG_TYPE_FLOAT32: return code == 'f';
    case PG_TYPE_FLOAT16: return code == 'e';
    case PG_TYPE_UINT8: return code == 'B';
    case PG_TYPE_BOOL: return code == '?';
    default: return is_signed && buffer->itemsize == 1 << (type - PG_TYPE_INT8);
    }
}

/* Says whether the object is an array that can be read as it is, and if so holds its memory. */
static bool hold_input(const holder *h, PyObject *object, pg_type type, Py_buffer *buffer, pg_tensor *tensor) {
    if ((PyObject *)Py_TYPE(object) != h->array_type) return false;
    if (PyObject_GetBuffer(object, buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)) {
        PyErr_Clear();
        return false;
    }
    if (!holds_type(buffer, type)) {
        PyBuffer_Release(buffer);
        return false;
    }
    *tensor = (pg_tensor){.type = type, .rank = buffer->ndim, .data = buffer->buf, .bytes = (size_t)buffer->len};
    for (int axis = 0; axis < buffer->ndim && axis < PG_MAX_RANK; axis++) tensor->shape[axis] = buffer->shape[axis];
    return true;
}

/* Adds a new array to the results, and holds its memory. */
static bool add_output(const holder *h, PyObject *results, PyObject *name_and_dtype, Py_buffer *buffer,
                       pg_tensor *tensor) {
    PyObject *dtype = name_and_dtype ? PyTuple_GetItem(name_and_dtype, 1) : NULL;
    PyObject *shape = dtype ? PyTuple_New(tensor->rank) : NULL;
    for (int32_t axis = 0; shape && axis < tensor->rank; axis++) {
        PyObject *size = PyLong_FromLongLong(tensor->shape[axis]);
        if (!size || PyTuple_SetItem(shape, axis, size)) Py_CLEAR(shape);
    }
    PyObject *array = shape ? PyObject_CallFunctionObjArgs(h->make_array, shape, dtype, NULL) : NULL;
    const bool is_held = array && !PyDict_SetItem(results, PyTuple_GetItem(name_and_dtype, 0), array) &&
                         !PyObject_GetBuffer(array, buffer, PyBUF_WRITABLE);
    if (is_held) tensor->data = buffer->buf;
    Py_XDECREF(shape);
    Py_XDECREF(array);
    return is_held;
}

static pg_status run_session(holder *h, size_t index, pg_error *error) {
    const pg_entry_info *entry = &h->model->entries[index].info;
    pg_release_gil(&h->watch);
    const pg_status status = pg_session_run(h->session, index, h->tensors, entry->input_count,
                                            h->tensors + entry->input_count, entry->output_count, error);
    pg_retake_gil(&h->watch);
    return status;
}

/* The inputs are held. It counts the outputs that it holds on to `*held`. Outputs whose shapes are known beforehand are
 * written straight into their arrays, and others are copied there. */
static PyObject *run_entry(holder *h, size_t index, size_t *held) {
    const pg_entry_info *entry = &h->model->entries[index].info;
    pg_tensor *outputs = h->tensors + entry->input_count;
    for (size_t i = 0; i < entry->output_count; i++) outputs[i].bytes = 0;
    pg_error error;
    pg_status status = entry->has_sizes_from_data
                           ? run_session(h, index, &error)
                           : pg_session_prepare(h->session, index, h->tensors, entry->input_count, outputs,
                                                entry->output_count, &error);
    if (status) return pg_raise(status, &error);

    PyObject *described = PyTuple_GetItem(h->outputs, (Py_ssize_t)index), *results = described ? PyDict_New() : NULL;
    for (size_t i = 0; results && i < entry->output_count; i++) {
        const void *lent = outputs[i].data;
        if (add_output(h, results, PyTuple_GetItem(described, (Py_ssize_t)i), &h->buffers[*held], &outputs[i])) ++*held;
        else Py_CLEAR(results);
        const size_t bytes = results && entry->has_sizes_from_data ? (size_t)h->buffers[*held - 1].len : 0;
        if (bytes) memcpy(outputs[i].data, lent, bytes);
    }
    if (!results || entry->has_sizes_from_data) return results;
    status = run_session(h, index, &error);
    if (!status) return results;
    Py_DECREF(results);
    return pg_raise(status, &error);
}

static holder *holder_and_entry(PyObject *capsule, PyObject *number, size_t *index) {
    holder *h = PyCapsule_GetPointer(capsule, SESSION);
    *index = h ? PyLong_AsSize_t(number) : 0;
    if (!h || *index < h->model->info.entry_count) return h;
    PyErr_SetString(PyExc_IndexError, "there is no such entry point");
    return NULL;
}

static PyObject *run(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
    (void)module;
    if (count != 3 || !PyTuple_Check(arguments[2]))
        return PyErr_Format(PyExc_TypeError, "give a session, an entry and a tuple");
    size_t index, held = 0;
    holder *h = holder_and_entry(arguments[0], arguments[1], &index);
    if (!h) return NULL;
    const pg_entry *entry = &h->model->entries[index];
    const size_t given = (size_t)PyTuple_Size(arguments[2]);
    if (given != entry->info.input_count) Py_RETURN_NONE;
    while (held < given && hold_input(h, PyTuple_GetItem(arguments[2], (Py_ssize_t)held), entry->inputs[held].type,
                                      &h->buffers[held], &h->tensors[held]))
        held++;
    PyObject *results = held == given ? run_entry(h, index, &held) : Py_NewRef(Py_None);
    while (held) PyBuffer_Release(&h->buffers[--held]);
    return results;
}

static PyObject *prepare(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *capsule, *number;
    size_t index;
    holder *h = PyArg_ParseTuple(arguments, "OO", &capsule, &number) ? holder_and_entry(capsule, number, &index) : NULL;
    if (!h) return NULL;
    const pg_entry *entry = &h->model->entries[index];
    const size_t count = entry->info.input_count;
    for (size_t i = 0; i < count; i++) h->tensors[i] = pg_declared_tensor(&entry->inputs[i]);
    pg_error error;
    const pg_status status =
        pg_session_prepare(h->session, index, h->tensors, count, h->tensors + count, entry->info.output_count, &error);
    return status ? pg_raise(status, &error) : Py_NewRef(Py_None);
}

static PyObject *reset(PyObject *module, PyObject *capsule) {
    (void)module;
    holder *h = PyCapsule_GetPointer(capsule, SESSION);
    if (h) pg_session_reset(h->session);
    return h ? Py_NewRef(Py_None) : NULL;
}

static PyObject *states(PyObject *module, PyObject *capsule) {
    (void)module;
    const holder *h = PyCapsule_GetPointer(capsule, SESSION);
    PyObject *list = h ? PyList_New(0) : NULL;
    for (int32_t i = 0; list && i < h->model->state_count; i++) {
        const pg_value *initial = h->model->states[i].initial;
        const Py_ssize_t bytes = initial->data ? (Py_ssize_t)pg_constant_bytes(initial) : 0;
        pg_append_to(&list, PyBytes_FromStringAndSize(pg_session_state(h->session, i), bytes));
    }
    return list;
}

PyMethodDef pg_session_methods[] = {
    {"open_session", open_session, METH_VARARGS, NULL},
    {"prepare", prepare, METH_VARARGS, NULL},
    {"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL, NULL},
    {"reset", reset, METH_O, NULL},
    {"states", states, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
