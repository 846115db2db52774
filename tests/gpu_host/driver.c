// A CUDA runtime and driver whose kernels do nothing. Device memory is unreadable, so a host access crashes.
// It counts what the host asks of the device. docs/gpu-backend.md lists the counters and the settings.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// In the order of COUNTERS in null_driver.py. The last three are nanoseconds of the device's simulated clock.
enum {
  LAUNCH,
  TRITON,
  BLAS,
  SYNC,
  EVENT_SYNC,
  PAGEABLE,
  MALLOC,
  HOST_ALLOC,
  REPLAY,
  ILLEGAL,
  MEMCPY,
  NODES,
  NCCL,
  BUSY,
  IDLE,
  FREE_AT,
  LAST
};

static long *null_counts;
static size_t used;

// The counters lie in the file NULL_COUNTS, so that a program can read those of its Ray workers.
__attribute__((constructor)) static void map_counters(void) {
  int file = open(getenv("NULL_COUNTS") ?: "/dev/zero", O_RDWR);
  null_counts = mmap(0, LAST * sizeof(long), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

static long env(const char *n, long d) {
  char *v = getenv(n);
  return v ? atol(v) : d;
}

static long now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

static void wait_until(long moment) {
  struct timespec time = {moment / 1000000000, moment % 1000000000};
  while (moment > now() && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, 0) == EINTR)
    ;
}

// Kernels take no time. A simulation calls this to queue the time that they would take, and waits then last as long.
void null_occupy(long nanoseconds) {
  long start = now(), free_at = null_counts[FREE_AT];
  if (free_at && free_at < start) null_counts[IDLE] += start - free_at;
  null_counts[FREE_AT] = (free_at > start ? free_at : start) + nanoseconds;
  null_counts[BUSY] += nanoseconds;
}

#define CC env("NULL_CC", 90)
#define TOTAL ((size_t)env("NULL_MIB", 81090) << 20)
#define CONTEXT_BYTES (520UL << 20)
#define ARENA_BYTES (1UL << 42)
#define PAGE_BYTES (2UL << 20)
#define WHOLE_PAGES(n) (((size_t)(n) + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES)
#define OPTIN (CC == 90 || CC == 100 ? 232448 : CC == 80 ? 166912 : CC == 75 ? 65536 : 101376)

static struct {
  char *p;
  size_t n;
  int host;
} mem[65536];

static int nmem;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

enum { PINNED = cudaMemoryTypeHost, DEVICE = cudaMemoryTypeDevice };

static int kind(const void *p) {
  for (int i = nmem; i--;)
    if (mem[i].n && (char *)p >= mem[i].p && (char *)p < mem[i].p + mem[i].n) return mem[i].host ? PINNED : DEVICE;
  return 0;
}

static char *arena, *arena_end;

static int on_device(const void *p) { return arena && (char *)p >= arena && (char *)p < arena + ARENA_BYTES; }

static void *capturing;
static pthread_t capturer;
static unsigned long long capture_id;
static long nodes;
static __thread enum cudaStreamCaptureMode capture_mode;

// torch relaxes the mode to allocate, and to set up its generator on another stream, while it records.
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return 0;
}

static int illegal(const char *what) {
  if (capturing && pthread_equal(capturer, pthread_self()) && capture_mode != cudaStreamCaptureModeRelaxed) {
    null_counts[ILLEGAL]++;
    fprintf(stderr, "NULL: %s during capture\n", what);
    return cudaErrorStreamCaptureUnsupported;
  }
  return 0;
}

static int captured(void *s) { return capturing && s && (s == capturing || pthread_equal(capturer, pthread_self())); }

static int work(void *s, int what) {
  if (captured(s)) {
    nodes++;
    return 0;
  }
  if (illegal("work on the default stream")) return cudaErrorStreamCaptureImplicit;
  null_counts[what]++;
  return 0;
}

static void note(void *p, size_t n, int host) {
  pthread_mutex_lock(&lock);
  int i = 0;
  while (i < nmem && mem[i].n)
    i++;
  mem[i].p = p;
  mem[i].n = n;
  mem[i].host = host;
  if (i == nmem) nmem++;
  pthread_mutex_unlock(&lock);
}

