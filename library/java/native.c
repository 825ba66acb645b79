/* The native methods of pocketgraph/Native.java, which says how text and tensors cross. Locks and lifetimes are the
 * Java classes' job. After any JNI call that fails, an exception is pending, and a method returns at once. */
#include <jni.h>
#include <pocketgraph.h>
#include <stdlib.h>
#include <string.h>

#define NATIVE(type, name) JNIEXPORT type JNICALL Java_pocketgraph_Native_##name

static void *pointer(jlong handle) { return (void *)(intptr_t)handle; }

/* ---- Text and errors ---- */

static jbyteArray new_bytes(JNIEnv *env, const void *data, size_t count) {
    jbyteArray bytes = (*env)->NewByteArray(env, (jsize)count);
    if (bytes && count) (*env)->SetByteArrayRegion(env, bytes, 0, (jsize)count, data);
    return bytes;
}

static jbyteArray new_text(JNIEnv *env, const char *text) { return new_bytes(env, text, strlen(text)); }

static jobjectArray new_array(JNIEnv *env, const char *element_class, size_t count) {
    jclass found = (*env)->FindClass(env, element_class);
    return found ? (*env)->NewObjectArray(env, (jsize)count, found, NULL) : NULL;
}

/* It lets go of the element, as a method may hold only so many references. */
static bool set_element(JNIEnv *env, jobjectArray array, size_t index, jobject element) {
    if (!element) return false;
    (*env)->SetObjectArrayElement(env, array, (jsize)index, element);
    (*env)->DeleteLocalRef(env, element);
    return true;
}

/* NULL becomes null. */
static jobjectArray new_texts(JNIEnv *env, const char *const *texts, size_t count) {
    jobjectArray array = new_array(env, "[B", count);
    for (size_t i = 0; array && i < count; i++)
        if (texts[i] && !set_element(env, array, i, new_text(env, texts[i]))) return NULL;
    return array;
}

/* Throws unless the status is PG_STATUS_OK. An exception that is already pending stands. */
static bool check(JNIEnv *env, jclass native, pg_status status, const char *message) {
    if (!status || (*env)->ExceptionCheck(env)) return !status;
    jmethodID fail = (*env)->GetStaticMethodID(env, native, "fail", "(I[B)V");
    jbyteArray text = fail ? new_text(env, message) : NULL;
    if (text) (*env)->CallStaticVoidMethod(env, native, fail, (jint)status, text);
    return false;
}

/* ---- Tensors ---- */

static jlongArray new_longs(JNIEnv *env, const int64_t *numbers, int32_t count) {
    jlong copy[1 + PG_MAX_RANK];
    for (int32_t i = 0; i < count; i++) copy[i] = numbers[i];
    jlongArray array = (*env)->NewLongArray(env, count);
    if (array) (*env)->SetLongArrayRegion(env, array, 0, count, copy);
    return array;
}

static jlongArray new_layout(JNIEnv *env, const pg_tensor *tensor) {
    int64_t layout[1 + PG_MAX_RANK] = {tensor->type};
    memcpy(layout + 1, tensor->shape, (size_t)tensor->rank * sizeof *layout);
    return new_longs(env, layout, 1 + tensor->rank);
}

static void read_layout(JNIEnv *env, jlongArray array, pg_tensor *tensor) {
    jlong layout[1 + PG_MAX_RANK];
    tensor->rank = (*env)->GetArrayLength(env, array) - 1;
    (*env)->GetLongArrayRegion(env, array, 0, 1 + tensor->rank, layout);
    tensor->type = (pg_type)layout[0];
    for (int32_t axis = 0; axis < tensor->rank; axis++) tensor->shape[axis] = layout[1 + axis];
}

static void read_buffer(JNIEnv *env, jobject buffer, pg_tensor *tensor) {
    tensor->data = (*env)->GetDirectBufferAddress(env, buffer);
    tensor->bytes = (size_t)(*env)->GetDirectBufferCapacity(env, buffer);
}

/* The inputs, and after them the outputs, in one block that the caller frees. `buffers` is for both, or NULL. */
static pg_tensor *read_tensors(JNIEnv *env, jclass native, jobjectArray layouts, jobjectArray buffers, jsize count) {
    pg_tensor *tensors = calloc((size_t)count + 1, sizeof *tensors);
    if (!check(env, native, tensors ? PG_STATUS_OK : PG_STATUS_OUT_OF_MEMORY, "there is no memory for the call"))
        return NULL;
    for (jsize i = 0, input_count = (*env)->GetArrayLength(env, layouts); i < input_count; i++) {
        jlongArray layout = (*env)->GetObjectArrayElement(env, layouts, i);
        read_layout(env, layout, &tensors[i]);
        (*env)->DeleteLocalRef(env, layout);
    }
    for (jsize i = 0; buffers && i < count; i++) {
        jobject buffer = (*env)->GetObjectArrayElement(env, buffers, i);
        if (buffer) read_buffer(env, buffer, &tensors[i]);
        (*env)->DeleteLocalRef(env, buffer);
    }
    return tensors;
}

