// A Paddle device, "walled", for machines without a GPU. Its ops fall back to the CPU's kernels.
//
// It hands out addresses in a region that nobody may touch, and keeps the bytes one region further
// on. So host code that follows a device pointer crashes, as it would on a GPU.
#include <sys/mman.h>

#include <atomic>
#include <cstring>

#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/capi/all.h"

namespace {

constexpr size_t kRegion = size_t{2} << 30, kPage = 4096;
char* wall = nullptr;
std::atomic<size_t> used{0};

template <typename T>
T* Bytes(const T* address) {
  return reinterpret_cast<T*>(const_cast<char*>(reinterpret_cast<const char*>(address)) + kRegion);
}

// Paddle pools what it gets, so space is never handed out twice.
C_Status Reserve(C_Device, void** address, size_t size) {
  size_t pages = (size / kPage + 1) * kPage, start = used.fetch_add(pages);
  *address = wall + start;
  return start + pages <= kRegion ? C_SUCCESS : C_FAILED;
}

template <bool kToDevice, bool kFromDevice>
struct Transfer {
  static C_Status Now(C_Device, void* to, const void* from, size_t size) {
    std::memmove(kToDevice ? Bytes(to) : to, kFromDevice ? Bytes(from) : from, size);
    return C_SUCCESS;
  }
  static C_Status Queued(C_Device device, C_Stream, void* to, const void* from, size_t size) {
    return Now(device, to, from, size);
  }
};

template <typename T>
void Blend(size_t count, float alpha, void* x, float beta, void* y) {
  T *source = Bytes(static_cast<T*>(x)), *sum = Bytes(static_cast<T*>(y));
  while (count--) sum[count] = alpha * source[count] + beta * sum[count];
}

// The backward pass fills and adds gradients without asking for a fallback.
template <typename T>
void Fill(const phi::Context& context, const phi::IntArray& shape, const phi::Scalar& value,
          phi::DataType, phi::DenseTensor* result) {
  result->Resize(shape.GetData());
  T* values = Bytes(context.template Alloc<T>(result));
  for (int64_t at = 0; at < result->numel(); ++at) values[at] = value.to<T>();
}

template <typename T>
T Broadcast(const T* values, const std::vector<int64_t>& own, const std::vector<int64_t>& shape,
            int64_t flat) {
  int64_t step = 1;
  for (size_t back = 1; back <= own.size(); ++back) {
    int64_t size = shape[shape.size() - back];
    if (own[own.size() - back] > 1) values += flat % size * step, step *= size;
    flat /= size;
  }
  return *values;
}

template <typename T>
void Sum(const phi::Context& context, const phi::DenseTensor& left, const phi::DenseTensor& right,
         phi::DenseTensor* result) {
  const std::vector<int64_t> shapes[] = {left.dims(), right.dims(), result->dims()};
  const T* operands[] = {Bytes(left.data<T>()), Bytes(right.data<T>())};
  T* values = Bytes(context.template Alloc<T>(result));
  for (int64_t at = 0, count = result->numel(); at < count; ++at) {
    values[at] = Broadcast(operands[0], shapes[0], shapes[2], at) +
                 Broadcast(operands[1], shapes[1], shapes[2], at);
  }
}

}  // namespace

PD_BUILD_PHI_KERNEL(full, walled, ALL_LAYOUT, Fill, float, double) {}
PD_BUILD_PHI_KERNEL(add, walled, ALL_LAYOUT, Sum, float, double) {}

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  wall = static_cast<char*>(
      mmap(nullptr, 2 * kRegion, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  mprotect(wall + kRegion, kRegion, PROT_READ | PROT_WRITE);

  static char type[] = "walled", version[] = "0";
  params->device_type = type;
  params->sub_device_type = version;
  C_DeviceInterface* calls = params->interface;
  *calls = C_DeviceInterface{sizeof(C_DeviceInterface)};

  // There is one device, and all that it does is done at once.
  auto done = [](auto...) { return C_SUCCESS; };
  auto any_handle = [](C_Device, auto* handle) {
    std::memcpy(handle, &wall, sizeof wall);
    return C_SUCCESS;
  };
  calls->get_device_count = [](size_t* count) { return *count = 1, C_SUCCESS; };
  calls->get_device_list = [](size_t* first) { return *first = 0, C_SUCCESS; };
  calls->get_device = [](C_Device device) { return device->id = 0, C_SUCCESS; };
  calls->set_device = done;
  calls->synchronize_device = done;
  calls->create_stream = any_handle;
  calls->synchronize_stream = done;
  calls->stream_wait_event = done;
  calls->destroy_stream = done;
  calls->create_event = any_handle;
  calls->record_event = done;
  calls->synchronize_event = done;
  calls->destroy_event = done;

  calls->device_memory_allocate = Reserve;
  calls->device_memory_deallocate = done;
  calls->device_min_chunk_size = [](C_Device, size_t* size) { return *size = 256, C_SUCCESS; };
  calls->device_memory_stats = [](C_Device, size_t* total, size_t* left) {
    return *total = kRegion, *left = kRegion - used, C_SUCCESS;
  };
  calls->host_memory_allocate = [](C_Device, void** address, size_t size) {
    return *address = std::malloc(size), C_SUCCESS;
  };
  calls->host_memory_deallocate = [](C_Device, void* address, size_t) {
    return std::free(address), C_SUCCESS;
  };
  calls->memory_copy_h2d = Transfer<true, false>::Now;
  calls->memory_copy_d2h = Transfer<false, true>::Now;
  calls->memory_copy_d2d = Transfer<true, true>::Now;
  calls->async_memory_copy_h2d = Transfer<true, false>::Queued;
  calls->async_memory_copy_d2h = Transfer<false, true>::Queued;
  calls->async_memory_copy_d2d = Transfer<true, true>::Queued;
  calls->blas_axpby = [](C_Device, C_Stream, C_DataType type, size_t count, float alpha, void* x,
                         float beta, void* y) {
    if (type != FLOAT32 && type != FLOAT64) return C_FAILED;
    (type == FLOAT32 ? Blend<float> : Blend<double>)(count, alpha, x, beta, y);
    return C_SUCCESS;
  };
}
