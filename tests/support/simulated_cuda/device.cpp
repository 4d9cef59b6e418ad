// The parts of a device that torch asks for in C++: a current device, memory, and pinned memory.
// The kernels are in kernels.py. It is built as CUDA, or with -DCHIP as the device of another package.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>

using namespace c10;

namespace {

#ifdef CHIP
#define KEY PrivateUse1
using HooksInterface = at::PrivateUse1HooksInterface;
#else
#define KEY CUDA
using HooksInterface = at::CUDAHooksInterface;
#endif

constexpr DeviceType kType = DeviceType::KEY;
constexpr DeviceIndex kDeviceCount = 8;
thread_local DeviceIndex this_threads_device = 0;

// Streams and events do nothing here, since every kernel has finished by the time it returns.
struct DeviceGuardImpl : impl::NoOpDeviceGuardImpl<kType> {
  Device getDevice() const override { return {kType, this_threads_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) this_threads_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

// Host memory whose blocks are known, so that the bytes in use are exact.
class Arena {
 public:
  void* allocate(size_t bytes) {
    if (bytes == 0) return nullptr;
    std::lock_guard guard(mutex_);
    TORCH_CHECK_WITH(OutOfMemoryError, used_ + int64_t(bytes) <= limit_, "CUDA out of memory. Tried to allocate ", bytes,
                     " bytes.");
    void* block = aligned_alloc(64, (bytes + 63) / 64 * 64);
    sizes_[block] = bytes;
    peak_ = std::max(peak_, used_ += bytes);
    return block;
  }
  void release(void* block) {
    std::lock_guard guard(mutex_);
    if (auto entry = sizes_.extract(block)) used_ -= entry.mapped();
    free(block);
  }
  bool holds(const void* block) {
    std::lock_guard guard(mutex_);
    return sizes_.count(block);
  }
  int64_t peak(bool reset) {
    std::lock_guard guard(mutex_);
    return reset ? std::exchange(peak_, used_) : peak_;
  }
  void leave_free(int64_t bytes) {
    std::lock_guard guard(mutex_);
    limit_ = bytes < 0 ? INT64_MAX : used_ + bytes;
  }

 private:
  std::mutex mutex_;
  std::map<const void*, size_t> sizes_;
  int64_t used_ = 0, peak_ = 0, limit_ = INT64_MAX;
};

// Never destroyed, as tensors may outlive this library's statics.
Arena& device_arena = *new Arena;
Arena& pinned_arena = *new Arena;

struct DeviceAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* block = device_arena.allocate(bytes);
    return {block, block, [](void* each) { device_arena.release(each); }, Device(kType, this_threads_device)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} device_allocator;

struct PinnedAllocator : DeviceAllocator {
  DataPtr allocate(size_t bytes) override {
    void* block = pinned_arena.allocate(std::max<size_t>(bytes, 1));  // an empty tensor is pinned too
    return {block, block, [](void* each) { pinned_arena.release(each); }, Device(kCPU)};
  }
} pinned_allocator;

struct Hooks : HooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
#ifndef CHIP
  bool hasCUDA() const override { return true; }
#endif
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return this_threads_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* block) const override { return pinned_arena.holds(block); }
};

at::Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
                 std::optional<bool>, std::optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_allocator, DispatchKeySet(DispatchKey::KEY), dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
                         std::optional<Device> device, std::optional<bool>) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, DispatchKeySet(DispatchKey::KEY),
                                           dtype_or_default(dtype));
}

// The same memory as a CPU tensor, which does not keep it alive.
at::Tensor on_host(const at::Tensor& tensor) {
  DataPtr memory(const_cast<void*>(tensor.storage().data()), Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(memory), GetCPUAllocator(), true);
  at::Tensor host = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return host;
}

void set_device(int64_t index) { this_threads_device = index; }
int64_t get_device() { return this_threads_device; }
int64_t peak_memory(bool reset) { return device_arena.peak(reset); }
void leave_free(int64_t bytes) { device_arena.leave_free(bytes); }  // -1 lifts the limit

// It drops the content, which is all that fully_shard needs.
void resize_storage(Storage storage, int64_t bytes) {
  storage.set_data_ptr_noswap(device_allocator.allocate(bytes));
  storage.set_nbytes(bytes);
}

[[maybe_unused]] const bool is_installed = [] {
  impl::registerDeviceGuard(kType, new DeviceGuardImpl);
  SetAllocator(kType, &device_allocator);
#ifdef CHIP
  at::RegisterPrivateUse1HooksInterface(new Hooks);
#else
  // torch has cached its stub by now, so these hooks are built in its place.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
#endif
  return true;
}();

}  // namespace

TORCH_LIBRARY_IMPL(aten, KEY, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
}

TORCH_LIBRARY(simulated_cuda, library) {
  library.def("on_host(Tensor tensor) -> Tensor", on_host);
  library.def("set_device", set_device);
  library.def("get_device", get_device);
  library.def("peak_memory", peak_memory);
  library.def("leave_free", leave_free);
  library.def("resize_storage(Storage storage, int bytes) -> ()", resize_storage);
}
