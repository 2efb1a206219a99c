// Repeats a call's one launch without running any Python. replay.py builds this file and writes the recipes.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <ATen/dlpack.h>
#include <stdbool.h>

enum { MOST_TENSORS = 8, MOST_WORDS = 160, MOST_PARAMETERS = 128 };  // replay.py reads the first and the last
enum { OVERRIDE, LEARN, RECIPES, SWITCH, ENABLED_LEVELS, MODES };    // the items of an operator's state

// cuLaunchKernel
typedef int (*Launcher)(void *function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared,
                        void *stream, void **parameters, void **extra);

typedef struct {
    Launcher launcher;
    void *function;
    int64_t programs, threads, shared_bytes;
    // For each tensor, and then for a new result: which parameter takes its address, and the bytes that it spans.
    int64_t places[MOST_TENSORS + 1], spans[MOST_TENSORS + 1];
    int64_t parameters[MOST_PARAMETERS];  // a 32-bit one is read from the low half
} Recipe;

// The words hold all that a plan can depend on, and so are the key of a recipe.
typedef struct {
    int64_t words[MOST_WORDS], addresses[MOST_TENSORS + 1];
    int word_count, tensor_count;
    DLDevice device;
} Description;

static const DLPackExchangeAPI *exchange;
static PyObject *tensor_type, *debug_level, *one, *tallies_name, *ran_name;

static bool add_words(Description *call, const void *words, int count) {
    if (call->word_count + count > MOST_WORDS) return false;
    if (count) memcpy(call->words + call->word_count, words, count * sizeof(int64_t));
    call->word_count += count;
    return true;
}

static bool add_word(Description *call, int64_t word) { return add_words(call, &word, 1); }

static int64_t address_of(const DLTensor *tensor) { return (intptr_t)tensor->data + tensor->byte_offset; }

static bool describe_tensor(Description *call, PyObject *object) {
    DLTensor tensor;
    if (call->tensor_count == MOST_TENSORS || exchange->dltensor_from_py_object_no_sync(object, &tensor)) return false;
    int64_t address = call->addresses[call->tensor_count++] = address_of(&tensor);
    call->device = tensor.device;
    int64_t dtype = tensor.dtype.lanes << 16 | tensor.dtype.code << 8 | tensor.dtype.bits;
    int64_t words[] = {0, tensor.device.device_type, tensor.device.device_id, dtype, address & 15, tensor.ndim};
    return add_words(call, words, 6) && add_words(call, tensor.shape, tensor.ndim) &&
           add_words(call, tensor.strides, tensor.ndim);
}

// False if the argument has no description. An exception may then be set.
static bool describe(Description *call, PyObject *item) {
    if (PyObject_TypeCheck(item, (PyTypeObject *)tensor_type)) return describe_tensor(call, item);
    if (!add_word(call, (intptr_t)Py_TYPE(item))) return false;
    if (PyLong_Check(item)) return add_word(call, PyLong_AsLongLong(item)) && !PyErr_Occurred();
    if (PyFloat_Check(item)) return add_words(call, &(double){PyFloat_AS_DOUBLE(item)}, 1);
    if (!PyList_Check(item)) return item == Py_None;
    bool fits = add_word(call, PyList_GET_SIZE(item));
    for (Py_ssize_t k = 0; fits && k < PyList_GET_SIZE(item); k++) fits = describe(call, PyList_GET_ITEM(item, k));
    return fits;
}

// NULL, with no exception set, if the call has no key.
static PyObject *key_of(Description *call, PyObject *modes, PyObject *const *args, Py_ssize_t count) {
    bool fits = true;
    call->word_count = call->tensor_count = 0;
    for (Py_ssize_t k = 0; fits && k < PyTuple_GET_SIZE(modes); k++) {
        PyObject *mode = PyObject_CallNoArgs(PyTuple_GET_ITEM(modes, k));
        fits = mode && describe(call, mode);
        Py_XDECREF(mode);
    }
    for (Py_ssize_t k = 0; fits && k < count; k++) fits = describe(call, args[k]);
    PyObject *key = fits ? PyBytes_FromStringAndSize((char *)call->words, call->word_count * sizeof(int64_t)) : NULL;
    if (!key) PyErr_Clear();
    return key;
}

static bool target_overlaps(const Description *call, const Recipe *recipe) {
    for (int k = 1; k < call->tensor_count; k++) {
        int64_t distance = call->addresses[k] - call->addresses[0];
        if (-recipe->spans[k] < distance && distance < recipe->spans[0]) return true;
    }
    return false;
}

