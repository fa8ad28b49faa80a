// `PreparedCall.launch_in_python` of prepared.py, for a kernel of ours whose operands need no copy.
// It gives None for anything else, and Python then does the work or raises the error.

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

typedef void Kernel(void *, void *, void *, void *, void *, void *, void *);
int posix_memalign(void **, size_t, size_t);
void free(void *);

static PyObject *bound[BOUND_COUNT];

static PyObject *none_or_error(void) { return PyErr_Occurred() ? NULL : none(); }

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
    kernel(sizes, at[0], at[1], at[2], at[3], to, scratch);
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

BIND(launch)
