// Gives PyTorch the machine as its `cuda` device: streams, events, allocators and generators.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include "machine.h"

namespace fake_cuda {

int current_stream();

// Takes the current device for one without an index.
c10::Device resolved(c10::Device device);

c10::Allocator* device_allocator();

// Device memory with the bytes that a CPU kernel has made.
c10::DataPtr adopt(const c10::Storage& host, c10::Device device);

// The seed for one random kernel. It advances the generator, or else the device's default one.
uint64_t draw_seed(const std::optional<at::Generator>& generator, c10::Device device);

// As a kernel's launch does, throws the error that a failed call has left on this thread.
void throw_pending_error();

// For an operator that holds up the host.
void synchronize_stream();

}  // namespace fake_cuda
