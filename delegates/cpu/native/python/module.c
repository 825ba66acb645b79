/* The module itself, and models. */
#include "binding.h"

#include <time.h>

#define MODEL "pocketgraph.model"
#define CACHE "pocketgraph.cache"
#define NANOSECONDS_BETWEEN_LOOKS 200000000

static PyObject *failure;

PyObject *pg_raise(pg_status status, const pg_error *error) {
    PyObject *arguments = PyErr_Occurred() ? NULL : Py_BuildValue("is", (int)status, error->message);
    if (arguments) PyErr_SetObject(failure, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

PyObject *pg_capsule(void *pointer, const char *name, PyCapsule_Destructor destructor, PyObject *owner) {
    PyObject *capsule = PyCapsule_New(pointer, name, destructor);
    if (capsule) PyCapsule_SetContext(capsule, Py_NewRef(owner));
    return capsule;
}

void pg_drop_owner(PyObject *capsule) { Py_DECREF((PyObject *)PyCapsule_GetContext(capsule)); }

void pg_append_to(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item))) Py_CLEAR(*list);
    Py_XDECREF(item);
}

void pg_release_gil(pg_signal_watch *watch) { *watch = (pg_signal_watch){PyEval_SaveThread(), 0}; }
void pg_retake_gil(pg_signal_watch *watch) { PyEval_RestoreThread(watch->thread); }

/* It is read before every call. The exact clock would take a twentieth of a tiny model's time. */
static int64_t rough_nanoseconds(void) {
#ifdef CLOCK_MONOTONIC_COARSE
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
#else
    return pg_nanoseconds();
#endif
}

bool pg_is_interrupted(void *context) {
    pg_signal_watch *watch = context;
    const int64_t now = rough_nanoseconds();
    if (!watch->last_look) watch->last_look = now;
    if (now - watch->last_look < NANOSECONDS_BETWEEN_LOOKS) return false;
    pg_retake_gil(watch);
    const bool has_raised = PyErr_CheckSignals();
    pg_release_gil(watch);
    return has_raised;
}

/* ---- Models ---- */

pg_model *pg_model_in(PyObject *capsule) { return PyCapsule_GetPointer(capsule, MODEL); }

static void close_model(PyObject *capsule) {
    pg_model_close(pg_model_in(capsule));
    pg_drop_owner(capsule);
}

static PyObject *wrap_model(pg_model *model, PyObject *owner) {
    PyObject *capsule = pg_capsule(model, MODEL, close_model, owner);
    if (!capsule) pg_model_close(model);
    return capsule;
}

/* A memoryview pins its memory for as long as it lives. */
static bool read_view(PyObject *view, pg_loan *loan) {
    Py_buffer buffer;
    if (!PyMemoryView_Check(view)) return PyErr_Format(PyExc_TypeError, "memory is lent as a memoryview");
    if (PyObject_GetBuffer(view, &buffer, PyBUF_SIMPLE)) return false;
    *loan = (pg_loan){buffer.buf ? buffer.buf : "", buffer.len, NULL};
    PyBuffer_Release(&buffer);
    return true;
}

static PyObject *open_file(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *view;
    int checksum, is_mapped;
    long long tensor_bytes, trips;
    pg_loan file;
    if (!PyArg_ParseTuple(arguments, "Opp(LL)", &view, &checksum, &is_mapped, &tensor_bytes, &trips)) return NULL;
    if (!read_view(view, &file)) return NULL;
    const pg_model_options options = {sizeof options, !checksum, tensor_bytes, trips};
    pg_model *model;
    pg_error error;
    PyThreadState *thread = PyEval_SaveThread();
    const pg_status status = pg_model_open_memory(file.data, (size_t)file.bytes, &options, &model, &error);
    PyEval_RestoreThread(thread);
    if (status) return pg_raise(status, &error);
    model->is_mapped = is_mapped;
    return wrap_model(model, view);
}

static bool read_loans(PyObject *views, PyObject *caches, pg_loan *loans) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(views); i++) {
        PyObject *cache = PyTuple_GetItem(caches, i);
        if (!cache || !read_view(PyTuple_GetItem(views, i), &loans[i])) return false;
        if (cache != Py_None && !(loans[i].cache = PyCapsule_GetPointer(cache, CACHE))) return false;
    }
    return true;
}

static PyObject *open_parts(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *view, *views, *caches;
    long long tensor_bytes, trips;
    pg_loan flatbuffer;
    if (!PyArg_ParseTuple(arguments, "OO!O!(LL)", &view, &PyTuple_Type, &views, &PyTuple_Type, &caches, &tensor_bytes,
                          &trips))
        return NULL;
    pg_loan *loans = PyMem_Calloc((size_t)PyTuple_Size(views) + 1, sizeof *loans);
    if (!loans) return PyErr_NoMemory();
    PyObject *result = NULL;
    if (read_view(view, &flatbuffer) && read_loans(views, caches, loans)) {
        pg_source source = {flatbuffer.data, NULL, flatbuffer.bytes, 0, loans, PyTuple_Size(views)};
        for (int64_t i = 0; i < source.loan_count; i++) source.segment_bytes += loans[i].bytes;
        const pg_model_options options = {sizeof options, true, tensor_bytes, trips};
        pg_model *model;
        pg_error error;
        const pg_status status = pg_model_open_source(&source, &options, &model, &error);
        result = status ? pg_raise(status, &error) : wrap_model(model, arguments);
    }
    PyMem_Free(loans);
    return result;
}

