// The part of the HIP runtime that we call. It is compiled against HIP's own header, so ctypes'
// arguments arrive here through the real signatures. hip_double.py supplies the behaviour.
#include <hip/hip_runtime_api.h>
#include <stdint.h>

typedef uint64_t (*Handler)(const char* function, const uint64_t* arguments, int count);
Handler handler;
void* launch_keys[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, HIP_LAUNCH_PARAM_BUFFER_SIZE,
                       HIP_LAUNCH_PARAM_END};

#define WORD(argument) ((uint64_t)(argument))
#define FORWARD(...) \
  handler(__func__, (uint64_t[]){__VA_ARGS__}, sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t))

hipError_t hipGetDevice(int* device) { return FORWARD(WORD(device)); }

hipError_t hipSetDevice(int device) { return FORWARD(WORD(device)); }

hipError_t hipGetLastError(void) { return handler(__func__, 0, 0); }

const char* hipGetErrorString(hipError_t error) { return (const char*)FORWARD(WORD(error)); }

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  return FORWARD(WORD(module), WORD(image));
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return FORWARD(WORD(function), WORD(module), WORD(name));
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y,
                                 unsigned grid_z, unsigned block_x, unsigned block_y,
                                 unsigned block_z, unsigned shared_bytes, hipStream_t stream,
                                 void** parameters, void** extra) {
  return FORWARD(WORD(function), grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
                 WORD(stream), WORD(parameters), WORD(extra));
}
