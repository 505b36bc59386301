/* The tables that `ort-lite export` generates for exported_host.c. */
#ifndef ORT_LITE_EXPORTED_H
#define ORT_LITE_EXPORTED_H

#include "core.h"

enum { LEVEL_AVX512 = 2, LEVEL_COUNT = 3, MATCH_ABSENT = 0, MATCH_ANY = -1 };

typedef struct {
  size_t operator_position;
  const int64_t* pattern;     /* a type, MATCH_ABSENT or MATCH_ANY for each input slot and attribute */
  Kernel builds[LEVEL_COUNT]; /* baseline, AVX2, AVX-512 */
  const void* inner_model;    /* of a region, for the shapes that its last kernel declines; or NULL */
  size_t inner_model_size;
} ExportedKernel;

extern const int64_t* const exported_descriptions[]; /* those of one domain stand together */
extern Operator* exported_operators[];
extern void* exported_domains[];
extern const size_t exported_operator_count;
extern const ExportedKernel exported_kernels[];
extern const size_t exported_kernel_count;
extern const int exported_level;       /* the lowest processor that runs the kernels */
extern const bool exported_is_blocked; /* whether the model has the runtime's blocked layout for that processor */
extern const char* const exported_disabled_optimizers; /* those that would change the model's results; or NULL */

#endif
