/* The extension module ort_lite._bridge, which is also the library that the runtime loads. */
#include "python.h"

#include <pthread.h>
#include <unistd.h>

PyObject* callbacks;

/* Python ends a daemon thread that wants the GIL during shutdown by unwinding its stack, and the
 * runtime's C++ frames would abort on that. The thread waits here for the process to end. */
static void wait_for_exit(void* unused) {
  (void)unused;
  for (;;) pause();
}

static bool call_with_gil(bool (*work)(void*), void* argument, Text* error) {
  PyGILState_STATE state = PyGILState_Ensure();
  bool success = work(argument);
  if (PyErr_Occurred()) describe_exception(error);
  PyGILState_Release(state);
  return success;
}

bool with_python(bool (*work)(void*), void* argument, Text* error) {
  if (!Py_IsInitialized()) return text_add(error, "RuntimeError: the interpreter is shutting down");
  volatile bool success;
  pthread_cleanup_push(wait_for_exit, NULL);
  success = call_with_gil(work, argument, error);
  pthread_cleanup_pop(0);
  return success;
}

void describe_exception(Text* error) {
  PyObject *type, *exception, *traceback;
  PyErr_Fetch(&type, &exception, &traceback);
  PyErr_NormalizeException(&type, &exception, &traceback);
  if (traceback) PyException_SetTraceback(exception, traceback);
  PyObject* description = PyObject_CallMethod(callbacks, "describe", "(O)", exception);
  if (description && PyBytes_Check(description)) {
    text_add(error, "%s", PyBytes_AS_STRING(description));
  } else {
    text_add(error, "%s", Py_TYPE(exception)->tp_name);
  }
  PyErr_Clear();
  Py_XDECREF(description);
  Py_XDECREF(type);
  Py_XDECREF(exception);
  Py_XDECREF(traceback);
}

bool raise_status(Status* status) {
  if (status) PyErr_Format(PyExc_RuntimeError, "%s", ort.GetErrorMessage(status));
  return succeeded(status);
}

/* The runtime keeps raw pointers to operators and domains, so neither is ever freed. Python makes
 * one of each for each distinct description. */
static PyObject* define(PyObject* module, PyObject* arguments) {
  (void)module;
  PyObject *description, *schema;
  if (!PyArg_ParseTuple(arguments, "SO", &description, &schema)) return NULL;
  int64_t* words = malloc((size_t)PyBytes_GET_SIZE(description));
  if (!words) return PyErr_NoMemory();
  memcpy(words, PyBytes_AS_STRING(description), (size_t)PyBytes_GET_SIZE(description));
  Operator* op = operator_parse(words);
  if (!op) {
    free(words);
    return PyErr_NoMemory();
  }
  op->host = Py_NewRef(schema);
  return PyLong_FromVoidPtr(op);
}

/* A domain is a list: the runtime's handle, 0 until it is first used, and then its operators. */
static bool add_domain(void* options, PyObject* domain) {
  void* handle = PyLong_AsVoidPtr(PyList_GET_ITEM(domain, 0));
  if (!handle) {
    size_t count = (size_t)PyList_GET_SIZE(domain) - 1;
    Operator** operators = PyMem_Malloc(count * sizeof(Operator*));
    if (!operators) return PyErr_NoMemory();
    for (size_t i = 0; i < count; i++) operators[i] = PyLong_AsVoidPtr(PyList_GET_ITEM(domain, i + 1));
    bool created = raise_status(domain_create(operators, count, &handle));
    PyMem_Free(operators);
    PyObject* address = created ? PyLong_FromVoidPtr(handle) : NULL;
    if (!address) return false;
    PyList_SetItem(domain, 0, address);
  }
  return raise_status(ort.AddCustomOpDomain(options, handle));
}

static bool add_staged_domains(void* options) {
  PyObject* domains = PyObject_CallMethod(callbacks, "staged_domains", NULL);
  bool success = domains;
  for (Py_ssize_t i = 0; success && i < PyList_GET_SIZE(domains); i++) {
    success = add_domain(options, PyList_GET_ITEM(domains, i));
  }
  Py_XDECREF(domains);
  return success;
}

/* Python's SessionOptions cannot list their entries, and only a library that is being registered gets their address. */
static _Thread_local PyObject* wanted_entries;