/* ---- Models ---- */

NATIVE(jlong, openPath)(JNIEnv *env, jclass native, jbyteArray path, jboolean skip_checksum, jlong max_tensor_bytes,
                        jlong max_loop_trips) {
    const pg_model_options options = {sizeof options, skip_checksum, max_tensor_bytes, max_loop_trips};
    jbyte *text = (*env)->GetByteArrayElements(env, path, NULL);
    if (!text) return 0;
    pg_model *model;
    pg_error error;
    const pg_status status = pg_model_open((const char *)text, &options, &model, &error);
    (*env)->ReleaseByteArrayElements(env, path, text, JNI_ABORT);
    return check(env, native, status, error.message) ? (intptr_t)model : 0;
}

NATIVE(jlong, openDescriptor)(JNIEnv *env, jclass native, jint descriptor, jlong offset, jlong length,
                              jboolean skip_checksum, jlong max_tensor_bytes, jlong max_loop_trips) {
    const pg_model_options options = {sizeof options, skip_checksum, max_tensor_bytes, max_loop_trips};
    pg_model *model;
    pg_error error;
    const pg_status status = pg_model_open_descriptor(descriptor, offset, length, &options, &model, &error);
    return check(env, native, status, error.message) ? (intptr_t)model : 0;
}

NATIVE(jlong, openMemory)(JNIEnv *env, jclass native, jobject buffer, jboolean skip_checksum, jlong max_tensor_bytes,
                          jlong max_loop_trips) {
    const pg_model_options options = {sizeof options, skip_checksum, max_tensor_bytes, max_loop_trips};
    const void *data = (*env)->GetDirectBufferAddress(env, buffer);
    const size_t bytes = (size_t)(*env)->GetDirectBufferCapacity(env, buffer);
    pg_model *model;
    pg_error error;
    const pg_status status = pg_model_open_memory(data, bytes, &options, &model, &error);
    return check(env, native, status, error.message) ? (intptr_t)model : 0;
}

NATIVE(void, closeModel)(JNIEnv *env, jclass native, jlong model) { pg_model_close(pointer(model)); }

NATIVE(jbyteArray, plannedFor)(JNIEnv *env, jclass native, jlong model) {
    return new_text(env, pg_model_describe(pointer(model))->planned_for);
}

NATIVE(jobjectArray, labels)(JNIEnv *env, jclass native, jlong model) {
    const pg_model_info *info = pg_model_describe(pointer(model));
    return new_texts(env, info->labels, info->label_count);
}

NATIVE(jbyteArray, entryName)(JNIEnv *env, jclass native, jlong model, jint entry) {
    const pg_entry_info *info = pg_model_entry(pointer(model), (size_t)entry);
    return info ? new_text(env, info->name) : NULL;
}

NATIVE(jboolean, hasSizesFromData)(JNIEnv *env, jclass native, jlong model, jint entry) {
    return pg_model_entry(pointer(model), (size_t)entry)->has_sizes_from_data;
}

NATIVE(jobject, tensorInfo)(JNIEnv *env, jclass native, jlong model, jint entry, jboolean is_output, jint index) {
    const pg_tensor_info *info = (is_output ? pg_model_output : pg_model_input)(pointer(model), entry, index);
    if (!info) return NULL;
    const char *signature = "([BI[J[[B[J[JFI)Lpocketgraph/TensorInfo;";
    jmethodID make = (*env)->GetStaticMethodID(env, native, "newTensorInfo", signature);
    jbyteArray name = make ? new_text(env, info->name) : NULL;
    jlongArray shape = name ? new_longs(env, info->shape, info->rank) : NULL;
    jobjectArray size_names = shape ? new_texts(env, info->size_names, (size_t)info->rank) : NULL;
    jlongArray least = size_names ? new_longs(env, info->least, info->rank) : NULL;
    jlongArray most = least ? new_longs(env, info->most, info->rank) : NULL;
    if (!most) return NULL;
    return (*env)->CallStaticObjectMethod(env, native, make, name, (jint)info->type, shape, size_names, least, most,
                                          info->scale, (jint)info->zero_point);
}

NATIVE(jbyteArray, attachmentName)(JNIEnv *env, jclass native, jlong model, jint index) {
    const pg_attachment *attachment = pg_model_attachment(pointer(model), (size_t)index);
    return attachment ? new_text(env, attachment->name) : NULL;
}