cudaError_t cudaMalloc(void **p, size_t n) {
  if (used + n + CONTEXT_BYTES > TOTAL) return cudaErrorMemoryAllocation;
  if (!arena)
    arena_end = arena = (char *)WHOLE_PAGES(
        mmap(0, ARENA_BYTES + PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  *p = arena_end;
  arena_end += WHOLE_PAGES(n);
  note(*p, n, 0);
  used += n;
  null_counts[MALLOC]++;
  return 0;
}

cudaError_t cudaFree(void *p) {
  if (illegal("cudaFree")) return cudaErrorStreamCaptureUnsupported;
  for (int i = 0; p && i < nmem; i++)
    if (mem[i].p == p && mem[i].n) {
      used -= mem[i].n;
      mem[i].n = 0;
    }
  return 0;
}

cudaError_t cudaHostAlloc(void **p, size_t n, unsigned f) {
  *p = aligned_alloc(4096, (n + 4095) / 4096 * 4096);
  note(*p, n, 1);
  null_counts[HOST_ALLOC]++;
  return 0;
}

cudaError_t cudaFreeHost(void *p) {
  for (int i = 0; i < nmem; i++)
    if (mem[i].p == p) mem[i].n = 0;
  free(p);
  return 0;
}

cudaError_t cudaMemGetInfo(size_t *f, size_t *t) {
  *t = TOTAL;
  *f = TOTAL - used - CONTEXT_BYTES;
  return 0;
}

cudaError_t cudaMemcpyAsync(void *d, const void *s, size_t n, enum cudaMemcpyKind k, cudaStream_t st) {
  const void *host = on_device(d) ? (on_device(s) ? 0 : s) : d;
  if (host && illegal("host copy")) return cudaErrorStreamCaptureUnsupported;
  if (host && kind(host) != PINNED) {
    null_counts[PAGEABLE]++;
    wait_until(null_counts[FREE_AT]);
  }
  if (!on_device(d)) memset(d, n == 1, n); // Every bool reads as true, and every number as 0.
  return work(st, MEMCPY);
}

cudaError_t cudaMemsetAsync(void *d, int v, size_t n, cudaStream_t s) { return work(s, LAUNCH); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *a, const void *p) {
  memset(a, 0, sizeof *a);
  a->type = on_device(p) ? DEVICE : kind(p);
  a->devicePointer = (void *)p;
  return 0;
}

cudaError_t cudaGetDeviceCount(int *n) {
  *n = 1;
  for (char *visible = getenv("CUDA_VISIBLE_DEVICES") ?: ""; *visible; visible++)
    *n += *visible == ',';
  return env("NULL_OLD_DRIVER", 0) ? cudaErrorInsufficientDriver : 0;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  *can = !env("NULL_NO_PEERS", 0);
  return 0;
}

cudaError_t cudaGetDevice(int *d) {
  *d = 0;
  return 0;
}

cudaError_t cudaDriverGetVersion(int *v) {
  *v = env("NULL_OLD_DRIVER", 13000);
  return 0;
}

cudaError_t cudaRuntimeGetVersion(int *v) {
  *v = 13000;
  return 0;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int d) {
  memset(p, 0, sizeof *p);
  strcpy(p->name, "Null");
  p->major = CC / 10;
  p->minor = CC % 10;
  p->totalGlobalMem = TOTAL;
  p->multiProcessorCount = 132;
  p->warpSize = 32;
  p->maxThreadsPerBlock = 1024;
  p->maxThreadsPerMultiProcessor = 2048;
  p->sharedMemPerBlock = 49152;
  p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = OPTIN;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->maxBlocksPerMultiProcessor = 32;
  p->l2CacheSize = 50 << 20;
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = 2147483647;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  return 0;
}

static int attribute(int a) {
  switch (a) {
  case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return 2147483647;
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
  case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return CC / 10;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return CC % 10;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return OPTIN;
  case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
  }
  return 1;
}

cudaError_t cudaDeviceGetAttribute(int *v, enum cudaDeviceAttr a, int d) {
  *v = attribute(a);
  return 0;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *a, const void *f) {
  memset(a, 0, sizeof *a);
  a->ptxVersion = a->binaryVersion = CC == 89 ? 86 : CC; // An L4 runs the code that torch has for sm_86.
  a->maxThreadsPerBlock = 1024;
  a->numRegs = 32;
  return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *n, const void *f, int b, size_t s,
                                                                   unsigned fl) {
  *n = 4;
  return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *n, const void *f, int b, size_t s) {
  *n = 4;
  return 0;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *a, int *b) {
  *a = 0;
  *b = -5;
  return 0;
}

static void *handle(void) { return calloc(1, 64); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *s, unsigned f, int p) {
  *s = handle();
  return 0;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *s, unsigned f) {
  *s = handle();
  return 0;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *e, unsigned f) {
  *e = handle();
  return 0;
}

cudaError_t cudaEventDestroy(cudaEvent_t e) {
  free(e);
  return 0;
}

// An event holds the moment at which the work before it ends.
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t s, unsigned f) {
  *(long *)e = null_counts[FREE_AT];
  return 0;
}

cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t s) { return cudaEventRecordWithFlags(e, s, 0); }

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 1; // Whatever is timed, so that no tile beats another.
  return 0;
}

