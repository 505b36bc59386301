/* A run that needs Python: it calls a numpy body on views of the runtime's tensors, or asks for another kernel. */
#define NO_IMPORT_ARRAY
#include "python.h"

PyObject* decode(const char* text, size_t length) {
  return PyUnicode_DecodeUTF8(text, (Py_ssize_t)length, "surrogateescape");
}

static PyArray_Descr* new_dtype_reference(int64_t type) {
  static PyObject* known[TYPE_COUNT];
  if (type < 0 || type >= TYPE_COUNT) {
    return (PyArray_Descr*)PyErr_Format(PyExc_TypeError, "ONNX type %d is not supported", (int)type);
  }
  if (!known[type]) known[type] = PyObject_CallMethod(callbacks, "dtype_of", "i", (int)type);
  return (PyArray_Descr*)Py_XNewRef(known[type]);
}

static PyObject* wrap(const Tensor* tensor, void* data, int flags) {
  PyArray_Descr* dtype = new_dtype_reference(tensor->type);
  if (!dtype) return NULL;
  return PyArray_NewFromDescr(&PyArray_Type, dtype, (int)tensor->rank, (const npy_intp*)tensor->shape, NULL,
                              data, flags, NULL);
}

static PyObject* read_string(const Tensor* tensor, size_t position) {
  size_t length = 0;
  if (!raise_status(ort.GetStringTensorElementLength(tensor->value, position, &length))) return NULL;
  char* bytes = PyMem_Malloc(length + 1);
  if (!bytes) return PyErr_NoMemory();
  bool read = raise_status(ort.GetStringTensorElement(tensor->value, length, position, bytes));
  PyObject* text = read ? decode(bytes, length) : NULL;
  PyMem_Free(bytes);
  return text;
}

static bool write_string(const Tensor* tensor, size_t position, PyObject* text) {
  char* destination = NULL;
  PyObject* bytes = PyBytes_Check(text) ? Py_NewRef(text) : PyUnicode_AsEncodedString(text, "utf-8", "surrogateescape");
  if (!bytes) return false;
  size_t length = (size_t)PyBytes_GET_SIZE(bytes);
  bool resized = raise_status(ort.GetResizedStringTensorElementBuffer(tensor->value, position, length, &destination));
  if (resized) memcpy(destination, PyBytes_AS_STRING(bytes), length);
  Py_DECREF(bytes);
  return resized;
}

static bool borrows(const Tensor* tensor, bool copy) { return !copy && tensor->type != TYPE_STRING && tensor->size; }

PyObject* tensor_to_array(const Tensor* tensor, bool copy) {
  if (borrows(tensor, copy)) {
    PyObject* view = wrap(tensor, tensor->data, NPY_ARRAY_CARRAY_RO);
    /* With a base that is no writable buffer, numpy refuses to make the view writable again. */
    if (view && PyArray_SetBaseObject((PyArrayObject*)view, Py_NewRef(Py_None))) Py_CLEAR(view);
    return view;
  }
  PyObject* array = wrap(tensor, NULL, 0);
  if (!array || !tensor->size) return array;
  void* data = PyArray_DATA((PyArrayObject*)array);
  if (tensor->type != TYPE_STRING) memcpy(data, tensor->data, (size_t)(tensor->size * tensor->itemsize));
  for (int64_t i = 0; array && tensor->type == TYPE_STRING && i < tensor->size; i++) {
    Py_XSETREF(((PyObject**)data)[i], read_string(tensor, (size_t)i));
    if (!((PyObject**)data)[i]) Py_CLEAR(array);
  }
  return array;
}

/* Python has checked the result's type, and made a result of strings contiguous. */
static bool write_output(Call* call, int64_t position, PyArrayObject* result) {
  Tensor* output = call_allocate(call, position, (const int64_t*)PyArray_DIMS(result), PyArray_NDIM(result));
  if (!output || !output->value) return output;
  if (output->type == TYPE_STRING) {
    for (int64_t i = 0; i < output->size; i++) {
      if (!write_string(output, (size_t)i, ((PyObject**)PyArray_DATA(result))[i])) return false;
    }
    return true;
  }
  if (!output->size) return true;
  PyObject* destination = wrap(output, output->data, NPY_ARRAY_CARRAY);
  bool written = destination && !PyArray_CopyInto((PyArrayObject*)destination, result);
  Py_XDECREF(destination);
  return written;
}

/* Point a kept input at a copy. Slices taken from it still hold the old address. */
static void detach(PyArrayObject* view) {
  PyObject* copy = PyArray_NewCopy(view, NPY_CORDER);
  if (!copy) {
    PyErr_Clear();
    return;
  }
  PyArrayObject_fields* fields = (PyArrayObject_fields*)view;
  fields->data = PyArray_DATA((PyArrayObject*)copy);
  Py_XSETREF(fields->base, copy);
}

