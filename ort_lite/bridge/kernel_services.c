/* What a compiled kernel may ask for: outputs, scratch memory, threads, a way to fail, and whether to stop. */
#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "core.h"

/* In simple operations: the work that repays waking the pool, and the least that one task gets. */
enum { SHARED_COST = 1 << 16, TASK_COST = 1 << 14, MAX_TASKS = 128 };

/* In nanoseconds. To ask Python takes the GIL, for which a busy thread may make us wait 5 ms. */
enum { BETWEEN_QUESTIONS = 100000000, LONGEST_SPIN = 1000000, NAP = 200000 };

bool (*host_lets_run_go_on)(Text* reason);

/* Whether one run of a kernel is to stop. Only the run's own thread asks the host, since only it gets signals. */
typedef struct {
  pthread_t thread;
  int64_t last_asked; /* 0 until the kernel first polls */
  _Atomic bool is_stopped;
  Text reason;
} Watch;

/* The resize step, or one task of a run step. Its scratch memory ends with it. */
typedef struct Step {
  Call* call; /* NULL in a task */
  void* pool; /* the runtime's context, or NULL if other threads are at work: its pool does not nest */
  Text* error;
  Watch* watch;
  const _Atomic int64_t* first_failure; /* of the job whose task this is, if the threads share it */
  int64_t task;
  struct Step* outer;
  Scratch scratch;
} Step;

#ifdef __aarch64__
/* Not a key: a library that was linked with glibc 2.34 or later would need that version, and many boards lack it. */
static _Thread_local Step* this_threads_step;

static Step* current_step(void) { return this_threads_step; }

static bool set_current_step(Step* step) {
  this_threads_step = step;
  return true;
}
#else
/* A key, since here _Thread_local would make an exported library depend on the dynamic loader. */
static pthread_key_t step_key;
static bool has_key;

__attribute__((constructor)) static void create_key(void) { has_key = !pthread_key_create(&step_key, NULL); }

__attribute__((destructor)) static void delete_key(void) {
  if (has_key) pthread_key_delete(step_key);
}

static Step* current_step(void) { return has_key ? pthread_getspecific(step_key) : NULL; }

static bool set_current_step(Step* step) { return has_key && !pthread_setspecific(step_key, step); }
#endif

static bool step_begin(Step* step, Call* call, Watch* watch, void* arena, Text* error) {
  step->call = call;
  step->pool = call ? call->context : NULL;
  step->watch = watch;
  step->first_failure = NULL;
  step->error = error;
  step->outer = current_step();
  scratch_begin(&step->scratch, arena);
  return set_current_step(step) || text_add(error, "MemoryError: no thread-local storage is left");
}

static bool step_end(Step* step, int32_t status) {
#ifdef __x86_64__
  __builtin_ia32_sfence(); /* orders the stores that went past the cache; on Arm the pool's own barriers do */
#endif
  scratch_end(&step->scratch);
  set_current_step(step->outer);
  if (status && !step->error->length) text_add(step->error, "RuntimeError: the kernel failed without a message");
  return !status;
}

int32_t run_kernel(Call* call, Kernel kernel) {
  Step step;
  Watch watch; /* no initializer: that would clear its whole text */
  watch.thread = pthread_self();
  watch.last_asked = 0;
  atomic_init(&watch.is_stopped, false);
  if (!step_begin(&step, call, &watch, call->node->arena, &call->error)) return KERNEL_FAILED;
  int32_t status = kernel(&call->frame);
  bool is_declined = status == KERNEL_DECLINED;
  return !step_end(&step, is_declined ? 0 : status) ? KERNEL_FAILED : is_declined ? KERNEL_DECLINED : KERNEL_SUCCEEDED;
}

Tensor* ort_lite_allocate(int64_t position, const int64_t* shape, int64_t rank) {
  Step* step = current_step();
  if (step->call) return call_allocate(step->call, position, shape, rank);
  text_add(step->error, "RuntimeError: allocate outputs in the resize step, not in a run step");
  return NULL;
}