cudaError_t cudaStreamSynchronize(cudaStream_t s) {
  null_counts[SYNC]++;
  wait_until(null_counts[FREE_AT]);
  return illegal("stream sync");
}

cudaError_t cudaDeviceSynchronize(void) {
  null_counts[SYNC]++;
  wait_until(null_counts[FREE_AT]);
  return illegal("device sync");
}

cudaError_t cudaEventSynchronize(cudaEvent_t e) {
  null_counts[EVENT_SYNC]++;
  wait_until(*(long *)e);
  return illegal("event sync");
}

cudaError_t cudaEventQuery(cudaEvent_t e) {
  return illegal("event query") ?: *(long *)e > now() ? cudaErrorNotReady : 0;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t s, enum cudaStreamCaptureMode m) {
  if (!s) return cudaErrorStreamCaptureUnsupported;
  capturing = s;
  capturer = pthread_self();
  capture_id++;
  nodes = 0;
  return 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t s, cudaGraph_t *g) {
  capturing = 0;
  *g = (void *)(capture_id * 64);
  null_counts[NODES] = nodes;
  return 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *c) {
  *c = captured(s);
  return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, enum cudaStreamCaptureStatus *c, unsigned long long *id,
                                     cudaGraph_t *g, const cudaGraphNode_t **d, const cudaGraphEdgeData **e,
                                     size_t *n) {
  *c = captured(s);
  if (id) *id = capture_id;
  if (g) *g = (void *)(capture_id * 64);
  if (n) *n = 0;
  return 0;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t g, cudaGraphNode_t *x, size_t *n) {
  *n = nodes;
  return 0;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *e, cudaGraph_t g, unsigned long long f) {
  *e = handle();
  return 0;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *e, cudaGraph_t g, unsigned long long f) {
  *e = handle();
  return 0;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t e, cudaStream_t s) {
  null_counts[REPLAY]++;
  return 0;
}

static __thread struct {
  dim3 g, b;
  size_t s;
  void *st;
} config;

unsigned __cudaPushCallConfiguration(dim3 g, dim3 b, size_t s, void *st) {
  config.g = g;
  config.b = b;
  config.s = s;
  config.st = st;
  return 0;
}

int __cudaPopCallConfiguration(dim3 *g, dim3 *b, size_t *s, void **st) {
  *g = config.g;
  *b = config.b;
  *s = config.s;
  *st = config.st;
  return 0;
}

void **__cudaRegisterFatBinary(void *f) { return handle(); }

int __cudaGetKernel(void **k, const void *f) {
  *k = (void *)f;
  return 0;
}

int __cudaLaunchKernel(void *f, dim3 g, dim3 b, void **a, size_t s, void *st) { return work(st, LAUNCH); }

cudaError_t cudaLaunchKernel(const void *f, dim3 g, dim3 b, void **a, size_t s, cudaStream_t st) {
  return work(st, LAUNCH);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *f, void **a) {
  return work(c->stream, LAUNCH);
}

const char *cudaGetErrorString(cudaError_t e) { return "null device error"; }

