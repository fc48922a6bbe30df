// A torch device whose memory is ordinary RAM, for tests on machines without a GPU.
// It is as strict as CUDA about mixed devices and forks, and it counts what is copied to the host.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <unistd.h>

extern "C" {
int64_t bytes_to_host = 0;
int64_t pinned_buffers = 0;
}

namespace {

using at::IntArrayRef;
using at::Tensor;
template <class T>
using Maybe = std::optional<T>;

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
const pid_t kOwner = getpid();

// Operations run on CPU copies of their arguments. A GPU makes no such copies, so they are not counted.
thread_local int emulating = 0;

void refuse_after_fork() {
  TORCH_CHECK(getpid() == kOwner, "Cannot re-initialize the device in forked subprocess");
}

struct Memory final : c10::Allocator {
  explicit Memory(c10::Device device) : device(device) {}
  c10::DataPtr allocate(size_t size) override {
    refuse_after_fork();
    pinned_buffers += device.is_cpu();
    void* block = std::aligned_alloc(64, size / 64 * 64 + 64);
    return {block, block, std::free, device};
  }
  c10::DeleterFnPtr raw_deleter() const override { return std::free; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
  c10::Device device;
};

Memory device_memory(kDevice);
Memory pinned_memory{c10::Device(c10::kCPU)};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return false; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
};

// One device with one stream, on which everything has always finished.
struct OneDevice final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getDefaultStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getStream(c10::Device device) const noexcept override { return getDefaultStream(device); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getDefaultStream(kDevice); }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

Tensor seen_from_cpu(const Tensor& tensor) {
  refuse_after_fork();
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(c10::kCPU));
}

Tensor copy(const Tensor& from, const Tensor& to, bool /*non_blocking*/) {
  if (to.is_cpu() && !emulating) bytes_to_host += from.nbytes();
  if (to.numel()) seen_from_cpu(to).copy_(seen_from_cpu(from));
  return to;
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, Maybe<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    const auto& storage = tensor.storage();
    const size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
    if (needed > storage.nbytes()) {
      auto larger = device_memory.allocate(needed);
      std::memcpy(larger.get(), storage.data(), storage.nbytes());
      storage.set_data_ptr_noswap(std::move(larger));
      storage.set_nbytes(needed);
    }
  }
  return tensor;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  refuse_after_fork();
  for (const auto& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    std::vector<Tensor> tensors;
    if (argument.isTensor()) tensors = {argument.toTensor()};
    if (argument.isTensorList()) tensors = argument.toTensorVector();
    for (const auto& tensor : tensors) {  // CUDA too takes a single number from the CPU
      TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || tensor.dim() == 0,
                  "Expected all tensors to be on the same device, but ", op.schema().name(), " got one on the CPU");
    }
  }
  ++emulating;
  std::shared_ptr<void> done(nullptr, [](void*) { --emulating; });
  at::native::cpu_fallback(op, stack);
}

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, OneDevice);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  c10::SetAllocator(kType, &device_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// What the fallback cannot do: allocate, copy, and make views that share memory.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", [](IntArrayRef sizes, Maybe<at::ScalarType> type, Maybe<at::Layout>,
                                         Maybe<at::Device>, Maybe<bool>, Maybe<at::MemoryFormat> format) -> Tensor {
    return at::detail::empty_generic(sizes, &device_memory, kKeys, c10::dtype_or_default(type), format);
  });
  library.impl("empty_strided", [](IntArrayRef sizes, IntArrayRef strides, Maybe<at::ScalarType> type,
                                   Maybe<at::Layout>, Maybe<at::Device>, Maybe<bool>) -> Tensor {
    return at::detail::empty_strided_generic(sizes, strides, &device_memory, kKeys, c10::dtype_or_default(type));
  });
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", [](const Tensor& from, const Tensor& to) {
    return copy(from, to.resize_(from.sizes()), false);
  });
  library.impl("_local_scalar_dense", [](const Tensor& tensor) { return seen_from_cpu(tensor).item(); });
  library.impl("set_.source_Storage", [](Tensor& tensor, at::Storage storage) -> Tensor& {
    return at::native::set_(tensor, storage);
  });
  library.impl("set_.source_Storage_storage_offset", [](Tensor& tensor, at::Storage storage, int64_t offset,
                                                        IntArrayRef sizes, IntArrayRef strides) -> Tensor& {
    auto* impl = tensor.unsafeGetTensorImpl();
    impl->set_storage_keep_dtype(storage);
    impl->set_storage_offset(offset);
    strides.data() ? impl->set_sizes_and_strides(sizes, strides) : impl->set_sizes_contiguous(sizes);
    return tensor;
  });
  library.impl("as_strided", [](const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides, Maybe<int64_t> offset) {
    return at::native::as_strided_tensorimpl(tensor, sizes, strides, offset);
  });
  library.impl("view", [](const Tensor& tensor, IntArrayRef sizes) { return at::native::view(tensor, sizes); });
  library.impl("unfold", [](const Tensor& tensor, int64_t axis, int64_t size, int64_t step) {
    return at::native::unfold(tensor, axis, size, step);
  });
  library.impl("_reshape_alias", [](const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides) {
    return at::native::_reshape_alias(tensor, sizes, strides);
  });
}
