// `find_in_python` of proxy.py, step for step, in a third of its time. It decides nothing: it
// looks for an `Entry` that fits the call, and hands anything else to `miss`.
//
// It declares the little that it needs of Python's stable ABI and of DLPack, and looks into no
// object. So it builds with no header of Python's or torch's, and one binary serves all.

#include <stddef.h>
#include <stdint.h>

typedef struct PyObject PyObject;
typedef struct {
    const char *name;
    PyObject *(*function)(PyObject *, PyObject *const *, ptrdiff_t);
    int flags;
    const char *doc;
} PyMethodDef;
enum { METH_FASTCALL = 0x80, Py_EQ = 2, IS_LIST_OR_TUPLE = 1 << 25 | 1 << 26 };

extern PyObject _Py_NoneStruct, _Py_TrueStruct, *PyExc_KeyError;
#define None (&_Py_NoneStruct)
#define True (&_Py_TrueStruct)
void Py_IncRef(PyObject *), Py_DecRef(PyObject *), PyErr_Clear(void);
void *PyCapsule_GetPointer(PyObject *, const char *);
int PyErr_ExceptionMatches(PyObject *), PyErr_BadArgument(void);
int PyObject_RichCompareBool(PyObject *, PyObject *, int);
long PyLong_AsLong(PyObject *);
unsigned long PyType_GetFlags(PyObject *);
ptrdiff_t PyTuple_Size(PyObject *), PySequence_Size(PyObject *);
PyObject *PyTuple_GetItem(PyObject *, ptrdiff_t);  // the only one whose result is borrowed
PyObject *PySequence_GetItem(PyObject *, ptrdiff_t), *PyBytes_FromStringAndSize(const char *, ptrdiff_t);
PyObject *PyObject_Type(PyObject *), *PyObject_GetAttr(PyObject *, PyObject *);
PyObject *PyObject_GetItem(PyObject *, PyObject *), *PyObject_CallNoArgs(PyObject *);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);

