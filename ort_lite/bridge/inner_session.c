/* Runs a fused region on the runtime's own nodes, for the shapes that its kernels decline.
 *
 * The inner model's inputs are named x0, x1 and so on, and its outputs y0, y1 and so on. It is opened with its node,
 * so that no run waits for it, and all nodes with the same model share it. */
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

enum { NAME_CAPACITY = 24 };

struct InnerSession {
  InnerSession* next;
  size_t users;
  void *environment, *session;
  size_t model_size;
  char model[];
};

static InnerSession* open_sessions;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The environment is the host's own, which the runtime counts references to. */
static bool open_model(InnerSession* inner, Text* error) {
  void* options = NULL;
  bool opened = checked(ort.CreateEnv(LOG_FATAL, "ort-lite", &inner->environment), error) &&
                checked(ort.CreateSessionOptions(&options), error) &&
                checked(ort.SetSessionGraphOptimizationLevel(options, OPTIMIZE_NOTHING), error) &&
                checked(ort.SetSessionLogSeverityLevel(options, LOG_FATAL), error) &&
                checked(ort.SetIntraOpNumThreads(options, 1), error) &&
                checked(ort.DisableMemPattern(options), error) && checked(ort.DisableCpuMemArena(options), error) &&
                checked(ort.CreateSessionFromArray(inner->environment, inner->model, inner->model_size, options,
                                                   &inner->session), error);
  if (options) ort.ReleaseSessionOptions(options);
  return opened;
}

static void close_model(InnerSession* inner) {
  if (inner->session) ort.ReleaseSession(inner->session);
  if (inner->environment) ort.ReleaseEnv(inner->environment);
  free(inner);
}

static InnerSession* find_or_open(const void* model, size_t size, Text* error) {
  for (InnerSession* inner = open_sessions; inner; inner = inner->next) {
    if (inner->model_size == size && !memcmp(inner->model, model, size)) return inner;
  }
  InnerSession* inner = calloc(1, sizeof *inner + size);
  if (!inner) {
    text_add(error, "MemoryError: out of memory");
    return NULL;
  }
  inner->model_size = size;
  memcpy(inner->model, model, size);
  if (!open_model(inner, error)) {
    close_model(inner);
    return NULL;
  }
  inner->next = open_sessions;
  return open_sessions = inner;
}

bool inner_session_attach(Node* node, const void* model, size_t size, Text* error) {
  pthread_mutex_lock(&lock);
  if ((node->inner = find_or_open(model, size, error))) node->inner->users++;
  pthread_mutex_unlock(&lock);
  return node->inner;
}

void inner_session_detach(Node* node) {
  if (!node->inner) return;
  pthread_mutex_lock(&lock);
  if (!--node->inner->users) {
    InnerSession** link = &open_sessions;
    while (*link != node->inner) link = &(*link)->next;
    *link = node->inner->next;
    close_model(node->inner);
  }
  pthread_mutex_unlock(&lock);
}

static bool copy_out(Call* call, int64_t position, const void* value) {
  Tensor result;
  if (!tensor_read(&result, value, &call->error)) return false;
  Tensor* output = call_allocate(call, position, result.shape, result.rank);
  if (!output) return false;
  if (output->type != result.type) {
    return text_add(&call->error, "TypeError: the region's nodes give %s as output %" PRId64, type_name(result.type),
                    position);
  }
  if (output->size) memcpy(output->data, result.data, (size_t)(output->size * output->itemsize));
  return true;
}

/* Each array has the inputs, and then the outputs. */
static bool run_with(Call* call, void** values, const char** names, char (*texts)[NAME_CAPACITY]) {
  const int64_t inputs = call->frame.input_count, outputs = call->frame.output_count;
  for (int64_t i = 0; i < inputs + outputs; i++) {
    snprintf(texts[i], NAME_CAPACITY, "%c%" PRId64, i < inputs ? 'x' : 'y', i < inputs ? i : i - inputs);
    names[i] = texts[i];
    values[i] = i < inputs ? call->frame.inputs[i].value : NULL;
  }
  Status* status = ort.Run(call->node->inner->session, NULL, names, (const void* const*)values, (size_t)inputs,
                           names + inputs, (size_t)outputs, values + inputs);
  if (status) text_add(&call->error, "ValueError: ");
  bool success = checked(status, &call->error);
  for (int64_t i = 0; i < outputs; i++) {
    success = success && copy_out(call, i, values[inputs + i]);
    if (values[inputs + i]) ort.ReleaseValue(values[inputs + i]);
  }
  return success;
}

bool inner_session_run(Call* call) {
  size_t count = (size_t)(call->frame.input_count + call->frame.output_count);
  void** values = malloc(count * sizeof *values);
  const char** names = malloc(count * sizeof *names);
  char (*texts)[NAME_CAPACITY] = malloc(count * sizeof *texts);
  bool success = values && names && texts ? run_with(call, values, names, texts)
                                          : text_add(&call->error, "MemoryError: out of memory");
  free(values);
  free(names);
  free(texts);
  return success;
}