NATIVE(jbyteArray, attachment)(JNIEnv *env, jclass native, jlong model, jint index) {
    const pg_attachment *attachment = pg_model_attachment(pointer(model), (size_t)index);
    const pg_status status = attachment->bytes > INT32_MAX ? PG_STATUS_OVER_LIMIT : PG_STATUS_OK;
    if (!check(env, native, status, "the attachment has over 2 GiB, which no Java array holds")) return NULL;
    return new_bytes(env, attachment->data, attachment->bytes);
}

NATIVE(jlongArray, preprocess)(JNIEnv *env, jclass native, jlong model, jint entry, jint input, jobject pixels,
                               jint width, jint height, jint pixel_bytes, jint row_bytes, jobject buffer) {
    const pg_picture picture = {(*env)->GetDirectBufferAddress(env, pixels), width, height, pixel_bytes, row_bytes};
    pg_tensor tensor = {0};
    if (buffer) read_buffer(env, buffer, &tensor);
    pg_error error;
    const pg_status status = pg_model_preprocess(pointer(model), entry, input, &picture, &tensor, &error);
    return check(env, native, status, error.message) ? new_layout(env, &tensor) : NULL;
}

/* ---- Sessions ---- */

/* The library asks about cancellation on the thread that runs, so `run` leaves here what it takes to ask Java. */
typedef struct java_session {
    pg_session *session;
    JNIEnv *env;
    jobject should_stop;
    jmethodID get_as_boolean;
} java_session;

static bool is_cancelled(void *context) {
    const java_session *self = context;
    JNIEnv *env = self->env;
    if (!env) return false;
    if ((*env)->ExceptionCheck(env)) return true;
    const jboolean answer = (*env)->CallBooleanMethod(env, self->should_stop, self->get_as_boolean);
    return (*env)->ExceptionCheck(env) || answer;
}

NATIVE(jlong, openSession)(JNIEnv *env, jclass native, jlong model, jint threads, jboolean prefer_memory,
                           jbyteArray kernel_set, jlong seed) {
    jbyte *name = kernel_set ? (*env)->GetByteArrayElements(env, kernel_set, NULL) : NULL;
    if (kernel_set && !name) return 0;
    java_session *self = calloc(1, sizeof *self);
    const pg_session_options options = {sizeof options, threads, prefer_memory, (const char *)name,
                                        is_cancelled,   self,    seed >= 0,     (uint64_t)seed};
    pg_error error = {"there is no memory for a session"};
    pg_status status = PG_STATUS_OUT_OF_MEMORY;
    if (self) status = pg_session_open(pointer(model), &options, &self->session, &error);
    if (name) (*env)->ReleaseByteArrayElements(env, kernel_set, name, JNI_ABORT);
    if (check(env, native, status, error.message)) return (intptr_t)self;
    free(self);
    return 0;
}

NATIVE(void, closeSession)(JNIEnv *env, jclass native, jlong session) {
    java_session *self = pointer(session);
    pg_session_close(self->session);
    free(self);
}

NATIVE(jbyteArray, kernelSet)(JNIEnv *env, jclass native, jlong session) {
    const java_session *self = pointer(session);
    return new_text(env, pg_session_kernel_set(self->session));
}

NATIVE(jobjectArray, prepare)(JNIEnv *env, jclass native, jlong session, jint entry, jobjectArray input_layouts,
                              jint output_count) {
    const java_session *self = pointer(session);
    const jsize input_count = (*env)->GetArrayLength(env, input_layouts);
    pg_tensor *inputs = read_tensors(env, native, input_layouts, NULL, input_count + output_count);
    if (!inputs) return NULL;
    pg_tensor *outputs = inputs + input_count;
    pg_error error;
    const pg_status status =
        pg_session_prepare(self->session, entry, inputs, input_count, outputs, output_count, &error);
    jobjectArray layouts = check(env, native, status, error.message) ? new_array(env, "[J", output_count) : NULL;
    for (jint i = 0; layouts && i < output_count; i++)
        if (!set_element(env, layouts, i, new_layout(env, &outputs[i]))) layouts = NULL;
    free(inputs);
    return layouts;
}

/* Copies an output that the session has lent into a new tensor. */
static bool add_output(JNIEnv *env, jclass native, jobject made, const pg_tensor *lent) {
    jmethodID add = (*env)->GetStaticMethodID(env, native, "addOutput", "(Ljava/util/List;[J)Ljava/nio/ByteBuffer;");
    jlongArray layout = add ? new_layout(env, lent) : NULL;
    jobject buffer = layout ? (*env)->CallStaticObjectMethod(env, native, add, made, layout) : NULL;
    if ((*env)->ExceptionCheck(env)) return false;
    pg_tensor copy = {0};
    read_buffer(env, buffer, &copy);
    if (copy.bytes) memcpy(copy.data, lent->data, copy.bytes);
    (*env)->DeleteLocalRef(env, layout);
    (*env)->DeleteLocalRef(env, buffer);
    return true;
}

