/* The init step: reads a node once, checks its types and lets the host choose its code. */
#include <inttypes.h>
#include <stdlib.h>

#include "core.h"

static char* read_name(const void* info) {
  size_t size = 0;
  bool named = succeeded(ort.KernelInfo_GetNodeName(info, NULL, &size)) && size > 1;
  if (!named && !succeeded(ort.KernelInfo_GetOutputName(info, 0, NULL, &size))) size = 1;
  char* name = calloc(size, 1);
  if (name) {
    succeeded(named ? ort.KernelInfo_GetNodeName(info, name, &size)
                    : ort.KernelInfo_GetOutputName(info, 0, name, &size));
  }
  return name;
}

static bool read_input_type(const void* info, size_t position, int64_t* type, Text* error) {
  size_t name_size = 0;
  if (!checked(ort.KernelInfo_GetInputName(info, position, NULL, &name_size), error)) return false;
  if (name_size <= 1) return true;
  void* type_info = NULL;
  const void* tensor_info = NULL;
  int code = 0;
  if (!checked(ort.KernelInfo_GetInputTypeInfo(info, position, &type_info), error)) return false;
  bool read = checked(ort.CastTypeInfoToTensorInfo(type_info, &tensor_info), error) &&
              (tensor_info || text_add(error, "TypeError: input %zu is not a tensor", position)) &&
              checked(ort.GetTensorElementType(tensor_info, &code), error);
  ort.ReleaseTypeInfo(type_info);
  *type = code;
  return read;
}

static bool refuse_type(const Slot* slot, int64_t type, Text* error) {
  text_add(error, "TypeError: input '%s' is %s, but must be ", slot->name, type_name(type));
  int64_t remaining = slot->allowed;
  for (int64_t code = 1; remaining; code++) {
    if (!(remaining >> code & 1)) continue;
    remaining ^= INT64_C(1) << code;
    bool one_left = !(remaining & (remaining - 1));
    text_add(error, "%s%s", type_name(code), !remaining ? "" : one_left ? " or " : ", ");
  }
  return false;
}

static bool check_input_type(const Node* node, int64_t position, Text* error) {
  const Operator* op = node->overload->op;
  const Slot* slot = input_slot(op, position);
  int64_t type = node->input_types[position];
  if (!type) {
    return slot->kind == SLOT_OPTIONAL || text_add(error, "TypeError: input '%s' is missing", slot->name);
  }
  if (type >= TYPE_COUNT || !(slot->allowed >> type & 1)) return refuse_type(slot, type, error);
  for (int64_t earlier = 0; slot->variable >= 0 && earlier < position; earlier++) {
    const Slot* other = input_slot(op, earlier);
    int64_t other_type = node->input_types[earlier];
    if (other->variable != slot->variable || !other_type) continue;
    return other_type == type ||
           text_add(error, "TypeError: input '%s' is %s, but must have the type of '%s', %s",
                    slot->name, type_name(type), other->name, type_name(other_type));
  }
  return true;
}

static bool read_node(Node* node, const void* info, Text* error) {
  const Operator* op = node->overload->op;
  size_t inputs = 0, outputs = 0;
  node->name = read_name(info);
  if (!checked(ort.KernelInfo_GetInputCount(info, &inputs), error) ||
      !checked(ort.KernelInfo_GetOutputCount(info, &outputs), error)) {
    return false;
  }
  if (inputs > MAX_SLOTS || outputs > MAX_SLOTS) {
    return text_add(error, "ValueError: it has %zu inputs and %zu outputs, but the limit is %d of each",
                    inputs, outputs, MAX_SLOTS);
  }
  bool variadic = op->input_count && input_slot(op, MAX_SLOTS)->kind == SLOT_VARIADIC;
  int64_t fixed = op->input_count - variadic;
  node->given_inputs = (int64_t)inputs;
  node->input_count = node->given_inputs > fixed ? node->given_inputs : fixed;
  node->output_count = (int64_t)outputs;
  node->input_types = calloc((size_t)node->input_count + 1, sizeof(int64_t));
  if (!node->name || !node->input_types) return text_add(error, "MemoryError: out of memory");
  for (int64_t i = 0; i < node->input_count; i++) {
    if (i < node->given_inputs && !read_input_type(info, (size_t)i, &node->input_types[i], error)) return false;
    if (!check_input_type(node, i, error)) return false;
  }
  return checked(ort.KernelInfoGetAllocator(info, DEFAULT_MEMORY, &node->arena), error) &&
         attributes_read(node, info, error);
}

Status* node_create(const CustomOp* table, const void* api, const void* info, void** created) {
  (void)api;
  Node* node = calloc(1, sizeof *node);
  *created = NULL;
  if (!node) return ort.CreateStatus(STATUS_FAIL, "MemoryError: out of memory");
  node->overload = (const Overload*)table;
  Text error;
  text_clear(&error);
  if (read_node(node, info, &error) && host_bind(node, info, &error)) {
    *created = node;
    return NULL;
  }
  Status* status = node_error(node, &error);
  node_destroy(node);
  return status;
}

bool node_add_kernel(Node* node, Kernel kernel, Text* error) {
  Kernel* kernels = realloc(node->kernels, (node->kernel_count + 1) * sizeof(Kernel));
  if (!kernels) return text_add(error, "MemoryError: out of memory");
  node->kernels = kernels;
  node->kernels[node->kernel_count++] = kernel;
  return true;
}

void node_add_late_kernel(Node* node, Kernel kernel) {
  node->late_kernels[node->late_kernels_added++ % LATE_KERNELS] = kernel;
}

void node_destroy(void* created) {
  Node* node = created;
  if (!node) return;
  host_release(node);
  inner_session_detach(node);
  attributes_free(node);
  if (node->arena) ort.ReleaseAllocator(node->arena);
  free(node->kernels);
  free(node->input_types);
  free(node->name);
  free(node);
}
