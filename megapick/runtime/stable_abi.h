// The little that find.c and launch.c need of Python's and torch's stable ABIs. They look into no
// object. So they build with no header of theirs, and one binary serves all their versions.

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

extern PyObject _Py_NoneStruct, _Py_TrueStruct, *PyExc_KeyError, *PyExc_RuntimeError;
#define None (&_Py_NoneStruct)
#define True (&_Py_TrueStruct)
void Py_IncRef(PyObject *), Py_DecRef(PyObject *), PyErr_Clear(void);
void *PyLong_AsVoidPtr(PyObject *);
PyObject *PyErr_Occurred(void), *PyObject_CallMethodObjArgs(PyObject *, PyObject *, ...);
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
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);

// A handle points to a Tensor, which is nothing but a pointer to its TensorImpl.
typedef void *const *AtenTensorHandle;

static PyObject *none(void) { return Py_IncRef(None), None; }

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

// Fills in the file's `bound` and `torch`, and returns `function` as a Python function.
#define BIND(function)                                                                        \
    PyObject *megapick_bind(PyObject *objects, const void *functions) {                       \
        static PyMethodDef method = {#function, function, METH_FASTCALL, NULL};               \
        for (int i = 0; i < BOUND_COUNT; i++) Py_IncRef(bound[i] = PyTuple_GetItem(objects, i)); \
        __builtin_memcpy(&torch, functions, sizeof torch);                                    \
        return PyCFunction_NewEx(&method, NULL, NULL);                                        \
    }
