// As much of the CUDA driver and of NVRTC as Collage calls. A binary is a shared library.
// Its clock runs nothing, and counts a microsecond for each launch.

#include <dlfcn.h>
#include <elf.h>

#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <mutex>
#include <sstream>
#include <utility>
#include <vector>

#include "tensor_map.h"

using Work = std::function<void()>;
using Graph = std::vector<Work>;
namespace fs = std::filesystem;

void run_kernel(const Work& kernel, int blocks, int size, int cluster, int shared_bytes);

namespace {

struct Stream { Graph* captured = nullptr; bool is_timed = false; double launches = 0; };
struct LaunchConfig { unsigned grid[3], block[3], shared_bytes; Stream* stream; };
struct Program { fs::path folder; std::string result; };
constexpr int INVALID_VALUE = 1, NOT_FOUND = 500;

std::string contents(const fs::path& path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }

int allocate(void** p, size_t size) {
  *p = memset(aligned_alloc(256, size + 256 - size % 256), -1, size);
  return 0;
}

}  // namespace

int enqueue(void* handle, const Work& work) {
  static std::mutex turn;
  auto& stream = *static_cast<Stream*>(handle);
  const std::lock_guard lock(turn);
  if (stream.captured) stream.captured->push_back(work);
  else if (stream.is_timed) ++stream.launches;
  else work();
  return 0;
}

extern "C" {

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  return (*function = dlsym(RTLD_DEFAULT, name)) ? 0 : NOT_FOUND;
}
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGet(int* device, int) { return *device = 0; }
// With two multiprocessors, the blocks of a small product take several tiles.
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? 9 : attribute == 16 ? 2 : 0, 0; }
int cuDeviceGetName(char* name, int size, int) { return strncpy(name, "emulated GPU", size), 0; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = context, 0; }
int cuCtxSetCurrent(void*) { return 0; }
int cuMemAlloc(void** p, size_t size) { return allocate(p, size); }
int cuMemAllocHost(void** p, size_t size) { return allocate(p, size); }
int cuMemFree(void* p) { return free(p), 0; }
int cuMemFreeHost(void* p) { return free(p), 0; }
int cuMemcpyHtoDAsync(void* to, void* source, size_t size, void*) { return memcpy(to, source, size), 0; }
int cuMemcpyDtoHAsync(void* to, void* source, size_t size, void*) { return memcpy(to, source, size), 0; }
int cuMemcpyDtoDAsync(void* to, void* source, size_t size, void*) { return memcpy(to, source, size), 0; }
int cuMemsetD8Async(void* to, unsigned char byte, size_t size, void*) { return memset(to, byte, size), 0; }
int cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream, 0; }
int cuStreamDestroy(Stream* stream) { return delete stream, 0; }
int cuStreamSynchronize(Stream*) { return 0; }
int cuStreamBeginCapture(Stream* stream, int) { return stream->captured = new Graph, 0; }
int cuStreamEndCapture(Stream* stream, Graph** graph) { return *graph = std::exchange(stream->captured, nullptr), 0; }
int cuGraphInstantiateWithFlags(Graph** copy, Graph* graph, unsigned long long) { return *copy = new Graph(*graph), 0; }
int cuGraphDestroy(Graph* graph) { return delete graph, 0; }
int cuGraphExecDestroy(Graph* graph) { return delete graph, 0; }
int cuGraphLaunch(Graph* graph, Stream* stream) {
  for (const Work& work : *graph) enqueue(stream, work);
  return 0;
}
int cuEventCreate(double** event, unsigned) { return *event = new double, 0; }
int cuEventDestroy(double* event) { return delete event, 0; }
int cuEventRecord(double* event, Stream* stream) { return stream->is_timed ^= true, *event = stream->launches, 0; }
int cuEventElapsedTime(float* milliseconds, double* start, double* end) { return *milliseconds = (*end - *start) / 1000, 0; }

