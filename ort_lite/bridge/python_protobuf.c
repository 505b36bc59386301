/* Reads chosen fields of a protobuf message into dictionaries. The rest is skipped by its length, so a
 * model's weights are never touched.
 *
 * A layout maps a field's number to (key, kind, is_repeated). A kind is the layout of an inner message,
 * or one of the types int, float, str and bytes. */
#define NO_IMPORT_ARRAY
#include "python.h"

/* Longer bytes and packed lists are left out, and other lists of integers are cut short. */
enum { MOST_BYTES = 640, MOST_INTEGERS = 64, DEEPEST = 200 };
enum { WIRE_VARINT = 0, WIRE_64_BITS = 1, WIRE_BYTES = 2, WIRE_32_BITS = 5 };

typedef struct {
  const unsigned char *next, *end;
} Span;

typedef struct {
  PyObject *message, *key, *kind;
  bool is_repeated;
} Field;

static bool read_fields(Span span, PyObject* layout, PyObject* message, int depth);

static bool malformed(void) {
  PyErr_SetString(PyExc_ValueError, "it is not a protobuf message");
  return false;
}

static bool read_varint(Span* span, uint64_t* value) {
  *value = 0;
  for (int shift = 0; shift < 64 && span->next < span->end; shift += 7) {
    unsigned char byte = *span->next++;
    *value |= (uint64_t)(byte & 0x7f) << shift;
    if (byte < 0x80) return true;
  }
  return malformed();
}

/* Moves `span` past one value, whose bytes become `payload`. */
static bool read_payload(Span* span, uint64_t wire_type, Span* payload) {
  uint64_t length = wire_type == WIRE_64_BITS ? 8 : 4;
  payload->next = span->next;
  if (wire_type == WIRE_VARINT) {
    if (!read_varint(span, &length)) return false;
  } else {
    if (wire_type != WIRE_BYTES && wire_type != WIRE_64_BITS && wire_type != WIRE_32_BITS) return malformed();
    if (wire_type == WIRE_BYTES && !read_varint(span, &length)) return false;
    if (length > (uint64_t)(span->end - span->next)) return malformed();
    payload->next = span->next;
    span->next += length;
  }
  payload->end = span->next;
  return true;
}

/* Takes the reference to `value`, which is NULL after an error. */
static bool store(const Field* field, PyObject* value) {
  if (!value) return false;
  bool stored;
  PyObject* list = field->is_repeated ? PyDict_GetItem(field->message, field->key) : NULL;
  if (list) {
    stored = (PyLong_Check(value) && PyList_Size(list) >= MOST_INTEGERS) || !PyList_Append(list, value);
  } else if (field->is_repeated) {
    list = PyList_New(0);
    stored = list && !PyList_Append(list, value) && !PyDict_SetItem(field->message, field->key, list);
    Py_XDECREF(list);
  } else {
    stored = !PyDict_SetItem(field->message, field->key, value);
  }
  Py_DECREF(value);
  return stored;
}

static bool read_integers(const Field* field, Span payload) {
  uint64_t value;
  while (payload.next < payload.end) {
    if (!read_varint(&payload, &value) || !store(field, PyLong_FromLongLong((long long)value))) return false;
  }
  return true;
}

/* A single message that occurs twice is merged, as protobuf says. */
static bool read_inner(const Field* field, Span payload, int depth) {
  PyObject* inner = field->is_repeated ? NULL : PyDict_GetItem(field->message, field->key);
  if (!inner && !store(field, inner = PyDict_New())) return false;
  return read_fields(payload, field->kind, inner, depth + 1);
}

/* A value of another wire type than its field's is ignored, as protobuf says too. */
static bool read_value(const Field* field, uint64_t wire_type, Span payload, int depth) {
  const char* bytes = (const char*)payload.next;
  Py_ssize_t length = payload.end - payload.next;
  if (field->kind == (PyObject*)&PyLong_Type) {
    bool is_packed = wire_type == WIRE_BYTES && field->is_repeated && length <= MOST_BYTES;
    return !(wire_type == WIRE_VARINT || is_packed) || read_integers(field, payload);
  }
  if (field->kind == (PyObject*)&PyFloat_Type) {
    if (wire_type != WIRE_32_BITS) return true;
    float real;
    memcpy(&real, bytes, sizeof real);
    return store(field, PyFloat_FromDouble(real));
  }
  if (wire_type != WIRE_BYTES) return true;
  if (PyDict_Check(field->kind)) return read_inner(field, payload, depth);
  if (field->kind == (PyObject*)&PyUnicode_Type) return store(field, decode(bytes, (size_t)length));
  return length > MOST_BYTES || store(field, PyBytes_FromStringAndSize(bytes, length));
}

static bool read_fields(Span span, PyObject* layout, PyObject* message, int depth) {
  if (depth > DEEPEST) return malformed();
  while (span.next < span.end) {
    uint64_t tag;
    Span payload;
    if (!read_varint(&span, &tag) || !read_payload(&span, tag & 7, &payload)) return false;
    PyObject* number = PyLong_FromUnsignedLongLong(tag >> 3);
    if (!number) return false;
    PyObject* entry = PyDict_GetItem(layout, number);
    Py_DECREF(number);
    if (!entry) continue;
    Field field = {message, PyTuple_GET_ITEM(entry, 0), PyTuple_GET_ITEM(entry, 1),
                   PyTuple_GET_ITEM(entry, 2) == Py_True};
    if (!read_value(&field, tag & 7, payload, depth)) return false;
  }
  return true;
}

PyObject* read_message(PyObject* module, PyObject* arguments) {
  (void)module;
  Py_buffer content;
  PyObject* layout;
  if (!PyArg_ParseTuple(arguments, "y*O!", &content, &PyDict_Type, &layout)) return NULL;
  PyObject* message = PyDict_New();
  const unsigned char* start = content.buf;
  if (message && !read_fields((Span){start, start + content.len}, layout, message, 0)) Py_CLEAR(message);
  PyBuffer_Release(&content);
  return message;
}