static bool launch(const Description *call, const Recipe *recipe) {
    void *stream, *parameters[MOST_PARAMETERS];
    int error;
    if (exchange->current_work_stream(call->device.device_type, call->device.device_id, &stream)) return false;
    for (int k = 0; k < MOST_PARAMETERS; k++) parameters[k] = (void *)&recipe->parameters[k];
    for (int k = 0; k < call->tensor_count; k++) parameters[recipe->places[k]] = (void *)&call->addresses[k];
    Py_BEGIN_ALLOW_THREADS  // a full queue makes the driver wait
    error = recipe->launcher(recipe->function, recipe->programs, 1, 1, recipe->threads, 1, 1, recipe->shared_bytes,
                             stream, parameters, NULL);
    Py_END_ALLOW_THREADS
    return !error;
}

// NULL if nothing was launched. With no exception set, Python is to run the call, and give any error its usual words.
static PyObject *follow(Description *call, PyObject *allocate, const Recipe *recipe, PyObject *target) {
    if (allocate == Py_None) return !target_overlaps(call, recipe) && launch(call, recipe) ? Py_NewRef(target) : NULL;
    DLTensor tensor;
    PyObject *result = PyObject_CallNoArgs(allocate);
    if (result && !exchange->dltensor_from_py_object_no_sync(result, &tensor)) {
        call->addresses[call->tensor_count++] = address_of(&tensor);
        if (launch(call, recipe)) return result;
    }
    Py_XDECREF(result);
    return NULL;
}

static bool count_in(PyObject *tallies) {
    bool counted = true;
    for (Py_ssize_t k = 0; counted && k < PyTuple_GET_SIZE(tallies); k++) {
        PyObject *tally = PyTuple_GET_ITEM(tallies, k), *before = PyObject_GetAttr(tally, ran_name);
        PyObject *after = before ? PyNumber_Add(before, one) : NULL;
        counted = after && !PyObject_SetAttr(tally, ran_name, after);
        Py_XDECREF(before);
        Py_XDECREF(after);
    }
    return counted;
}

// Takes an operator's state, and then its arguments. A key maps to (allocate, recipe), or to False if it has none.
static PyObject *run(PyObject *module, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
    PyObject **state = &PyTuple_GET_ITEM(args[0], 0), *key = NULL, *result = NULL;
    PyObject *tallies = PyObject_GetAttr(state[SWITCH], tallies_name);
    if (!tallies) return NULL;
    Description call;
    args++, count--;
    bool is_silent = PyDict_GetItem(state[ENABLED_LEVELS], debug_level) == Py_False;
    if (is_silent && PyTuple_GET_SIZE(tallies) && !(keywords && PyTuple_GET_SIZE(keywords)))
        key = key_of(&call, state[MODES], args, count);

    PyObject *known = Py_XNewRef(key ? PyDict_GetItem(state[RECIPES], key) : Py_False);
    if (known && PyTuple_Check(known)) {
        const Recipe *recipe = (Recipe *)PyBytes_AS_STRING(PyTuple_GET_ITEM(known, 1));
        result = follow(&call, PyTuple_GET_ITEM(known, 0), recipe, args[0]);
        if (result && !count_in(tallies)) Py_CLEAR(result);
    } else if (known != Py_False) {
        PyObject *learn = PyMethod_New(state[LEARN], key);
        result = learn ? PyObject_Vectorcall(learn, args, count, NULL) : NULL;
        Py_XDECREF(learn);
    }
    if (!result && !PyErr_Occurred()) result = PyObject_Vectorcall(state[OVERRIDE], args, count, keywords);
    Py_XDECREF(known);
    Py_XDECREF(key);
    Py_DECREF(tallies);
    return result;
}

static PyMethodDef functions[] = {{"run", (PyCFunction)(void (*)(void))run, METH_FASTCALL | METH_KEYWORDS, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "flag_gems_replay", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit_flag_gems_replay(void) {
    PyObject *torch = PyImport_ImportModule("torch");
    tensor_type = torch ? PyObject_GetAttrString(torch, "Tensor") : NULL;
    PyObject *capsule = tensor_type ? PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__") : NULL;
    exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    Py_XDECREF(torch);
    if (!exchange) return NULL;
    if (exchange->header.version.major != DLPACK_MAJOR_VERSION || !exchange->dltensor_from_py_object_no_sync)
        return PyErr_Format(PyExc_ImportError, "PyTorch's DLPack interface is not the one that this was built for");

    debug_level = PyLong_FromLong(10), one = PyLong_FromLong(1);
    tallies_name = PyUnicode_InternFromString("tallies"), ran_name = PyUnicode_InternFromString("ran");
    PyObject *module = tallies_name && ran_name ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddIntMacro(module, MOST_TENSORS) || PyModule_AddIntMacro(module, MOST_PARAMETERS)))
        Py_CLEAR(module);
    return module;
}