static bool list_entries(void* options) {
  void* pairs;
  if (!raise_status(ort.GetSessionOptionsConfigEntries(options, &pairs))) return false;
  const char *const *keys, *const *values;
  size_t count;
  ort.GetKeyValuePairs(pairs, &keys, &values, &count);
  bool success = true;
  for (size_t i = 0; success && i < count; i++) {
    PyObject* pair = Py_BuildValue("yy", keys[i], values[i]);
    success = pair && !PyList_Append(wanted_entries, pair);
    Py_XDECREF(pair);
  }
  ort.ReleaseKeyValuePairs(pairs);
  return success;
}

static PyObject* config_entries(PyObject* module, PyObject* options) {
  PyObject* path = PyModule_GetFilenameObject(module);
  PyObject* entries = wanted_entries = path ? PyList_New(0) : NULL;
  PyObject* result = entries ? PyObject_CallMethod(options, "register_custom_ops_library", "O", path) : NULL;
  wanted_entries = NULL;
  if (!result) Py_CLEAR(entries);
  Py_XDECREF(result);
  Py_XDECREF(path);
  return entries;
}

EXPORTED Status* RegisterCustomOps(void* options, const ApiBase* base) {
  Status* refusal;
  if (!connect_runtime(base, &refusal)) return refusal;
  if (!callbacks) return ort.CreateStatus(STATUS_FAIL, "load this library with ort_lite.register(options)");
  bool (*work)(void*) = wanted_entries ? list_entries : add_staged_domains;
  Text error;
  text_clear(&error);
  return with_python(work, options, &error) ? NULL : ort.CreateStatus(STATUS_FAIL, error.characters);
}

/* For a body that another library's C++ calls, and that may still be running at exit. */
static PyObject* call_or_wait_for_exit(PyObject* module, PyObject* arguments) {
  (void)module;
  PyObject *function, *argument;
  if (!PyArg_ParseTuple(arguments, "OO", &function, &argument)) return NULL;
  PyObject* volatile result;
  pthread_cleanup_push(wait_for_exit, NULL);
  result = PyObject_CallOneArg(function, argument);
  pthread_cleanup_pop(0);
  return result;
}

static PyObject* fail_runs(PyObject* module, PyObject* unused) {
  (void)module, (void)unused;
  runs_fail = true;
  Py_RETURN_NONE;
}

static bool check_for_stop(void* unused) {
  (void)unused;
  PyObject* result = PyErr_CheckSignals() ? NULL : PyObject_CallMethod(callbacks, "raise_if_terminated", NULL);
  Py_XDECREF(result);
  return result;
}

static bool lets_run_go_on(Text* reason) { return with_python(check_for_stop, NULL, reason); }

static PyObject* set_callbacks(PyObject* module, PyObject* given) {
  (void)module;
  host_lets_run_go_on = lets_run_go_on;
  Py_XSETREF(callbacks, Py_NewRef(given));
  Py_RETURN_NONE;
}

static PyObject* services(PyObject* module, PyObject* unused) {
  (void)module, (void)unused;
#define SERVICE(name) #name, (unsigned long long)(uintptr_t)name
  return Py_BuildValue("{sKsKsKsKsK}", SERVICE(ort_lite_allocate), SERVICE(ort_lite_scratch),
                       SERVICE(ort_lite_parallel), SERVICE(ort_lite_poll), SERVICE(ort_lite_fail));
#undef SERVICE
}

static PyMethodDef METHODS[] = {
    {"define", define, METH_VARARGS, "Make a native operator from its description."},
    {"call_or_wait_for_exit", call_or_wait_for_exit, METH_VARARGS, "Call a function with one argument."},
    {"config_entries", config_entries, METH_O, "The keys and values of a SessionOptions' entries."},
    {"fail_runs", fail_runs, METH_NOARGS, "Make every run fail at its next custom node."},
    {"read_message", read_message, METH_VARARGS, "Read the fields of a protobuf message that a layout names."},
    {"set_callbacks", set_callbacks, METH_O, "Name the module that the bridge calls."},
    {"services", services, METH_NOARGS, "The addresses of the functions that kernels call."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "ort_lite._bridge", .m_size = -1, .m_methods = METHODS};

PyMODINIT_FUNC PyInit__bridge(void) {
  import_array();
  return PyModule_Create(&MODULE);
}
