/* One run of one node: its inputs, its outputs and its error. All state lives on this stack. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#include "core.h"

enum { TENSORS_ON_STACK = 12, STRING_SIZE = 32 };

_Atomic bool runs_fail;

bool tensor_read(Tensor* tensor, const void* value, Text* error) {
  int type = 0;
  size_t rank = 0;
  const int64_t* shape = NULL;
  if (!checked(ort.GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank), error)) return false;
  if (rank > MAX_RANK) return text_add(error, "ValueError: a tensor has rank %zu, but the limit is %d", rank, MAX_RANK);
  uint64_t size = 1; /* unsigned: the dimensions of an empty tensor may overflow before its zero */
  for (size_t i = 0; i < rank; i++) size *= (uint64_t)shape[i];
  *tensor = (Tensor){NULL, (int64_t)size, (int64_t)rank, shape, type, type_itemsize(type), (void*)value};
  return type == TYPE_STRING || checked(ort.GetTensorMutableData(tensor->value, &tensor->data), error);
}

static bool overlaps_an_input(const Frame* frame, const Tensor* output) {
  uintptr_t start = (uintptr_t)output->data, stop = start + (uintptr_t)(output->size * output->itemsize);
  for (const Tensor* input = frame->inputs; input < frame->inputs + frame->input_count; input++) {
    uintptr_t from = (uintptr_t)input->data, to = from + (uintptr_t)(input->size * input->itemsize);
    if (start < to && from < stop) return true;
  }
  return false;
}

/* After a request that it cannot meet, the runtime's arena fails small ones too, so it gets none that is hopeless. */
static bool could_fit(uint64_t bytes) {
  struct rlimit cap;
  struct sysinfo machine;
  if (bytes < SURE_TO_FIT) return true;
  if (!getrlimit(RLIMIT_AS, &cap) && bytes > cap.rlim_cur) return false;
  return sysinfo(&machine) || bytes / machine.mem_unit <= (uint64_t)machine.totalram + machine.totalswap;
}

static bool check_output_shape(const int64_t* shape, int64_t rank, int64_t itemsize, Text* error) {
  if (rank > MAX_RANK) {
    return text_add(error, "ValueError: an output would have rank %" PRId64 ", but the limit is %d", rank, MAX_RANK);
  }
  int64_t bound = 64; /* more than any item's size, so no count of bytes overflows either */
  uint64_t bytes = (uint64_t)(itemsize ? itemsize : STRING_SIZE);
  for (int64_t i = 0; i < rank; i++) {
    if (shape[i] < 0) return text_add(error, "ValueError: an output would have the dimension %" PRId64, shape[i]);
    if (shape[i] && __builtin_mul_overflow(bound, shape[i], &bound)) {
      return text_add(error, "MemoryError: an output is too large: its size overflows");
    }
    bytes *= (uint64_t)shape[i];
  }
  return could_fit(bytes) ||
         text_add(error, "MemoryError: an output of %" PRIu64 " bytes is larger than the memory there is", bytes);
}

/* An output that the node leaves out or unnamed is computed and dropped. One block holds its shape and its data. */
static bool allocate_unwanted(Tensor* output, int64_t type, const int64_t* shape, int64_t rank, Text* error) {
  int64_t size = 1;
  for (int64_t i = 0; i < rank; i++) size *= shape[i];
  int64_t* block = malloc(MAX_RANK * sizeof(int64_t) + (size_t)(size * type_itemsize(type)));
  if (!block) return text_add(error, "MemoryError: an output cannot be allocated");
  for (int64_t i = 0; i < rank; i++) block[i] = shape[i];
  *output = (Tensor){block + MAX_RANK, size, rank, block, type, type_itemsize(type), NULL};
  return true;
}

static bool allocate(Call* call, int64_t position, const int64_t* shape, int64_t rank) {
  Text* error = &call->error;
  if (position < 0 || position >= call->frame.output_count) {
    return text_add(error, "IndexError: the node has no output %" PRId64, position);
  }
  Tensor* output = &call->frame.outputs[position];
  if (output->type) return text_add(error, "RuntimeError: output %" PRId64 " is allocated twice", position);
  if (!check_output_shape(shape, rank, type_itemsize(output_type(call->node->overload, position)), error)) return false;
  void* value = NULL;
  bool is_listed = position < call->node->output_count;
  Status* status =
      is_listed ? ort.KernelContext_GetOutput(call->context, (size_t)position, shape, (size_t)rank, &value) : NULL;
  if (status) text_add(error, "MemoryError: output %" PRId64 " cannot be allocated: ", position);
  if (!checked(status, error)) return false;
  if (!value) return allocate_unwanted(output, output_type(call->node->overload, position), shape, rank, error);
  if (!tensor_read(output, value, error)) return false;
  if (output->type != output_type(call->node->overload, position)) {
    return text_add(error, "TypeError: output %" PRId64 " is bound to a %s buffer, but is %s", position,
                    type_name(output->type), type_name(output_type(call->node->overload, position)));
  }
  if (!output->size || !overlaps_an_input(&call->frame, output)) return true;
  output->data = malloc((size_t)(output->size * output->itemsize));
  return output->data || text_add(error, "MemoryError: output %" PRId64 " cannot be allocated", position);
}