int cuModuleLoadData(void** module, const Elf64_Ehdr* image) {
  std::string path = fs::temp_directory_path() / "kernelXXXXXX";
  close(mkstemp(path.data()));
  std::ofstream(path).write(reinterpret_cast<const char*>(image), image->e_shoff + image->e_shnum * image->e_shentsize);
  *module = dlopen(path.c_str(), RTLD_NOW);
  fs::remove(path);
  return *module ? 0 : INVALID_VALUE;
}
int cuModuleUnload(void* module) { return dlclose(module); }
int cuModuleGetFunction(void** function, void* module, const char*) { return *function = module, 0; }
int cuFuncSetAttribute(void*, int, int shared_bytes) { return shared_bytes > 227 << 10 ? INVALID_VALUE : 0; }
int cuLaunchKernelEx(const LaunchConfig* config, void* module, char** parameters, void**) {
  const auto number = [=](const char* name) { return *static_cast<int*>(dlsym(module, name)); };
  const auto kernel = reinterpret_cast<void (*)(const void*, const TensorMap*)>(dlsym(module, "kernel"));
  const std::vector<char> tensors(parameters[0], parameters[0] + number("parameter_bytes"));
  const TensorMap map = number("takes_map") ? *reinterpret_cast<TensorMap*>(parameters[1]) : TensorMap{};
  return enqueue(config->stream, [=, own = *config] {
    run_kernel([&] { kernel(tensors.data(), &map); }, own.grid[0], own.block[0], number("cluster_size"), own.shared_bytes);
  });
}

int cuTensorMapEncodeTiled(TensorMap* map, int type, int rank, char* address, long* sizes, long* strides, int* box) {
  *map = {address, 2 * type, box[1], {int(sizes[0]), int(sizes[1]), 1, 1}, {0, 0}, {0, 0}, {1, 1}};
  return rank == 2 && box[0] * map->itemsize == 128 && box[1] <= 256 && strides[0] == sizes[0] * map->itemsize ? 0 : INVALID_VALUE;
}
int cuTensorMapEncodeIm2col(TensorMap* map, int type, int rank, char* address, long* sizes, long*, int* lower, int* upper,
                            int channels, int pixels, int* steps) {
  *map = {address, 2 * type, pixels, {int(sizes[0]), int(sizes[1]), int(sizes[2]), int(sizes[3])},
          {lower[0], lower[1]}, {upper[0], upper[1]}, {steps[1], steps[2]}};
  return rank == 4 && channels * map->itemsize == 128 ? 0 : INVALID_VALUE;
}

int nvrtcCreateProgram(Program** program, const char* source, const char*, int count, char** headers, char** names) {
  std::string folder = fs::temp_directory_path() / "programXXXXXX";
  *program = new Program{mkdtemp(folder.data())};
  std::ofstream((*program)->folder / "kernel.cpp") << source;
  for (int i = 0; i < count; ++i) std::ofstream((*program)->folder / names[i]) << headers[i];
  std::ofstream((*program)->folder / "intrinsics.cuh") << "#include \"" INTRINSICS "\"";
  return 0;
}
int nvrtcCompileProgram(Program* program, int, char**) {
  const std::string command = "cd '" + program->folder.string() + "' && LD_PRELOAD= c++ -std=c++17 -w -shared -fPIC "
      "-fno-gnu-unique -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error -nostdlib kernel.cpp -o binary 2> log";
  const bool has_failed = system(command.c_str());
  program->result = contents(program->folder / (has_failed ? "log" : "binary"));
  return has_failed ? 6 : 0;
}
int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->result.size(), 0; }
int nvrtcGetCUBIN(Program* program, char* to) { return program->result.copy(to, std::string::npos), 0; }
int nvrtcGetProgramLogSize(Program* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }
int nvrtcGetProgramLog(Program* program, char* to) { return nvrtcGetCUBIN(program, to); }
int nvrtcDestroyProgram(Program** program) { return fs::remove_all((*program)->folder), delete *program, 0; }

}
