/* Error messages, built in a fixed buffer so that reporting a failure cannot fail. */
#include <stdarg.h>
#include <stdio.h>

#include "core.h"

static const struct {
  const char* name;
  int64_t itemsize;
} TYPES[TYPE_COUNT] = {
    {"undefined", 0},     {"float32", 4},         {"uint8", 1},       {"int8", 1},
    {"uint16", 2},        {"int16", 2},           {"int32", 4},       {"int64", 8},
    {"string", 0},        {"bool", 1},            {"float16", 2},     {"float64", 8},
    {"uint32", 4},        {"uint64", 8},          {"complex64", 8},   {"complex128", 16},
    {"bfloat16", 2},      {"float8_e4m3fn", 1},   {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},   {"float8_e5m2fnuz", 1},
};

const char* type_name(int64_t type) {
  return type >= 0 && type < TYPE_COUNT ? TYPES[type].name : "an unsupported type";
}

int64_t type_itemsize(int64_t type) {
  return type >= 0 && type < TYPE_COUNT ? TYPES[type].itemsize : 0;
}

void text_clear(Text* text) {
  text->length = 0;
  text->characters[0] = '\0';
}

bool text_add(Text* text, const char* format, ...) {
  size_t room = TEXT_CAPACITY - text->length;
  va_list values;
  va_start(values, format);
  int written = vsnprintf(text->characters + text->length, room, format, values);
  va_end(values);
  if (written > 0) text->length += (size_t)written < room ? (size_t)written : room - 1;
  return false;
}

bool succeeded(Status* status) {
  if (status) ort.ReleaseStatus(status);
  return !status;
}

bool checked(Status* status, Text* error) {
  if (status) text_add(error, "%s", ort.GetErrorMessage(status));
  return succeeded(status);
}

/* A message must be valid UTF-8, or the runtime's Python binding fails to raise it. */
static void replace_invalid_utf8(Text* text) {
  unsigned char* at = (unsigned char*)text->characters;
  while (*at) {
    int following = *at < 0x80 ? 0 : *at < 0xC2 ? -1 : *at < 0xE0 ? 1 : *at < 0xF0 ? 2 : *at < 0xF5 ? 3 : -1;
    int seen = 0;
    while (seen < following && (at[seen + 1] & 0xC0) == 0x80) seen++;
    if (seen == following) {
      at += following + 1;
    } else {
      *at++ = '?';
    }
  }
}

Status* node_error(const Node* node, const Text* error) {
  Text message;
  text_clear(&message);
  text_add(&message, "node '%.200s' (%s): %s", node->name ? node->name : "",
           node->overload->op->title, error->characters);
  replace_invalid_utf8(&message);
  return ort.CreateStatus(STATUS_FAIL, message.characters);
}
