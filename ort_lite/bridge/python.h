/* Shared by the files that make up the Python host. */
#ifndef ORT_LITE_PYTHON_H
#define ORT_LITE_PYTHON_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL ort_lite_numpy_api
#include <numpy/arrayobject.h>

#include "core.h"

/* The module ort_lite._host.bridge.callbacks. */
extern PyObject* callbacks;

/* The fields of its Binding, which is a node's `host`. */
enum { BINDING_KERNELS, BINDING_CALL, BINDING_COPIES_INPUTS, BINDING_INNER_MODEL };

/* Runs `work` with the GIL. If it returns false, the pending exception is described in `error`. */
bool with_python(bool (*work)(void*), void* argument, Text* error);
void describe_exception(Text* error);
bool raise_status(Status* status);

/* A read-only view of the tensor, or a private copy. Strings are always copied. */
PyObject* tensor_to_array(const Tensor* tensor, bool copy);
PyObject* decode(const char* text, size_t length);

/* A function of the module: python_protobuf.c. */
PyObject* read_message(PyObject* module, PyObject* arguments);

#endif