static void free_cache(PyObject *capsule) {
    pg_cache *cache = PyCapsule_GetPointer(capsule, CACHE);
    pg_free_cache(cache);
    PyMem_Free(cache);
}

static PyObject *new_cache(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    pg_cache *cache = PyMem_Calloc(1, sizeof *cache);
    PyObject *capsule = cache ? PyCapsule_New(cache, CACHE, free_cache) : PyErr_NoMemory();
    if (!capsule) PyMem_Free(cache);
    return capsule;
}

static PyObject *describe_tensors(const pg_tensor_info *tensors, size_t count) {
    PyObject *list = PyList_New(0);
    for (const pg_tensor_info *x = tensors; list && x < tensors + count; x++) {
        PyObject *shape = PyList_New(0);
        for (int32_t axis = 0; shape && axis < x->rank; axis++) {
            const char *name = x->size_names[axis];
            pg_append_to(&shape, name ? PyUnicode_FromString(name) : PyLong_FromLongLong(x->shape[axis]));
        }
        pg_append_to(&list, Py_BuildValue("sNsfi", x->name, shape, pg_type_name(x->type), x->scale, x->zero_point));
    }
    return list;
}

static PyObject *describe(PyObject *module, PyObject *capsule) {
    (void)module;
    const pg_model *model = pg_model_in(capsule);
    PyObject *entries = model ? PyList_New(0) : NULL;
    for (size_t i = 0; entries && i < model->info.entry_count; i++) {
        const pg_entry *entry = &model->entries[i];
        PyObject *inputs = describe_tensors(entry->inputs, entry->info.input_count);
        PyObject *outputs = inputs ? describe_tensors(entry->outputs, entry->info.output_count) : NULL;
        pg_append_to(&entries, Py_BuildValue("sNN", entry->info.name, inputs, outputs));
    }
    PyObject *labels = entries ? PyList_New(0) : NULL;
    for (size_t i = 0; labels && i < model->info.label_count; i++)
        pg_append_to(&labels, PyUnicode_FromString(model->info.labels[i]));
    return Py_BuildValue("NNs", entries, labels, labels ? model->info.planned_for : "");
}

static PyObject *attachments(PyObject *module, PyObject *capsule) {
    (void)module;
    const pg_model *model = pg_model_in(capsule);
    PyObject *list = model ? PyList_New(0) : NULL;
    const pg_attachment *found;
    for (size_t i = 0; list && (found = pg_model_attachment(model, i)); i++)
        pg_append_to(&list,
                     Py_BuildValue("yy#", found->name, found->bytes ? found->data : "", (Py_ssize_t)found->bytes));
    return list;
}

/* ---- What this build has ---- */

static PyObject *usable_sets(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    const pg_kernel_set *sets[PG_MOST_USABLE_SETS];
    PyObject *names = PyList_New(0);
    for (int i = 0, count = pg_usable_sets(sets); i < count; i++)
        pg_append_to(&names, PyUnicode_FromString(sets[i]->name));
    return names;
}

static PyObject *known_sets(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyList_New(0);
    for (int i = 0; pg_known_set(i); i++) pg_append_to(&names, PyUnicode_FromString(pg_known_set(i)->name));
    return names;
}

static PyObject *ops(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    PyObject *names = PyList_New(0);
    for (int i = 0; pg_op_name(i); i++) pg_append_to(&names, PyUnicode_FromString(pg_op_name(i)));
    return names;
}

static PyMethodDef methods[] = {
    {"open_file", open_file, METH_VARARGS, NULL},
    {"open_parts", open_parts, METH_VARARGS, NULL},
    {"new_cache", new_cache, METH_NOARGS, NULL},
    {"describe", describe, METH_O, NULL},
    {"attachments", attachments, METH_O, NULL},
    {"usable_sets", usable_sets, METH_NOARGS, NULL},
    {"known_sets", known_sets, METH_NOARGS, NULL},
    {"ops", ops, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    failure = module ? PyErr_NewException("_native.Failure", NULL, NULL) : NULL;
    if (!failure || PyModule_AddObjectRef(module, "Failure", failure) ||
        PyModule_AddFunctions(module, pg_session_methods) || PyModule_AddFunctions(module, pg_plan_methods) ||
        PyModule_AddFunctions(module, pg_text_methods))
        Py_CLEAR(module);
    return module;
}
