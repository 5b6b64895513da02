// The instructions of sm_90a that the main loop uses.
#pragma once
#include "kernel.cuh"

DEVICE void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// A box's first element, innermost axis first. What lies outside a tensor is read as zero, and is not written.
struct At2 {
    int a, b;
};
struct At5 {
    int a, b, c, d, e;
};

#define LOAD(AXES) "cp.async.bulk.tensor." AXES ".shared::cluster.global.mbarrier::complete_tx::bytes"
#define STORE(AXES) "cp.async.bulk.tensor." AXES ".global.shared::cta.bulk_group"

DEVICE void load(u32 to, const TensorMap& map, At2 at, Barrier done) {
    asm volatile(LOAD("2d") " [%0], [%1, {%3, %4}], [%2];" ::"r"(to), "l"(&map), "r"(done.at), "r"(at.a), "r"(at.b)
                 : "memory");
}
DEVICE void load(u32 to, const TensorMap& map, At5 at, Barrier done) {
    asm volatile(LOAD("5d") " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to), "l"(&map), "r"(done.at), "r"(at.a),
                 "r"(at.b), "r"(at.c), "r"(at.d), "r"(at.e) : "memory");
}
// Into the same place of each block in the mask, whose own barrier counts the bytes.
DEVICE void multicast(u32 to, const TensorMap& map, At2 at, Barrier done, u16 mask) {
    asm volatile(LOAD("2d") ".multicast::cluster [%0], [%1, {%4, %5}], [%2], %3;" ::"r"(to), "l"(&map), "r"(done.at),
                 "h"(mask), "r"(at.a), "r"(at.b) : "memory");
}
DEVICE void store(const TensorMap& map, At2 at, u32 from) {
    asm volatile(STORE("2d") " [%0, {%2, %3}], [%1];" ::"l"(&map), "r"(from), "r"(at.a), "r"(at.b) : "memory");
}
DEVICE void store(const TensorMap& map, At5 at, u32 from) {
    asm volatile(STORE("5d") " [%0, {%2, %3, %4, %5, %6}], [%1];" ::"l"(&map), "r"(from), "r"(at.a), "r"(at.b),
                 "r"(at.c), "r"(at.d), "r"(at.e) : "memory");
}
DEVICE void await_stores_read() {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
DEVICE void await_stores_done() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }
DEVICE void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An operand of wgmma: swizzled rows of 64 or 128 bytes, in groups of eight that are `stride` bytes apart.
// `at` is counted from this block's own shared memory, without the bits that say which block that is.
// The swizzle follows from the address alone, so an operand may start at any row of a tile.
DEVICE u64 operand(u32 at, u32 row_bytes, u32 stride) {
    return at >> 4 | 1ull << 16 | u64(stride >> 4) << 32 | u64(row_bytes == 128 ? 1 : 2) << 62;
}
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }
// Keeps the compiler from moving a use of a sum above the wait for it.
DEVICE void settle(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
DEVICE void settle(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }

DEVICE void load_matrices(u32 (&pairs)[4], u32 at) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(at));
}
template <bool TRANSPOSED> DEVICE void store_matrices(u32 at, const u32 (&pairs)[4]) {
#define STORE_MATRICES(HOW)                                                                              \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(at), \
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]))
    if constexpr (TRANSPOSED) STORE_MATRICES(".trans");
    else STORE_MATRICES("");
}

// HALF is "f16" or "bf16".
DEVICE float widened(u16 half) {
    if constexpr (HALF[0] == 'b') return __uint_as_float(u32(half) << 16);
    return from_half(half);
}
DEVICE u32 rounded(float low, float high) {
    u32 pair;
    asm("cvt.rn." HALF "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}
