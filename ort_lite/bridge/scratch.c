/* A step's scratch memory. malloc may give freed pages back to the system, and each layer of a model would then fault
 * them in again. So a request is served by the first of these that can:
 *
 *   the step's own stack     shapes and the like
 *   a workspace              tiles. A thread mostly gets its last one back, which is still in its cache.
 *   the session's arena      whole arrays, which then share memory with the runtime's tensors
 *   malloc                   what is so large that it may fail, which the arena does not recover from
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "core.h"

enum { WORKSPACE_BYTES = 1 << 21, SHELF_BITS = 7, SHELVES = 1 << SHELF_BITS };

struct ScratchBlock {
  ScratchBlock* next;
  bool is_in_arena;
};

/* The workspaces that no step is using. There are only as many as have ever been in use at once. */
static struct {
  _Alignas(ALIGNMENT) _Atomic(char*) workspace;
} shelves[SHELVES];

static _Atomic(char*)* shelf_of_this_thread(size_t distance) {
  uint64_t hash = (uint64_t)pthread_self() * UINT64_C(0x9E3779B97F4A7C15);
  return &shelves[((hash >> (64 - SHELF_BITS)) + distance) % SHELVES].workspace;
}

static char* take_workspace(void) {
  char* workspace = NULL;
  for (size_t distance = 0; !workspace && distance < SHELVES; distance++) {
    _Atomic(char*)* shelf = shelf_of_this_thread(distance);
    if (*shelf) workspace = atomic_exchange(shelf, NULL);
  }
  return workspace ? workspace : aligned_alloc(ALIGNMENT, WORKSPACE_BYTES);
}

static void put_back(char* workspace) {
  for (size_t distance = 0; distance < SHELVES; distance++) {
    char* none = NULL;
    if (atomic_compare_exchange_strong(shelf_of_this_thread(distance), &none, workspace)) return;
  }
  free(workspace);
}

void scratch_begin(Scratch* scratch, void* arena) {
  scratch->arena = arena;
  scratch->workspace = NULL;
  scratch->blocks = NULL;
  scratch->small_used = scratch->workspace_used = 0;
}

static void* new_block(Scratch* scratch, size_t bytes) {
  size_t size = bytes + 2 * ALIGNMENT;
  void* memory = NULL;
  bool is_in_arena = size < SURE_TO_FIT && succeeded(ort.AllocatorAlloc(scratch->arena, size, &memory)) && memory;
  ScratchBlock* block = is_in_arena ? memory : malloc(size);
  if (!block) return NULL;
  *block = (ScratchBlock){scratch->blocks, is_in_arena};
  scratch->blocks = block;
  return (char*)block + 2 * ALIGNMENT - (uintptr_t)block % ALIGNMENT;
}

void* scratch_take(Scratch* scratch, size_t wanted) {
  size_t bytes = (wanted + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  if (scratch->small_used + bytes <= SMALL_SCRATCH) {
    scratch->small_used += bytes;
    return scratch->small + scratch->small_used - bytes;
  }
  if (scratch->workspace_used + bytes > WORKSPACE_BYTES) return new_block(scratch, bytes);
  if (!scratch->workspace && !(scratch->workspace = take_workspace())) return NULL;
  scratch->workspace_used += bytes;
  return scratch->workspace + scratch->workspace_used - bytes;
}

void scratch_end(Scratch* scratch) {
  if (scratch->workspace) put_back(scratch->workspace);
  for (ScratchBlock* block; (block = scratch->blocks);) {
    scratch->blocks = block->next;
    if (block->is_in_arena) {
      succeeded(ort.AllocatorFree(scratch->arena, block));
    } else {
      free(block);
    }
  }
}