Tensor* call_allocate(Call* call, int64_t position, const int64_t* shape, int64_t rank) {
  return allocate(call, position, shape, rank) ? &call->frame.outputs[position] : NULL;
}

static bool read_inputs(Call* call) {
  for (int64_t i = 0; i < call->node->given_inputs; i++) {
    const void* value = NULL;
    if (!call->node->input_types[i]) continue;
    if (!checked(ort.KernelContext_GetInput(call->context, (size_t)i, &value), &call->error)) return false;
    if (!value) return text_add(&call->error, "ValueError: input %" PRId64 " has no value", i);
    if (!tensor_read(&call->frame.inputs[i], value, &call->error)) return false;
    if (call->frame.inputs[i].type != call->node->input_types[i]) {
      return text_add(&call->error, "TypeError: input %" PRId64 " is %s, but the model declares %s", i,
                      type_name(call->frame.inputs[i].type), type_name(call->node->input_types[i]));
    }
  }
  return true;
}

static bool finish_outputs(Call* call, bool success) {
  for (int64_t i = 0; i < call->frame.output_count; i++) {
    Tensor* output = &call->frame.outputs[i];
    void* destination = NULL;
    if (success && !output->type) {
      success = text_add(&call->error, "RuntimeError: the kernel did not allocate output %" PRId64, i);
    }
    if (!output->value) free((void*)output->shape);
    if (!output->value || !output->data) continue;
    if (!succeeded(ort.GetTensorMutableData(output->value, &destination)) || destination == output->data) continue;
    if (success) memcpy(destination, output->data, (size_t)(output->size * output->itemsize));
    free(output->data);
  }
  return success;
}

bool refuse_shapes(Call* call) {
  text_add(&call->error, "ValueError: there is no kernel for the node's attribute values with inputs of shape");
  for (const Tensor* input = call->frame.inputs; input < call->frame.inputs + call->frame.input_count; input++) {
    text_add(&call->error, " [");
    for (int64_t axis = 0; axis < input->rank; axis++) {
      text_add(&call->error, "%s%" PRId64, axis ? ", " : "", input->shape[axis]);
    }
    text_add(&call->error, "]");
  }
  return false;
}

static bool run(Call* call) {
  const Node* node = call->node;
  int32_t outcome = KERNEL_DECLINED;
  Kernel late;
  for (size_t i = 0; outcome == KERNEL_DECLINED && i < node->kernel_count; i++) {
    outcome = run_kernel(call, node->kernels[i]);
  }
  for (size_t i = 0; outcome == KERNEL_DECLINED && i < LATE_KERNELS && (late = node->late_kernels[i]); i++) {
    outcome = run_kernel(call, late);
  }
  if (outcome != KERNEL_DECLINED) return outcome == KERNEL_SUCCEEDED;
  return node->inner ? inner_session_run(call) : host_run(call);
}

Status* node_compute(void* created, void* context) {
  Node* node = created;
  int64_t slots = node->overload->op->output_count, outputs = node->output_count > slots ? node->output_count : slots;
  size_t count = (size_t)(node->input_count + outputs);
  Tensor few[TENSORS_ON_STACK];
  Tensor* tensors = count <= TENSORS_ON_STACK ? few : malloc(count * sizeof(Tensor));
  if (!tensors) return ort.CreateStatus(STATUS_FAIL, "MemoryError: out of memory");
  memset(tensors, 0, count * sizeof(Tensor));
  Call call; /* no initializer: that would clear the whole error buffer on every run */
  call.frame = (Frame){tensors, node->input_count, tensors + node->input_count, outputs, node->attributes};
  call.node = node;
  call.context = context;
  text_clear(&call.error);
  bool success = !runs_fail || text_add(&call.error, "RuntimeError: the interpreter is exiting");
  success = success && read_inputs(&call) && run(&call);
  success = finish_outputs(&call, success);
  if (tensors != few) free(tensors);
  return success ? NULL : node_error(node, &call.error);
}
