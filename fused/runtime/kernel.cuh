// What every CUDA kernel needs. Addresses in shared memory are 32-bit numbers.
#pragma once
#define DEVICE __device__ __forceinline__

using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// A kernel starts while the one before it still runs, and must call this before it touches what that may use.
DEVICE void await_inputs() { asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory"); }

DEVICE u32 address(const void* in_shared) { return u32(__cvta_generic_to_shared(in_shared)); }

// The fp16 in the low bits.
DEVICE float from_half(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
}

struct alignas(64) TensorMap {
    u64 opaque[16];
};

struct Barrier {
    u32 at;

    DEVICE Barrier operator[](int i) const { return {at + 8 * i}; }
    DEVICE void start(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at), "r"(arrivals) : "memory");
    }
    DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at) : "memory"); }
    DEVICE void arrive_expecting(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
    }
    DEVICE void arrive_in_block(u32 rank) const {
        asm volatile("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a]; }"
                     ::"r"(at), "r"(rank) : "memory");
    }
    DEVICE void await(u32 parity) const {
        asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                     ::"r"(at), "r"(parity) : "memory");
    }
};