/* Every view derived from an input refers to it, so its count shows whether one survives. */
static bool check_nothing_is_kept(Call* call, PyObject* inputs, bool copy) {
  bool clean = true;
  for (int64_t i = 0; i < call->frame.input_count; i++) {
    PyObject* view = PyTuple_GET_ITEM(inputs, i);
    if (!view || !borrows(&call->frame.inputs[i], copy) || Py_REFCNT(view) == 1) continue;
    for (int attempt = 0; attempt < 8 && Py_REFCNT(view) > 1; attempt++) {
      Py_XDECREF(PyObject_CallMethod(callbacks, "let_go", "i", attempt));
      PyErr_Clear();
    }
    if (Py_REFCNT(view) == 1) continue;
    detach((PyArrayObject*)view);
    if (!clean) continue;
    clean = text_add(&call->error,
                     "%sRuntimeError: the body kept a view of input '%s', whose memory is the runtime's; "
                     "keep a .copy() of it, or pass copy_inputs=True to onnx_op",
                     call->error.length ? "; " : "", input_slot(call->node->overload->op, i)->name);
  }
  return clean;
}

/* The body returns one array for each output. */
static bool call_body(void* argument) {
  Call* call = argument;
  PyObject* body = PyTuple_GET_ITEM((PyObject*)call->node->host, BINDING_CALL);
  bool copy = PyTuple_GET_ITEM((PyObject*)call->node->host, BINDING_COPIES_INPUTS) == Py_True;
  PyObject* inputs = PyTuple_New((Py_ssize_t)call->frame.input_count);
  if (!inputs) return false;
  bool success = true;
  for (int64_t i = 0; success && i < call->frame.input_count; i++) {
    const Tensor* tensor = &call->frame.inputs[i];
    PyObject* array = tensor->type ? tensor_to_array(tensor, copy) : Py_NewRef(Py_None);
    PyTuple_SET_ITEM(inputs, i, array);
    success = array;
  }
  PyObject* results = success ? PyObject_Call(body, inputs, NULL) : NULL;
  success = results;
  for (int64_t i = 0; success && i < call->frame.output_count; i++) {
    success = write_output(call, i, (PyArrayObject*)PyList_GET_ITEM(results, i));
  }
  if (PyErr_Occurred()) describe_exception(&call->error);
  Py_XDECREF(results);
  success = check_nothing_is_kept(call, inputs, copy) && success;
  Py_DECREF(inputs);
  return success;
}

typedef struct {
  Call* call;
  Kernel kernel;
} Request;

static bool ask_for_kernel(void* argument) {
  Request* request = argument;
  const Frame* frame = &request->call->frame;
  PyObject* shapes = PyTuple_New((Py_ssize_t)frame->input_count);
  for (int64_t i = 0; shapes && i < frame->input_count; i++) {
    const Tensor* input = &frame->inputs[i];
    PyObject* shape = input->type ? PyArray_IntTupleFromIntp((int)input->rank, (const npy_intp*)input->shape)
                                  : Py_NewRef(Py_None);
    PyTuple_SET_ITEM(shapes, i, shape);
    if (!shape) Py_CLEAR(shapes);
  }
  PyObject* chooser = PyTuple_GET_ITEM((PyObject*)request->call->node->host, BINDING_CALL);
  PyObject* address = shapes ? PyObject_Call(chooser, shapes, NULL) : NULL;
  if (address) request->kernel = (Kernel)(uintptr_t)PyLong_AsVoidPtr(address);
  Py_XDECREF(shapes);
  Py_XDECREF(address);
  return request->kernel;
}

/* A binding never changes, so its fields can be compared without the GIL. */
bool host_run(Call* call) {
  if (PyTuple_GET_ITEM((PyObject*)call->node->host, BINDING_CALL) == Py_None) return refuse_shapes(call);
  if (PyTuple_GET_ITEM((PyObject*)call->node->host, BINDING_COPIES_INPUTS) != Py_None) {
    return with_python(call_body, call, &call->error);
  }
  Request request = {call, NULL};
  if (!with_python(ask_for_kernel, &request, &call->error)) return false;
  node_add_late_kernel(call->node, request.kernel);
  int32_t outcome = run_kernel(call, request.kernel);
  if (outcome == KERNEL_DECLINED) text_add(&call->error, "RuntimeError: a kernel declined the shapes that it was made for");
  return outcome == KERNEL_SUCCEEDED;
}
