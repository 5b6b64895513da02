// What every CUDA kernel needs.
#pragma once
#define DEVICE __device__ __forceinline__

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// A kernel starts while the one before it still runs, and must call this before it touches what that may use.
DEVICE void await_inputs() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }
