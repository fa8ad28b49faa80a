// `find_in_python` of proxy.py, step for step. It decides nothing: it
// looks for an `Entry` that fits the call, and hands anything else to `miss`.

static struct {
    int32_t (*layout)(AtenTensorHandle, int32_t *), (*dtype)(AtenTensorHandle, int32_t *);
    int32_t (*device_type)(AtenTensorHandle, int32_t *), (*device_index)(AtenTensorHandle, int32_t *);
    int32_t (*dim)(AtenTensorHandle, int64_t *);
    int32_t (*sizes)(AtenTensorHandle, int64_t **), (*strides)(AtenTensorHandle, int64_t **);
    int32_t (*strided)(void);
} torch;

// Places in the arguments of `find`, in `Entry`, and in what `megapick_bind` is given.
enum { SIGNATURE, FIRST, SECOND, BIAS, ARGUMENTS, COUNT };
enum { ITS_SIGNATURE, ITS_ARGUMENTS, GUARD, FLAGS, VIEWS_PARAMETER, ADDRESS_MASK, ADDRESSES, CACHED };
enum { TENSOR, PARAMETER, STATE, MISS, CURRENT, CALLS, IS_NESTED, NBYTES, DATA_PTR, BASE, IMPL, BOUND_COUNT };

enum { MOST_AXES = 64 };

static PyObject *bound[BOUND_COUNT];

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

static int fits(PyObject *entry, PyObject *const *call) {
    if (PyTuple_GetItem(entry, ITS_SIGNATURE) != call[SIGNATURE]) return 0;
    PyObject *guard = PyTuple_GetItem(entry, GUARD), *bias = call[BIAS] == None ? NULL : call[BIAS];
    int is_so = is_same(call[ARGUMENTS], PyTuple_GetItem(entry, ITS_ARGUMENTS));
    if (is_so > 0 && guard != None)
        is_so = equals(PyObject_CallFunctionObjArgs(guard, call[FIRST], call[SECOND], bias, NULL), True);

    PyObject *views_parameter = PyTuple_GetItem(entry, VIEWS_PARAMETER);
    if (is_so > 0 && views_parameter != None) {
        PyObject *base = PyObject_GetAttr(call[SECOND], bound[BASE]);
        is_so = base ? (type_of(base) == bound[PARAMETER]) == (views_parameter == True) : -1;
        Py_DecRef(base);
    }
    long mask = PyLong_AsLong(PyTuple_GetItem(entry, ADDRESS_MASK));
    for (int i = 0; is_so > 0 && mask && i < (bias ? 3 : 2); i++) {
        const intptr_t address = (intptr_t)as_pointer(PyObject_CallMethodObjArgs(call[FIRST + i], bound[DATA_PTR], NULL));
        const long expected = PyLong_AsLong(PyTuple_GetItem(PyTuple_GetItem(entry, ADDRESSES), i));
        is_so = !address && PyErr_Occurred() ? -1 : (address & mask) == expected;
    }

    PyObject *flags = PyTuple_GetItem(entry, FLAGS);
    for (ptrdiff_t i = PyTuple_Size(flags); is_so > 0 && i--;) {
        PyObject *flag = PyTuple_GetItem(flags, i);
        is_so = equals(PyObject_CallNoArgs(PyTuple_GetItem(flag, 0)), PyTuple_GetItem(flag, 1));
    }
    return is_so;
}

// Its TensorImpl, or null unless it is plain and has sizes to read. Python is asked, because torch's
// C functions take milliseconds to fail.
static void *impl_of(PyObject *tensor) {
    PyObject *type = type_of(tensor);
    if (type != bound[TENSOR] && type != bound[PARAMETER]) return NULL;
    PyObject *is_nested = PyObject_GetAttr(tensor, bound[IS_NESTED]);
    PyObject *nbytes = is_nested && is_nested != True ? PyObject_GetAttr(tensor, bound[NBYTES]) : NULL;  // raises for symbolic sizes
    Py_DecRef(is_nested), Py_DecRef(nbytes);
    return nbytes ? as_pointer(PyObject_GetAttr(tensor, bound[IMPL])) : NULL;
}

// The operands' devices, dtypes, sizes and strides as bytes. None unless all are plain and strided.
static PyObject *key_of(PyObject *const *call) {
    int64_t words[3 * (1 + 2 * MOST_AXES)], *word = words;
    for (int i = 0; i < (call[BIAS] == None ? 2 : 3); i++) {
        void *impl = impl_of(call[FIRST + i]);
        int32_t layout, dtype, device_type, device_index;
        int64_t dim, *sizes, *strides;
        if (!impl && PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_RuntimeError)) return NULL;
        if (!impl || torch.layout(&impl, &layout) || layout != torch.strided()) return PyErr_Clear(), none();
        if (torch.dtype(&impl, &dtype) || torch.device_type(&impl, &device_type) || torch.device_index(&impl, &device_index) ||
            torch.dim(&impl, &dim) || dim > MOST_AXES || torch.sizes(&impl, &sizes) || torch.strides(&impl, &strides))
            return none();
        *word++ = (int64_t)(uint16_t)device_index << 32 | device_type << 16 | dtype << 8 | dim;
        for (int axis = 0; axis < dim; axis++) *word++ = sizes[axis], *word++ = strides[axis];
    }
    return PyBytes_FromStringAndSize((char *)words, (word - words) * sizeof *words);
}

// `state.current.calls[key]`
static PyObject *entries_under(PyObject *key) {
    PyObject *epoch = PyObject_GetAttr(bound[STATE], bound[CURRENT]);
    PyObject *calls = epoch ? PyObject_GetAttr(epoch, bound[CALLS]) : NULL;
    PyObject *entries = calls ? PyObject_GetItem(calls, key) : NULL;
    Py_DecRef(calls), Py_DecRef(epoch);
    return entries;
}

static PyObject *find(PyObject *self, PyObject *const *call, ptrdiff_t count) {
    if (count != COUNT) return PyErr_BadArgument(), NULL;
    PyObject *key = key_of(call), *entries = key ? entries_under(key) : NULL, *cached = NULL;
    int is_found = entries || PyErr_ExceptionMatches(PyExc_KeyError) ? 0 : -1;
    if (!entries && !is_found) PyErr_Clear();
    for (ptrdiff_t i = 0; entries && !is_found && i < PyTuple_Size(entries); i++) {
        PyObject *entry = PyTuple_GetItem(entries, i);
        if ((is_found = fits(entry, call)) > 0) Py_IncRef(cached = PyTuple_GetItem(entry, CACHED));
    }
    if (!is_found)
        cached = PyObject_CallFunctionObjArgs(
            bound[MISS], call[SIGNATURE], call[FIRST], call[SECOND], call[BIAS], call[ARGUMENTS], key, NULL);
    Py_DecRef(entries), Py_DecRef(key);
    return cached;
}

BIND(find)
