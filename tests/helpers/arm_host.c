/* Serves sessions of ONNX Runtime to emulation.py, over standard input and output.
 *
 * Everything travels as 64-bit words, and as blocks of bytes with their length in front. Every reply starts with
 * an error message, which is empty on success. Tensors end at a page that cannot be touched. */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OPEN, RUN, CLOSE, MAX_RANK = 32 };

static const OrtApi* ort;
static OrtEnv* environment;
static OrtMemoryInfo* memory;

static void must(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

static void read_into(void* data, size_t size) {
  if (fread(data, 1, size, stdin) != size) _exit(0); /* the tests are over */
}

static int64_t read_word(void) {
  int64_t word;
  read_into(&word, sizeof word);
  return word;
}

static char* read_block(size_t* size) {
  size_t length = read_word();
  char* block = calloc(length + 1, 1);
  read_into(block, length);
  if (size) *size = length;
  return block;
}

static void write_word(int64_t word) { fwrite(&word, sizeof word, 1, stdout); }

static void write_block(const void* data, size_t size) {
  write_word(size);
  if (size) fwrite(data, 1, size, stdout);
}

static bool reply(OrtStatus* status) {
  const char* message = status ? ort->GetErrorMessage(status) : "";
  write_block(message, strlen(message));
  ort->ReleaseStatus(status);
  return !status;
}

typedef struct {
  int64_t type, rank, shape[MAX_RANK];
  size_t size, mapped;
  char *mapping, *data;
} Tensor;

static OrtValue* allocate_before_guard(Tensor* tensor) {
  size_t page = getpagesize();
  tensor->mapped = (tensor->size + page - 1) / page * page + page;
  tensor->mapping = mmap(NULL, tensor->mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* guard = tensor->mapping + tensor->mapped - page;
  if (tensor->mapping == MAP_FAILED || mprotect(guard, page, PROT_NONE)) abort();
  tensor->data = memset(guard - tensor->size, 0xFF, tensor->size); /* NaN, where nothing is written */
  OrtValue* value;
  must(ort->CreateTensorWithDataAsOrtValue(memory, tensor->data, tensor->size, tensor->shape, tensor->rank,
                                           tensor->type, &value));
  return value;
}

static OrtValue* read_tensor(Tensor* tensor) {
  tensor->type = read_word();
  tensor->rank = read_word() / sizeof(int64_t);
  read_into(tensor->shape, tensor->rank * sizeof(int64_t));
  tensor->size = read_word();
  OrtValue* value = allocate_before_guard(tensor);
  read_into(tensor->data, tensor->size);
  return value;
}

static void write_tensor(const Tensor* tensor) {
  write_word(tensor->type);
  write_block(tensor->shape, tensor->rank * sizeof(int64_t));
  write_block(tensor->data, tensor->size);
}

/* Releases the value, and gives a blank one of its type and shape. */
static OrtValue* replace_with_guarded(OrtValue* value, Tensor* tensor) {
  ONNXTensorElementDataType type;
  const int64_t* shape;
  size_t rank;
  must(ort->GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
  must(ort->GetTensorSizeInBytes(value, &tensor->size));
  tensor->type = type;
  tensor->rank = rank;
  for (size_t axis = 0; axis < rank; axis++) tensor->shape[axis] = shape[axis];
  ort->ReleaseValue(value);
  return allocate_before_guard(tensor);
}

static void open_session(void) {
  size_t size;
  int threads = read_word();
  char* library = read_block(NULL);
  char* model = read_block(&size);
  OrtSessionOptions* options;
  OrtSession* session;
  must(ort->CreateSessionOptions(&options));
  must(ort->SetIntraOpNumThreads(options, threads));
  must(ort->AddSessionConfigEntry(options, "session.intra_op.allow_spinning", "0"));
  OrtStatus* status = ort->RegisterCustomOpsLibrary_V2(options, library);
  if (!status) status = ort->CreateSessionFromArray(environment, model, size, options, &session);
  if (reply(status)) write_word((intptr_t)session);
  ort->ReleaseSessionOptions(options);
  free(library);
  free(model);
}

/* The first run finds the outputs' shapes, and the second writes into guarded outputs. */
static void run_session(void) {
  OrtSession* session = (OrtSession*)read_word();
  size_t inputs = read_word();
  size_t count = inputs + read_word();
  const char** names = calloc(count, sizeof *names);
  OrtValue** values = calloc(count, sizeof *values);
  Tensor* tensors = calloc(count, sizeof *tensors);
  for (size_t i = 0; i < count; i++) names[i] = read_block(NULL);
  for (size_t i = 0; i < inputs; i++) values[i] = read_tensor(&tensors[i]);
  const OrtValue* const* given = (const OrtValue* const*)values;
  OrtStatus* status = ort->Run(session, NULL, names, given, inputs, names + inputs, count - inputs, values + inputs);
  if (reply(status)) {
    for (size_t i = inputs; i < count; i++) values[i] = replace_with_guarded(values[i], &tensors[i]);
    must(ort->Run(session, NULL, names, given, inputs, names + inputs, count - inputs, values + inputs));
    for (size_t i = inputs; i < count; i++) write_tensor(&tensors[i]);
  }
  for (size_t i = 0; i < count; i++) {
    ort->ReleaseValue(values[i]);
    if (tensors[i].mapping) munmap(tensors[i].mapping, tensors[i].mapped);
    free((void*)names[i]);
  }
  free(names);
  free(values);
  free(tensors);
}

int main(void) {
  ort = OrtGetApiBase()->GetApi(24);
  must(ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "arm", &environment));
  must(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
  for (;;) {
    int64_t request = read_word();
    if (request == OPEN) open_session();
    if (request == RUN) run_session();
    if (request == CLOSE) ort->ReleaseSession((OrtSession*)read_word());
    fflush(stdout);
  }
}
