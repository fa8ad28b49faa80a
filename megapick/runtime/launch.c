// `PreparedCall.launch_in_python` of prepared.py, for a kernel of ours whose operands need no copy.
// It gives None for anything else, and Python then does the work or raises the error.
// Python is slow on cold caches: without this, a routed transformer takes 3% to 4% longer.

#include <stddef.h>
#include <stdint.h>

// The little that it needs of Python's and torch's stable ABIs. It looks into no object, so it builds
// with no header of theirs, and one binary serves all their versions.
typedef struct PyObject PyObject;
typedef struct {
    const char *name;
    PyObject *(*function)(PyObject *, PyObject *const *, ptrdiff_t);
    int flags;
    const char *doc;
} PyMethodDef;
enum { METH_FASTCALL = 0x80 };

extern PyObject _Py_NoneStruct;
#define None (&_Py_NoneStruct)
void Py_IncRef(PyObject *), Py_DecRef(PyObject *);
void *PyLong_AsVoidPtr(PyObject *);
long PyLong_AsLong(PyObject *);
PyObject *PyErr_Occurred(void);
int PyErr_BadArgument(void);
ptrdiff_t PyTuple_Size(PyObject *);
PyObject *PyTuple_GetItem(PyObject *, ptrdiff_t);  // the only one whose result is borrowed
PyObject *PyObject_Type(PyObject *), *PyObject_GetAttr(PyObject *, PyObject *);
PyObject *PyObject_CallNoArgs(PyObject *), *PyObject_CallFunctionObjArgs(PyObject *, ...);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);

// A handle points to a Tensor, which is nothing but a pointer to its TensorImpl.
typedef void *const *AtenTensorHandle;

static struct {
    int32_t (*dim)(AtenTensorHandle, int64_t *), (*strides)(AtenTensorHandle, int64_t **);
    int32_t (*data_ptr)(AtenTensorHandle, void **), (*storage_size)(AtenTensorHandle, int64_t *);
} torch;

// Places in `Launch`, in `Operand`, in `TensorSpec`, and in what `megapick_bind` is given.
enum { FUNCTION, SIZES, INPUTS, ALLOCATE, SCRATCH_BYTES };
enum { PLACE, LAYOUT, CONVERT };
enum { SHAPE, STRIDES };
enum { OPERAND, IMPL, BOUND_COUNT };

enum { INPUT_COUNT = 4, CACHE_LINE = 64 };

typedef void Kernel(void *, void *, void *, void *, void *, void *, void *, void *);
int posix_memalign(void **, size_t, size_t);
void free(void *);

static PyObject *bound[BOUND_COUNT];

static PyObject *none_or_error(void) { return PyErr_Occurred() ? NULL : (Py_IncRef(None), None); }

static PyObject *type_of(PyObject *object) {
    PyObject *type = PyObject_Type(object);
    Py_DecRef(type);
    return type;
}

// It lets go of `number`.
static void *as_pointer(PyObject *number) {
    void *pointer = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_DecRef(number);
    return pointer;
}

static int has_strides(PyObject *tensor, PyObject *expected) {
    void *impl = as_pointer(PyObject_GetAttr(tensor, bound[IMPL]));
    int64_t dim, *strides;
    if (!impl || torch.dim(&impl, &dim) || torch.strides(&impl, &strides) || dim != PyTuple_Size(expected)) return 0;
    while (dim--)
        if (strides[dim] != PyLong_AsLong(PyTuple_GetItem(expected, dim))) return 0;
    return 1;
}

// Null if its storage has been freed.
static void *address_of(PyObject *tensor) {
    void *impl = as_pointer(PyObject_GetAttr(tensor, bound[IMPL])), *address;
    int64_t bytes;
    return !impl || torch.storage_size(&impl, &bytes) || !bytes || torch.data_ptr(&impl, &address) ? NULL : address;
}

// `held` gets the tensors that the kernel reads, for the caller to let go of. Returns whether all is well.
static int gather(PyObject *inputs, PyObject *operands, PyObject **held, void **addresses) {
    // The layouts first, so that no weight is hashed or packed in vain.
    for (int i = 0; i < INPUT_COUNT; i++) {
        PyObject *input = PyTuple_GetItem(inputs, i), *layout = None;
        if (input && type_of(input) == bound[OPERAND]) {
            layout = PyTuple_GetItem(input, LAYOUT);
            input = PyTuple_GetItem(operands, PyLong_AsLong(PyTuple_GetItem(input, PLACE)));
        }
        Py_IncRef(held[i] = input);
        if (!input || (layout != None && !has_strides(input, PyTuple_GetItem(layout, STRIDES)))) return 0;
    }
    for (int i = 0; i < INPUT_COUNT; i++) {
        PyObject *input = PyTuple_GetItem(inputs, i), *given = held[i];
        if (type_of(input) == bound[OPERAND] && PyTuple_GetItem(input, CONVERT) != None) {
            held[i] = PyObject_CallFunctionObjArgs(PyTuple_GetItem(input, CONVERT), given, NULL);
            Py_DecRef(given);
        }
        if (!held[i] || (held[i] != None && !(addresses[i] = address_of(held[i])))) return 0;
    }
    return 1;
}

static PyObject *run(PyObject *launch, void **at) {
    Kernel *kernel = (Kernel *)PyLong_AsVoidPtr(PyTuple_GetItem(launch, FUNCTION));
    void *sizes = PyLong_AsVoidPtr(PyTuple_GetItem(launch, SIZES)), *scratch = NULL;
    const long scratch_bytes = PyLong_AsLong(PyTuple_GetItem(launch, SCRATCH_BYTES));
    PyObject *output = PyObject_CallNoArgs(PyTuple_GetItem(launch, ALLOCATE));
    void *to = output ? address_of(output) : NULL;
    if (!to || (scratch_bytes && posix_memalign(&scratch, CACHE_LINE, scratch_bytes))) return Py_DecRef(output), none_or_error();
    void *thread = PyEval_SaveThread();
    kernel(NULL, sizes, at[0], at[1], at[2], at[3], to, scratch);
    free(scratch);
    PyEval_RestoreThread(thread);
    return output;
}

// Takes a `Launch` and the tuple of operands.
static PyObject *launch(PyObject *self, PyObject *const *call, ptrdiff_t count) {
    if (count != 2) return PyErr_BadArgument(), NULL;
    PyObject *held[INPUT_COUNT] = {0};
    void *addresses[INPUT_COUNT] = {0};
    PyObject *output = gather(PyTuple_GetItem(call[0], INPUTS), call[1], held, addresses) ? run(call[0], addresses) : none_or_error();
    for (int i = 0; i < INPUT_COUNT; i++) Py_DecRef(held[i]);
    return output;
}

// Fills in `bound` and `torch`, and returns `launch` as a Python function.
PyObject *megapick_bind(PyObject *objects, const void *functions) {
    static PyMethodDef method = {"launch", launch, METH_FASTCALL, NULL};
    for (int i = 0; i < BOUND_COUNT; i++) Py_IncRef(bound[i] = PyTuple_GetItem(objects, i));
    __builtin_memcpy(&torch, functions, sizeof torch);
    return PyCFunction_NewEx(&method, NULL, NULL);
}
