// A stand-in for NVIDIA's driver. It computes nothing, refuses what a driver of its version refuses, and prints what
// it loads and launches. The environment's STAND_IN_GPU describes the machine; see machines.py.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kInvalidValue = 1, kNoDevice = 100, kInvalidImage = 200, kNoBinaryForGpu = 209 };
enum { kInvalidPtx = 218, kUnsupportedPtxVersion = 222, kNotSupported = 801 };
enum { kFatbinMagic = 0xba55ed50, kZstd = 0x8000 };

static int version, ptx_version, arch, first_version, multiprocessors, shared_bytes, integrated;
static char name[64];
static __thread intptr_t contexts;

__attribute__((constructor)) static void describe(void) {
    sscanf(getenv("STAND_IN_GPU"), "%d %d %d %d %d %d %d %63[^\n]", &version, &ptx_version, &arch, &first_version,
           &multiprocessors, &shared_bytes, &integrated, name);
    setvbuf(stdout, NULL, _IOLBF, 0);
}

static int succeed(void) { return 0; }
static int unsupported(void) { return kNotSupported; }
static int init(void) { return version < first_version ? kNoDevice : 0; }
static int get_version(int* out) { return *out = version, 0; }
static int get_zero(int* out) { return *out = 0, 0; }
static int get_name(char* out, int size) { return snprintf(out, size, "%s", name), 0; }
static int get_handle(intptr_t* out) { return *out = 1, 0; }
static int get_context(intptr_t* out) { return *out = contexts > 0, 0; }
static int push_context(void) { return ++contexts, 0; }
static int pop_context(void) { return --contexts, 0; }
static int allocate(void** out, size_t size) { return *out = calloc(size + 255, 1), 0; }
static int copy(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }

static int get_attribute(int* out, int attribute) {
    int values[] = {[16] = multiprocessors, [18] = integrated, [75] = arch / 10, [76] = arch % 10, [97] = shared_bytes,
                    [115] = 1};  // numbered as CUdevice_attribute
    return attribute > 115 ? kInvalidValue : (*out = values[attribute], 0);
}

static int elapsed(float* milliseconds) { return puts("time"), *milliseconds = 1, 0; }

static uint32_t word(const char* bytes, int offset) {
    uint32_t value;
    return memcpy(&value, bytes + offset, 4), value;
}

// Code runs on later minor versions of its architecture, but not between a desktop card and Tegra.
static int runs(int built) { return built == arch || (!integrated && built / 10 == arch / 10 && built < arch); }

static int load_ptx(const void** library, const char* text) {
    int major, minor, target;
    if (sscanf(strstr(text, ".version"), ".version %d.%d .target sm_%d", &major, &minor, &target) != 3) return kInvalidPtx;
    if (10 * major + minor > ptx_version) return kUnsupportedPtxVersion;
    if (target > arch || (10 * major + minor < 84 && strstr(text, "m16n8k32.row.col.f32.e"))) return kInvalidPtx;  // FP8
    printf("load ptx sm_%d\n", target);
    return *library = text, 0;
}

static int load(const void** library, const char* image) {
    if (image[0] == '/') return load_ptx(library, image);
    int best = 0;
    if (word(image, 0) == kFatbinMagic) {
        const char* end = image + 16 + word(image, 8);
        for (const char* entry = image + 16; entry < end; entry += word(entry, 4) + word(entry, 8)) {
            int built = word(entry, 28);
            if (word(entry, 40) & kZstd && version < 12040) return kInvalidImage;
            if (runs(built) && built > best) best = built;
        }
    } else {
        // CUDA 12.8 brought a new ELF ABI for Blackwell, and CUDA 13 uses it for every card.
        int new_abi = image[8] >= 8, built = word(image, 48) >> 8 * new_abi & 255;
        if (new_abi && version < (built >= 100 ? 12080 : 13000)) return kInvalidImage;
        if (runs(built)) best = built;
    }
    if (!best) return kNoBinaryForGpu;
    printf("load %s sm_%d\n", word(image, 0) == kFatbinMagic ? "fatbin" : "cubin", best);
    return *library = image, 0;
}

static int get_kernel(const void** kernel, const void* library) { return *kernel = library, 0; }
static int set_kernel_attribute(int attribute, int value) { return value > shared_bytes ? kInvalidValue : 0; }

// A fatbin's first entry holds the name that it was built under.
static int launch(const char* kernel, int x, int y, int z, int threads, int rows, int layers, int shared) {
    if (threads > 1024 || shared > shared_bytes) return kInvalidValue;
    const char* entry = kernel + 16;
    return printf("launch %s\n", word(kernel, 0) == kFatbinMagic ? entry + word(entry, 32) : "compiled"), 0;
}

#ifndef BEFORE_CUDA_12
int cuGetProcAddress_v2(const char* symbol, void** function, int wanted, uint64_t flags, int* status) {
    static const struct { const char* symbol; void* function; } table[] = {
        {"cuCtxGetCurrent", get_context}, {"cuCtxGetDevice", get_zero}, {"cuCtxPopCurrent", pop_context},
        {"cuCtxPushCurrent", push_context}, {"cuDeviceGet", get_zero}, {"cuDeviceGetAttribute", get_attribute},
        {"cuDeviceGetName", get_name}, {"cuDevicePrimaryCtxRetain", get_handle}, {"cuDriverGetVersion", get_version},
        {"cuEventCreate", get_handle}, {"cuEventDestroy", succeed}, {"cuEventElapsedTime", elapsed},
        {"cuEventRecord", succeed}, {"cuEventSynchronize", succeed}, {"cuGetProcAddress", cuGetProcAddress_v2},
        {"cuInit", init}, {"cuKernelSetAttribute", set_kernel_attribute}, {"cuLaunchKernel", launch},
        {"cuLibraryGetKernel", get_kernel}, {"cuLibraryLoadData", load}, {"cuMemAllocFromPoolAsync", allocate},
        {"cuMemFreeAsync", succeed}, {"cuMemPoolCreate", get_handle}, {"cuMemPoolSetAttribute", succeed},
        {"cuMemcpyDtoHAsync", copy}, {"cuMemcpyHtoDAsync", copy}, {"cuStreamCreate", get_handle},
        {"cuStreamDestroy", succeed}, {"cuStreamSynchronize", succeed}, {"cuThreadExchangeStreamCaptureMode", succeed},
    };
    *function = NULL;
    if (wanted > version) return kInvalidValue;
    *function = unsupported;
    for (size_t i = 0; i < sizeof table / sizeof *table; ++i)
        if (!strcmp(symbol, table[i].symbol)) *function = table[i].function;
    if (status) *status = 0;
    return 0;
}
#endif