const char *cudaGetErrorName(cudaError_t e) { return "null device error"; }

static int zero(void) { return 0; }

static void *find(const char *n) {
  Dl_info i;
  dladdr(zero, &i);
  void *f = dlsym(dlopen(i.dli_fname, RTLD_LAZY), n);
  return f ? f : (void *)zero;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *n, void **f, unsigned v, unsigned long long fl,
                                             enum cudaDriverEntryPointQueryResult *r) {
  *f = find(n);
  if (r) *r = 0;
  return 0;
}

// cuBLAS
int cublasCreate_v2(void **h) {
  *h = handle();
  return 0;
}

int cublasLtCreate(void **h) {
  *h = handle();
  return 0;
}

size_t cublasLtGetVersion(void) { return 10 * CUDART_VERSION; } // FP8 in blocks needs 12.9.

int cublasSetStream_v2(void **h, void *s) {
  h[0] = s;
  return 0;
}

int cublasGemmEx(void **h) { return work(h[0], BLAS); }

int cublasSgemm_v2(void **h) { return work(h[0], BLAS); }

int cublasGemmStridedBatchedEx(void **h) { return work(h[0], BLAS); }

int cublasSgemmStridedBatched(void **h) { return work(h[0], BLAS); }

int cublasLtMatmul(void *a, void *b, void *c, void *d, void *e, void *f, void *g, void *h, void *i, void *j, void *k,
                   void *l, void *m, void *n, size_t o, void *s) {
  return work(s, BLAS);
}

int cublasLtMatmulAlgoGetHeuristic(void *a, void *b, void *c, void *d, void *e, void *f, void *g, int n, void *r,
                                   int *found) {
  *found = 1;
  return 0;
}

// NCCL
int ncclCommInitRankConfig(void **c) {
  *c = handle();
  return 0;
}

int ncclCommInitRank(void **c) {
  *c = handle();
  return 0;
}

int ncclCommGetAsyncError(void *c, int *e) {
  *e = 0;
  return 0;
}

int ncclGetUniqueId(void *id) {
  memset(id, 1, 128);
  return 0;
}

int ncclGetVersion(int *v) {
  *v = 22907;
  return 0;
}

int ncclBcast(void *a, size_t n, int t, int root, void *c, void *s) { return work(s, NCCL); }

int ncclAllReduce(void *a, void *b, size_t n, int t, int o, void *c, void *s) {
  if (!on_device(a)) abort();
  return work(s, NCCL);
}

// The driver, for Triton.
CUresult cuDeviceGet(CUdevice *d, int o) {
  *d = 0;
  return 0;
}

CUresult cuDeviceGetAttribute(int *v, CUdevice_attribute a, CUdevice d) {
  *v = attribute(a);
  return 0;
}

CUresult cuCtxGetCurrent(CUcontext *c) {
  *c = (void *)8;
  return 0;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned *f, int *a) {
  *f = 0;
  *a = 1;
  return 0;
}

CUresult cuModuleLoadData(CUmodule *m, const void *i) {
  *m = handle();
  return illegal("module load");
}

CUresult cuModuleGetFunction(CUfunction *f, CUmodule m, const char *n) {
  *f = handle();
  if (env("NULL_LOG", 0)) fprintf(stderr, "NULL: load %s\n", n);
  return 0;
}

CUresult cuFuncGetAttribute(int *v, CUfunction_attribute a, CUfunction f) {
  *v = a == 0 ? 1024 : 0;
  return 0;
}

CUresult cuPointerGetAttribute(void *v, CUpointer_attribute a, CUdeviceptr p) {
  if (!on_device((void *)p) && !kind((void *)p)) return 1;
  *(CUdeviceptr *)v = p;
  return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **a, void **e) {
  return c->gridDimY > 65535 || c->gridDimZ > 65535 ? 1 : work(c->hStream, TRITON);
}

CUresult cuLaunchKernel(CUfunction f, unsigned a, unsigned b, unsigned c, unsigned d, unsigned e, unsigned g,
                        unsigned s, CUstream st, void **p, void **x) {
  return work(st, LAUNCH);
}

CUresult cuGetErrorString(CUresult e, const char **s) {
  *s = "null device error";
  return 0;
}