typedef struct {
    char *data;
    int64_t device;
    uint32_t ndim, dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;
typedef struct {
    uint32_t major, minor;
    void *unused[4];
    int (*dltensor_from_py_object_no_sync)(PyObject *, DLTensor *);
} DLPackExchangeAPI;

// Places in the arguments of `find`, in `Entry`, and in what `megapick_bind` is given.
enum { SIGNATURE, FIRST, SECOND, BIAS, ARGUMENTS, COUNT };
enum { ITS_SIGNATURE, ITS_ARGUMENTS, GUARD, FLAGS, VIEWS_PARAMETER, ADDRESS_MASK, ADDRESSES, CACHED };
enum { DLPACK, TENSOR, PARAMETER, STATE, MISS, NAME_CURRENT, NAME_CALLS, NAME_BASE, BOUND_COUNT };

enum { MOST_AXES = 64 };

static PyObject *bound[BOUND_COUNT];
static const DLPackExchangeAPI *dlpack;

static PyObject *none(void) { return Py_IncRef(None), None; }

static PyObject *type_of(PyObject *object) {
    PyObject *type = PyObject_Type(object);
    Py_DecRef(type);
    return type;
}

// Each test gives 1 for yes, 0 for no, and -1 if Python has raised.

// It lets go of `result`.
static int equals(PyObject *result, PyObject *expected) {
    int is_equal = result ? PyObject_RichCompareBool(result, expected, Py_EQ) : -1;
    Py_DecRef(result);
    return is_equal;
}

// In type too: 1.0 and True equal 1, yet torch refuses them.
static int is_same(PyObject *given, PyObject *known) {
    if (given == known) return 1;
    PyObject *type = type_of(given), *known_type = type_of(known);
    if (!(PyType_GetFlags(type) & PyType_GetFlags(known_type) & IS_LIST_OR_TUPLE))
        return type == known_type ? PyObject_RichCompareBool(given, known, Py_EQ) : 0;
    ptrdiff_t size = PySequence_Size(given);
    int is_so = size < 0 ? -1 : size == PySequence_Size(known);
    for (ptrdiff_t i = 0; is_so > 0 && i < size; i++) {
        PyObject *one = PySequence_GetItem(given, i), *other = one ? PySequence_GetItem(known, i) : NULL;
        is_so = other ? is_same(one, other) : -1;
        Py_DecRef(one), Py_DecRef(other);
    }
    return is_so;
}

static int fits(PyObject *entry, PyObject *const *call, const uintptr_t *addresses) {
    if (PyTuple_GetItem(entry, ITS_SIGNATURE) != call[SIGNATURE]) return 0;
    PyObject *guard = PyTuple_GetItem(entry, GUARD), *bias = call[BIAS] == None ? NULL : call[BIAS];
    int is_so = is_same(call[ARGUMENTS], PyTuple_GetItem(entry, ITS_ARGUMENTS));
    if (is_so > 0 && guard != None)
        is_so = equals(PyObject_CallFunctionObjArgs(guard, call[FIRST], call[SECOND], bias, NULL), True);

    PyObject *views_parameter = PyTuple_GetItem(entry, VIEWS_PARAMETER);
    if (is_so > 0 && views_parameter != None) {
        PyObject *base = PyObject_GetAttr(call[SECOND], bound[NAME_BASE]);
        is_so = base ? (type_of(base) == bound[PARAMETER]) == (views_parameter == True) : -1;
        Py_DecRef(base);
    }
    long mask = PyLong_AsLong(PyTuple_GetItem(entry, ADDRESS_MASK));
    for (int i = 0; is_so > 0 && mask && i < 3; i++)
        is_so = (long)(addresses[i] & mask) == PyLong_AsLong(PyTuple_GetItem(PyTuple_GetItem(entry, ADDRESSES), i));

    PyObject *flags = PyTuple_GetItem(entry, FLAGS);
    for (ptrdiff_t i = PyTuple_Size(flags); is_so > 0 && i--;) {
        PyObject *flag = PyTuple_GetItem(flags, i);
        is_so = equals(PyObject_CallNoArgs(PyTuple_GetItem(flag, 0)), PyTuple_GetItem(flag, 1));
    }
    return is_so;
}

// The operands' devices, dtypes, sizes and strides as bytes. None unless all are plain tensors.
static PyObject *key_of(PyObject *const *call, uintptr_t *addresses) {
    int64_t words[3 * (2 + 2 * MOST_AXES)], *word = words;
    for (int i = 0; i < (call[BIAS] == None ? 2 : 3); i++) {
        PyObject *type = type_of(call[FIRST + i]);
        DLTensor tensor;
        if (type != bound[TENSOR] && type != bound[PARAMETER]) return none();
        // It fails for the sparse and nested tensors that a guard must not be given.
        if (dlpack->dltensor_from_py_object_no_sync(call[FIRST + i], &tensor)) return PyErr_Clear(), none();
        if (tensor.ndim > MOST_AXES) return none();
        addresses[i] = (uintptr_t)tensor.data + tensor.byte_offset;
        *word++ = tensor.device, *word++ = (int64_t)tensor.dtype << 8 | tensor.ndim;
        for (uint32_t axis = 0; axis < tensor.ndim; axis++) *word++ = tensor.shape[axis], *word++ = tensor.strides[axis];
    }
    return PyBytes_FromStringAndSize((char *)words, (word - words) * sizeof *words);
}

// `state.current.calls[key]`
static PyObject *entries_under(PyObject *key) {
    PyObject *epoch = PyObject_GetAttr(bound[STATE], bound[NAME_CURRENT]);
    PyObject *calls = epoch ? PyObject_GetAttr(epoch, bound[NAME_CALLS]) : NULL;
    PyObject *entries = calls ? PyObject_GetItem(calls, key) : NULL;
    Py_DecRef(calls), Py_DecRef(epoch);
    return entries;
}

static PyObject *find(PyObject *self, PyObject *const *call, ptrdiff_t count) {
    if (count != COUNT) return PyErr_BadArgument(), NULL;
    uintptr_t addresses[3] = {0};
    PyObject *key = key_of(call, addresses), *entries = key ? entries_under(key) : NULL, *cached = NULL;
    int is_found = entries || PyErr_ExceptionMatches(PyExc_KeyError) ? 0 : -1;
    if (!entries && !is_found) PyErr_Clear();
    for (ptrdiff_t i = 0; entries && !is_found && i < PyTuple_Size(entries); i++) {
        PyObject *entry = PyTuple_GetItem(entries, i);
        if ((is_found = fits(entry, call, addresses)) > 0) Py_IncRef(cached = PyTuple_GetItem(entry, CACHED));
    }
    if (!is_found)
        cached = PyObject_CallFunctionObjArgs(
            bound[MISS], call[SIGNATURE], call[FIRST], call[SECOND], call[BIAS], call[ARGUMENTS], key, NULL);
    Py_DecRef(entries), Py_DecRef(key);
    return cached;
}

// Returns `find` as a Python function.
PyObject *megapick_bind(PyObject *objects) {
    static PyMethodDef method = {"find", find, METH_FASTCALL, NULL};
    for (int i = 0; i < BOUND_COUNT; i++) Py_IncRef(bound[i] = PyTuple_GetItem(objects, i));
    dlpack = PyCapsule_GetPointer(bound[DLPACK], "dlpack_exchange_api");
    if (dlpack && dlpack->major == 1 && dlpack->dltensor_from_py_object_no_sync)
        return PyCFunction_NewEx(&method, NULL, NULL);
    return dlpack ? none() : NULL;
}