void* ort_lite_scratch(int64_t count, int64_t itemsize) {
  Step* step = current_step();
  bool is_sane = count >= 0 && count < (INT64_C(1) << 56);
  void* memory = is_sane ? scratch_take(&step->scratch, (size_t)(count * itemsize)) : NULL;
  if (!memory) text_add(step->error, "MemoryError: cannot allocate %" PRId64 " items of scratch memory", count);
  return memory;
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void ask_host(Watch* watch) {
  if (!host_lets_run_go_on || !pthread_equal(watch->thread, pthread_self()) || watch->is_stopped) return;
  int64_t time = now();
  if (!watch->last_asked) watch->last_asked = time;
  if (time - watch->last_asked < BETWEEN_QUESTIONS) return;
  text_clear(&watch->reason);
  watch->is_stopped = runs_fail ? !text_add(&watch->reason, "RuntimeError: the interpreter is exiting")
                                : !host_lets_run_go_on(&watch->reason);
  watch->last_asked = now();
}

static bool has_stopped(Step* step) {
  if (!step->watch->is_stopped) return false;
  *step->error = step->watch->reason;
  return true;
}

int32_t ort_lite_poll(void) {
  Step* step = current_step();
  ask_host(step->watch);
  if (has_stopped(step)) return 1;
  /* In the body's own order, a loop after an error would never have begun. */
  for (; step && !step->call; step = step->outer) {
    if (step->first_failure && *step->first_failure < step->task) return 1;
  }
  return 0;
}

typedef struct {
  Task task;
  const void* arguments;
  int64_t items, tasks;
  Text* error;
  void *pool, *arena;
  Watch* watch;
  _Atomic int64_t first_failure, taken, finished;
  _Atomic int64_t turns_of_pool; /* calls of run_watched_tasks so far */
  _Atomic bool has_watcher;
  pthread_mutex_t failure_lock;
} Job;

static int64_t task_start(const Job* job, int64_t index) {
  int64_t longer = job->items % job->tasks;
  return job->items / job->tasks * index + (index < longer ? index : longer);
}

/* The earliest task's error is the one reported, so it does not depend on the threads' timing. */
static void run_task(void* shared, size_t position) {
  Job* job = shared;
  int64_t index = (int64_t)position;
  if (index > job->first_failure) return;
  Text error;
  text_clear(&error);
  Step step;
  if (step_begin(&step, NULL, job->watch, job->arena, &error)) {
    step.first_failure = &job->first_failure;
    step.task = index;
    step.pool = job->pool;
    if (step_end(&step, job->task(job->arguments, task_start(job, index), task_start(job, index + 1)))) return;
  }
  pthread_mutex_lock(&job->failure_lock);
  if (index < job->first_failure) {
    job->first_failure = index;
    *job->error = error;
  }
  pthread_mutex_unlock(&job->failure_lock);
}

/* For tasks that may never end. The run's own thread waits for them here, where it can still ask the host. */
static void run_watched_tasks(void* shared, size_t unused) {
  (void)unused;
  Job* job = shared;
  bool is_watcher = pthread_equal(job->watch->thread, pthread_self());
  job->turns_of_pool++;
  if (is_watcher) job->has_watcher = true;
  for (int64_t index; (index = job->taken++) < job->tasks; job->finished++) run_task(job, (size_t)index);
  if (!is_watcher) {
    /* If the others used up all the turns, the run's own thread would never get here. */
    while (!job->has_watcher && job->finished < job->tasks && job->turns_of_pool < MAX_TASKS) sched_yield();
    return;
  }
  for (int64_t start = now(); job->finished < job->tasks; ask_host(job->watch)) {
    if (now() - start < LONGEST_SPIN) {
      sched_yield();
    } else {
      nanosleep(&(struct timespec){0, NAP}, NULL);
    }
  }
}

static int64_t count_tasks(int64_t items, int64_t cost) {
  double total = (double)items * (double)(cost > 1 ? cost : 1);
  int64_t tasks = 1; /* a power of two shares evenly among the usual thread counts */
  while (total >= SHARED_COST && tasks < MAX_TASKS && 2 * tasks * TASK_COST <= total) tasks *= 2;
  return tasks < items ? tasks : items;
}

int32_t ort_lite_parallel(Task task, const void* arguments, int64_t items, int64_t cost) {
  if (items <= 0) return 0;
  Step* step = current_step();
  int64_t tasks = step->pool ? count_tasks(items, cost) : 1;
  Job job = {task, arguments, items, tasks, step->error, items == 1 ? step->pool : NULL, step->scratch.arena,
             step->watch, INT64_MAX, 0, 0, 0, false, PTHREAD_MUTEX_INITIALIZER};
  if (tasks == 1) {
    run_task(&job, 0);
  } else {
    bool is_watched = step->watch->last_asked;
    Status* status = ort.KernelContext_ParallelFor(step->pool, is_watched ? run_watched_tasks : run_task,
                                                   is_watched ? MAX_TASKS : (size_t)tasks, 0, &job);
    if (!checked(status, step->error)) return 1;
  }
  return has_stopped(step) || job.first_failure != INT64_MAX;
}

static void add_detail(Text* text, const Detail* detail) {
  switch (detail->kind) {
    case 'i':
      text_add(text, "%" PRId64, detail->integer);
      break;
    case 'u':
      text_add(text, "%" PRIu64, (uint64_t)detail->integer);
      break;
    case 'f': /* printf gives a NaN a sign, and Python does not */
      if (detail->real == detail->real) {
        text_add(text, "%.9g", detail->real);
      } else {
        text_add(text, "nan");
      }
      break;
    case 's':
      text_add(text, "%s", (const char*)detail->pointer);
      break;
    case 't':
      text_add(text, "%s", type_name(detail->integer));
      break;
    default:
      text_add(text, "[");
      for (int64_t i = 0; i < detail->length; i++) {
        text_add(text, "%s%" PRId64, i ? ", " : "", ((const int64_t*)detail->pointer)[i]);
      }
      text_add(text, "]");
  }
}

void ort_lite_fail(const char* template_text, const Detail* details, int64_t count) {
  Text* error = current_step()->error;
  const char* gap;
  for (int64_t i = 0; i < count && (gap = strstr(template_text, "{}")); i++) {
    text_add(error, "%.*s", (int)(gap - template_text), template_text);
    add_detail(error, &details[i]);
    template_text = gap + 2;
  }
  text_add(error, "%s", template_text);
}
