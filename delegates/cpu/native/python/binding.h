/* The extension module, through which Python is a client of the library. `_native.pyi` describes its functions.
 *
 * Planning holds the GIL, so a fork never copies a model's lock while it is taken, and a cache that several models
 * share has one writer. Only running lets go of it. */
#ifndef PG_BINDING_H
#define PG_BINDING_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../executor.h"

/* Raises `Failure(status, message)`, unless an exception is set already, and gives NULL. */
PyObject *pg_raise(pg_status, const pg_error *);

/* NULL, with an exception, if the object is no model. */
pg_model *pg_model_in(PyObject *capsule);

/* A capsule that keeps `owner` alive until its destructor calls `pg_drop_owner`. On failure the caller frees. */
PyObject *pg_capsule(void *pointer, const char *name, PyCapsule_Destructor, PyObject *owner);
void pg_drop_owner(PyObject *capsule);

/* A long run takes the GIL back now and then, so that Ctrl-C can end it. */
typedef struct {
    PyThreadState *thread;
    int64_t last_look;
} pg_signal_watch;

void pg_release_gil(pg_signal_watch *);
void pg_retake_gil(pg_signal_watch *);
bool pg_is_interrupted(void *watch);

/* A tensor with no data, of an input whose sizes are fixed. */
static inline pg_tensor pg_declared_tensor(const pg_tensor_info *input) {
    pg_tensor tensor = {.type = input->type, .rank = input->rank};
    memcpy(tensor.shape, input->shape, sizeof tensor.shape);
    return tensor;
}

/* Appends a new reference to a list, or on failure clears the list. Either may be NULL. */
void pg_append_to(PyObject **list, PyObject *item);

extern PyMethodDef pg_session_methods[], pg_plan_methods[], pg_text_methods[];

#endif
