/* The tokenizer and the sampler. */
#include "binding.h"

#include "../text/sampler.h"
#include "../text/tokenizer.h"

typedef struct {
    pg_guard guard;
    pg_region region;
    pg_vocabulary vocabulary;
    PyObject *texts;
    pg_tokens tokens;
} job;

static bool read_vocabulary(const char *data, Py_ssize_t bytes, pg_vocabulary *vocabulary) {
    pg_error error;
    const pg_status status = pg_read_vocabulary((pg_bytes){(const uint8_t *)data, (size_t)bytes}, vocabulary, &error);
    return status ? pg_raise(status, &error) != NULL : true;
}

static pg_bytes bytes_in(job *j, PyObject *text) {
    if (!text || !PyBytes_Check(text)) pg_fail(&j->guard, PG_STATUS_BAD_ARGUMENT, "a text is not given as bytes");
    return (pg_bytes){(const uint8_t *)PyBytes_AsString(text), (size_t)PyBytes_Size(text)};
}

static void tokenize_texts(void *context) {
    job *j = context;
    if (!PyList_Check(j->texts)) {
        pg_tokenize_prompt(&j->guard, &j->region, &j->vocabulary, bytes_in(j, j->texts), &j->tokens);
        return;
    }
    const Py_ssize_t count = PyList_Size(j->texts);
    pg_text_part *parts = PG_NEW(&j->guard, &j->region, count, pg_text_part);
    for (Py_ssize_t i = 0; i < count; i++) parts[i] = (pg_text_part){bytes_in(j, PyList_GetItem(j->texts, i)), i % 2};
    pg_tokenize(&j->guard, &j->region, &j->vocabulary, parts, (size_t)count, &j->tokens);
}

static PyObject *tokenize(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *tables;
    Py_ssize_t bytes;
    job j = {0};
    if (!PyArg_ParseTuple(arguments, "y#O", &tables, &bytes, &j.texts)) return NULL;
    if (!read_vocabulary(tables, bytes, &j.vocabulary)) return NULL;
    pg_error error;
    const pg_status status = pg_attempt(&j.guard, &error, tokenize_texts, &j);
    PyObject *list = status ? pg_raise(status, &error) : PyList_New(0);
    for (size_t i = 0; list && i < j.tokens.count; i++) pg_append_to(&list, PyLong_FromLong(j.tokens.items[i]));
    pg_free_region(&j.region);
    return list;
}

static PyObject *token_text(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *tables;
    Py_ssize_t bytes;
    unsigned int token;
    pg_vocabulary vocabulary;
    if (!PyArg_ParseTuple(arguments, "y#I", &tables, &bytes, &token)) return NULL;
    if (!read_vocabulary(tables, bytes, &vocabulary)) return NULL;
    if (pg_table_has(vocabulary.ends, token)) Py_RETURN_NONE;
    const pg_bytes text = pg_token_text(&vocabulary, token);
    return PyBytes_FromStringAndSize((const char *)text.data, (Py_ssize_t)text.bytes);
}

static PyObject *sample(PyObject *module, PyObject *arguments) {
    (void)module;
    Py_buffer logits;
    pg_generator_options options = {0};
    double uniform;
    if (!PyArg_ParseTuple(arguments, "y*fifd", &logits, &options.temperature, &options.top_k, &options.top_p, &uniform))
        return NULL;
    const int32_t count = (int32_t)((size_t)logits.len / sizeof(float) & INT32_MAX);
    pg_choice *choices = PyMem_Malloc(((size_t)count + 1) * sizeof *choices);
    int32_t token = 0;
    pg_error error;
    pg_status status = pg_check_sampling(&options, &error);
    if (!status && choices) status = pg_sample(logits.buf, count, &options, uniform, choices, &token, &error);
    PyObject *result = status ? pg_raise(status, &error) : choices ? PyLong_FromLong(token) : PyErr_NoMemory();
    PyMem_Free(choices);
    PyBuffer_Release(&logits);
    return result;
}

PyMethodDef pg_text_methods[] = {
    {"tokenize", tokenize, METH_VARARGS, NULL},
    {"token_text", token_text, METH_VARARGS, NULL},
    {"sample", sample, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