NATIVE(void, run)(JNIEnv *env, jclass native, jlong session, jint entry, jobjectArray input_layouts,
                  jobjectArray buffers, jobject made, jobject should_stop) {
    java_session *self = pointer(session);
    jclass supplier = (*env)->GetObjectClass(env, should_stop);
    jmethodID get_as_boolean = (*env)->GetMethodID(env, supplier, "getAsBoolean", "()Z");
    if (!get_as_boolean) return;
    const jsize input_count = (*env)->GetArrayLength(env, input_layouts), count = (*env)->GetArrayLength(env, buffers);
    pg_tensor *tensors = read_tensors(env, native, input_layouts, buffers, count);
    if (!tensors) return;
    *self = (java_session){self->session, env, should_stop, get_as_boolean};
    pg_error error;
    const pg_status status =
        pg_session_run(self->session, entry, tensors, input_count, tensors + input_count, count - input_count, &error);
    self->env = NULL;
    bool is_well = check(env, native, status, error.message);
    for (jsize i = input_count; is_well && i < count; i++) {
        jobject buffer = (*env)->GetObjectArrayElement(env, buffers, i);
        if (buffer) (*env)->DeleteLocalRef(env, buffer);
        else is_well = add_output(env, native, made, &tensors[i]);
    }
    free(tensors);
}

NATIVE(void, reset)(JNIEnv *env, jclass native, jlong session) {
    const java_session *self = pointer(session);
    pg_session_reset(self->session);
}

/* ---- Generators ---- */

typedef struct {
    pg_generator *generator;
    java_session caller; /* Only for `is_cancelled`. */
} java_generator;

/* Until `caller.env` is cleared. NULL if an exception is pending. */
static java_generator *enter(JNIEnv *env, jlong generator, jobject should_stop) {
    java_generator *self = pointer(generator);
    jmethodID get_as_boolean =
        (*env)->GetMethodID(env, (*env)->GetObjectClass(env, should_stop), "getAsBoolean", "()Z");
    if (!get_as_boolean) return NULL;
    self->caller = (java_session){.env = env, .should_stop = should_stop, .get_as_boolean = get_as_boolean};
    return self;
}

NATIVE(jlong, openGenerator)(JNIEnv *env, jclass native, jlong model, jint threads, jfloat temperature, jint top_k,
                             jfloat top_p, jlong seed, jbyteArray system) {
    jbyte *text = system ? (*env)->GetByteArrayElements(env, system, NULL) : NULL;
    if (system && !text) return 0;
    java_generator *self = calloc(1, sizeof *self);
    pg_error error = {"there is no memory for a generator"};
    pg_status status = PG_STATUS_OUT_OF_MEMORY;
    if (self) {
        const pg_session_options session = {
            .size = sizeof session, .threads = threads, .is_cancelled = is_cancelled, .context = &self->caller};
        const pg_generator_options options = {sizeof options, temperature, top_k, top_p, seed, (const char *)text};
        status = pg_generator_open(pointer(model), &session, &options, &self->generator, &error);
    }
    if (text) (*env)->ReleaseByteArrayElements(env, system, text, JNI_ABORT);
    if (check(env, native, status, error.message)) return (intptr_t)self;
    free(self);
    return 0;
}

NATIVE(void, closeGenerator)(JNIEnv *env, jclass native, jlong generator) {
    java_generator *self = pointer(generator);
    pg_generator_close(self->generator);
    free(self);
}

NATIVE(void, prompt)(JNIEnv *env, jclass native, jlong generator, jbyteArray prompt, jboolean is_turn,
                     jobject should_stop) {
    java_generator *self = enter(env, generator, should_stop);
    jbyte *text = self ? (*env)->GetByteArrayElements(env, prompt, NULL) : NULL;
    if (!text) return;
    pg_error error;
    const pg_status status =
        (is_turn ? pg_generator_chat : pg_generator_complete)(self->generator, (const char *)text, &error);
    self->caller.env = NULL;
    (*env)->ReleaseByteArrayElements(env, prompt, text, JNI_ABORT);
    check(env, native, status, error.message);
}

NATIVE(jbyteArray, nextPiece)(JNIEnv *env, jclass native, jlong generator, jobject should_stop) {
    java_generator *self = enter(env, generator, should_stop);
    if (!self) return NULL;
    const char *piece;
    pg_error error;
    const pg_status status = pg_generator_next(self->generator, &piece, &error);
    self->caller.env = NULL;
    return check(env, native, status, error.message) && piece ? new_text(env, piece) : NULL;
}

NATIVE(void, resetGenerator)(JNIEnv *env, jclass native, jlong generator) {
    const java_generator *self = pointer(generator);
    pg_generator_reset(self->generator);
}
