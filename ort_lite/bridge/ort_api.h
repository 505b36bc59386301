/* The part of ONNX Runtime's C interface that the bridge uses.
 *
 * The runtime's wheel ships no header. Its OrtApi is a table of function pointers that only
 * grows at its end, so each function is named here with its position. The runtime's objects are
 * all opaque, and are passed as void pointers. test_bridge_abi.py checks this file against
 * the real header. */
#ifndef ORT_LITE_ORT_API_H
#define ORT_LITE_ORT_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Status Status; /* NULL means success */

enum { API_VERSION = 24, API_VERSION_WITH_STRING_LISTS = 25, STRING_LIST_SLOT = 417 };
enum { STATUS_FAIL = 1, LOG_FATAL = 4, OPTIMIZE_NOTHING = 0, DEFAULT_MEMORY = 0 };
enum { TYPE_FLOAT32 = 1, TYPE_INT64 = 7, TYPE_STRING = 8, TYPE_FLOAT64 = 11, TYPE_COUNT = 21 };
enum { SLOT_REQUIRED, SLOT_OPTIONAL, SLOT_VARIADIC };
enum { ATTR_INT = 1, ATTR_INTS, ATTR_FLOAT, ATTR_FLOATS, ATTR_STRING, ATTR_STRINGS, ATTR_TENSOR = 8 };

#define API_FUNCTIONS(F)                                                                           \
  F(0, Status*, CreateStatus, (int, const char*))                                                  \
  F(2, const char*, GetErrorMessage, (const Status*))                                              \
  F(3, Status*, CreateEnv, (int, const char*, void**))                                             \
  F(8, Status*, CreateSessionFromArray, (const void*, const void*, size_t, const void*, void**))   \
  F(9, Status*, Run,                                                                               \
    (void*, const void*, const char* const*, const void* const*, size_t, const char* const*,       \
     size_t, void**))                                                                              \
  F(10, Status*, CreateSessionOptions, (void**))                                                   \
  F(17, Status*, DisableMemPattern, (void*))                                                       \
  F(19, Status*, DisableCpuMemArena, (void*))                                                      \
  F(22, Status*, SetSessionLogSeverityLevel, (void*, int))                                         \
  F(23, Status*, SetSessionGraphOptimizationLevel, (void*, int))                                   \
  F(24, Status*, SetIntraOpNumThreads, (void*, int))                                               \
  F(26, Status*, CreateCustomOpDomain, (const char*, void**))                                      \
  F(27, Status*, CustomOpDomain_Add, (void*, const void*))                                         \
  F(28, Status*, AddCustomOpDomain, (void*, void*))                                                \
  F(51, Status*, GetTensorMutableData, (void*, void**))                                            \
  F(55, Status*, CastTypeInfoToTensorInfo, (const void*, const void**))                            \
  F(57, Status*, CreateTensorTypeAndShapeInfo, (void**))                                           \
  F(58, Status*, SetTensorElementType, (void*, int))                                               \
  F(59, Status*, SetDimensions, (void*, const int64_t*, size_t))                                   \
  F(60, Status*, GetTensorElementType, (const void*, int*))                                        \
  F(61, Status*, GetDimensionsCount, (const void*, size_t*))                                       \
  F(62, Status*, GetDimensions, (const void*, int64_t*, size_t))                                   \
  F(63, Status*, GetSymbolicDimensions, (const void*, const char**, size_t))                       \
  F(75, Status*, AllocatorAlloc, (void*, size_t, void**))                                          \
  F(76, Status*, AllocatorFree, (void*, void*))                                                    \
  F(78, Status*, GetAllocatorWithDefaultOptions, (void**))                                         \
  F(85, Status*, KernelInfoGetAttribute_float, (const void*, const char*, float*))                 \
  F(86, Status*, KernelInfoGetAttribute_int64, (const void*, const char*, int64_t*))               \
  F(87, Status*, KernelInfoGetAttribute_string, (const void*, const char*, char*, size_t*))        \
  F(90, Status*, KernelContext_GetInput, (const void*, size_t, const void**))                      \
  F(91, Status*, KernelContext_GetOutput, (void*, size_t, const int64_t*, size_t, void**))         \
  F(92, void, ReleaseEnv, (void*))                                                                 \
  F(93, void, ReleaseStatus, (Status*))                                                            \
  F(95, void, ReleaseSession, (void*))                                                             \
  F(96, void, ReleaseValue, (void*))                                                               \
  F(98, void, ReleaseTypeInfo, (void*))                                                            \
  F(99, void, ReleaseTensorTypeAndShapeInfo, (void*))                                              \
  F(100, void, ReleaseSessionOptions, (void*))                                                     \
  F(127, Status*, GetStringTensorElementLength, (const void*, size_t, size_t*))                    \
  F(128, Status*, GetStringTensorElement, (const void*, size_t, size_t, void*))                    \
  F(130, Status*, AddSessionConfigEntry, (void*, const char*, const char*))                        \
  F(132, void, ReleaseAllocator, (void*))                                                          \
  F(162, Status*, KernelInfoGetAttributeArray_float, (const void*, const char*, float*, size_t*))  \
  F(163, Status*, KernelInfoGetAttributeArray_int64, (const void*, const char*, int64_t*, size_t*))\
  F(230, Status*, KernelInfo_GetInputCount, (const void*, size_t*))                                \
  F(231, Status*, KernelInfo_GetOutputCount, (const void*, size_t*))                               \
  F(232, Status*, KernelInfo_GetInputName, (const void*, size_t, char*, size_t*))                  \
  F(233, Status*, KernelInfo_GetOutputName, (const void*, size_t, char*, size_t*))                 \
  F(234, Status*, KernelInfo_GetInputTypeInfo, (const void*, size_t, void**))                      \
  F(236, Status*, KernelInfoGetAttribute_tensor, (const void*, const char*, void*, void**))        \
  F(244, Status*, KernelInfo_GetNodeName, (const void*, char*, size_t*))                           \
  F(249, Status*, KernelInfoGetConstantInput_tensor, (const void*, size_t, int*, const void**))    \
  F(252, Status*, GetResizedStringTensorElementBuffer, (void*, size_t, size_t, char**))            \
  F(267, Status*, ShapeInferContext_GetInputCount, (const void*, size_t*))                         \
  F(268, Status*, ShapeInferContext_GetInputTypeShape, (const void*, size_t, void**))              \
  F(269, Status*, ShapeInferContext_GetAttribute, (const void*, const char*, const void**))        \
  F(270, Status*, ShapeInferContext_SetOutputTypeShape, (const void*, size_t, const void*))        \
  F(271, Status*, SetSymbolicDimensions, (void*, const char**, size_t))                            \
  F(272, Status*, ReadOpAttr, (const void*, int, void*, size_t, size_t*))                          \
  F(274, Status*, KernelContext_ParallelFor,                                                       \
    (const void*, void (*)(void*, size_t), size_t, size_t, void*))                                 \
  F(278, Status*, KernelInfoGetAllocator, (const void*, int, void**))                              \
  F(297, const char*, GetKeyValue, (const void*, const char*))                                     \
  F(298, void, GetKeyValuePairs, (const void*, const char* const**, const char* const**, size_t*)) \
  F(300, void, ReleaseKeyValuePairs, (void*))                                                      \
  F(363, Status*, OpAttr_GetType, (const void*, int*))                                             \
  F(379, Status*, GetSessionOptionsConfigEntries, (const void*, void**))                           \
  F(390, bool, TensorTypeAndShape_HasShape, (const void*))                                         \
  F(391, Status*, KernelInfo_GetConfigEntries, (const void*, void**))                              \
  F(414, Status*, GetTensorElementTypeAndShapeDataReference,                                       \
    (const void*, int*, const int64_t**, size_t*))

typedef struct {
#define DECLARE(slot, result, name, parameters) result(*name) parameters;
  API_FUNCTIONS(DECLARE)
#undef DECLARE
  /* NULL on ONNX Runtime 1.24. */
  Status* (*KernelInfoGetAttributeArray_string)(const void*, const char*, void*, char***, size_t*);
} Api;

typedef void (*AnyFunction)(void);

typedef struct {
  const AnyFunction* (*GetApi)(uint32_t version);
  const char* (*GetVersionString)(void);
} ApiBase;

typedef struct CustomOp CustomOp;
struct CustomOp {
  uint32_t version;
  AnyFunction CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  int (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  int (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  AnyFunction KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  Status* (*CreateKernelV2)(const CustomOp*, const void*, const void*, void**);
  Status* (*KernelComputeV2)(void*, void*);
  Status* (*InferOutputShapeFn)(const CustomOp*, void*);
  AnyFunction GetStartVersion;
  AnyFunction GetEndVersion;
  AnyFunction GetMayInplace;
  AnyFunction ReleaseMayInplace;
  AnyFunction GetAliasMap;
  AnyFunction ReleaseAliasMap;
};

#endif
