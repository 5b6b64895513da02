// y = x W^T for one token, from Q4_K's or PTQ1_0's blocks and the two int8 digits of x that the feed has left.
//
// A block takes some rows, and each of its warps a strip of them: 16 rows by four units at a time, through a ring of
// its own in shared memory. The copy engine fills that while the kernels ahead still run, so memory is busy then too.
//
// Thread j of a quad holds unit j of two rows. x is the tensor cores' 8-column operand, and columns 2j and 2j + 1 hold
// unit j's two digits and otherwise zeros. So each thread gets the exact integer sums of its own unit, to scale by
// itself. The order of the float32 sums depends only on K.
#include "kernel.cuh"
#include "tile.cuh"  // Blocks, K, ACROSS, DOWN, DEPTH, ROWS, PARTS and REGISTERS

struct Arguments {
    TensorMap weights[PARTS];  // in boxes of eight rows by a strip
    float *out;
    const char *digits;
    const float *bias;
    int ends[PARTS];  // the row after each part
    int rows, add;    // `rows` of each block, a multiple of 8
};

struct Sums {
    int of[4] = {};  // the high and the low digit's, of the upper row and then of the lower

    DEVICE void add(const u32 (&first)[2], const u32 (&second)[2], const u32 *x) {
        asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+r"(of[0]), "+r"(of[1]), "+r"(of[2]), "+r"(of[3])
            : "r"(first[0]), "r"(first[1]), "r"(second[0]), "r"(second[1]), "r"(x[0]), "r"(x[1]));
    }
    DEVICE u32 whole(int row) const { return u32(of[2 * row]) * 256 + u32(of[2 * row + 1]); }
};

// Four words of x, or zeros in a thread whose column is another unit's.
DEVICE void load_digits(u32 *x, const char *at, bool wanted) {
    const uint4 four = wanted ? *reinterpret_cast<const uint4 *>(at) : uint4{};
    x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
}

// A unit is two of a block's eight groups. gemv_triton.py's `store_digits` has the layout of x.
struct Q4_K {
    static constexpr int UNIT = 64, BYTES = 144;  // the bytes are those of four units
    u32 x[16];
    float4 terms[2];  // of each group: its scale and the sum of its first half, and the same for the second

    DEVICE void read(const char *digits, int unit, int digit, bool wanted) {
#pragma unroll
        for (int i = 0; i < 4; i++) load_digits(x + 4 * i, digits + digit * K + unit * 64 + 16 * i, wanted);
        const float4 *own = reinterpret_cast<const float4 *>(digits + 2 * K) + 2 * unit;
        terms[0] = own[0], terms[1] = own[1];
    }

    DEVICE void multiply(float (&y)[2], const char *upper, int j) const {
        const uint4 *rows[2] = {reinterpret_cast<const uint4 *>(upper),
                                reinterpret_cast<const uint4 *>(upper + 8 * BYTES)};
        Sums low, high;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint4 a = rows[0][1 + 2 * j + i], b = rows[1][1 + 2 * j + i];
            constexpr u32 L = 0x0F0F0F0F, H = ~L;
            low.add({a.x & L, b.x & L}, {a.y & L, b.y & L}, x + 4 * i);
            high.add({a.x & H, b.x & H}, {a.y & H, b.y & H}, x + 8 + 4 * i);
            low.add({a.z & L, b.z & L}, {a.w & L, b.w & L}, x + 4 * i + 2);
            high.add({a.z & H, b.z & H}, {a.w & H, b.w & H}, x + 8 + 4 * i + 2);
        }
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const uint4 head = rows[row][0];
            const u32 shift = j % 2 * 16, a = head.y >> shift, b = head.z >> shift, c = head.w >> shift;
            const u32 scales = j < 2 ? a & 0x3F3F : (c & 0x0F0F) | (a >> 2 & 0x3030);
            const u32 minima = j < 2 ? b & 0x3F3F : (c >> 4 & 0x0F0F) | (b >> 2 & 0x3030);
            const float products = float(int(low.whole(row))) * terms[0].x * float(scales & 255) +
                                   float(int(high.whole(row)) >> 4) * terms[1].x * float(scales >> 8);
            const float offsets =
                (terms[0].y + terms[0].w) * float(minima & 255) + (terms[1].y + terms[1].w) * float(minima >> 8);
            y[row] = from_half(head.x) * products - from_half(head.x >> 16) * offsets;
        }
    }
};

// A unit is a block. ternary_triton.py's `store_block_digits` has the layout of x.
//
// A byte q is a base-3 fraction of 256. With F(p) = floor(q 3^p / 256), its digit p is F(p + 1) - 3 F(p). Each F fits a
// byte, so the tensor cores sum the two terms apart, and no digit is ever taken out.
struct PTQ1_0 {
    static constexpr int UNIT = 128, BYTES = 112;
    u32 x[32];
    int2 terms;  // the bits of the block's scale, and its sum

    DEVICE void read(const char *digits, int unit, int digit, bool wanted) {
#pragma unroll
        for (int i = 0; i < 8; i++) load_digits(x + 4 * i, digits + digit * K + i * (K / 8) + unit * 16, wanted);
        terms = reinterpret_cast<const int2 *>(digits + 2 * K)[unit];
    }

    // The bytes' F, from the same word of both rows.
    static DEVICE void floors(u32 (&f)[2], const u32 *upper, u32 power) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const u32 four = upper[row * 2 * BYTES];
            f[row] = __byte_perm((four & 0x00FF00FF) * power, __byte_perm(four, 0, 0x4341) * power, 0x7351);
        }
    }

    DEVICE void multiply(float (&y)[2], const char *upper, int j) const {
        const u32 *words = reinterpret_cast<const u32 *>(upper) + 7 * j;
        Sums later, earlier;
#pragma unroll
        for (int w = 0; w < 6; w += 2) {
            const u32 *first = x + (w < 4 ? w : 20);
            const int step = w < 4 ? 4 : 2;
            u32 power = 3;
#pragma unroll
            for (int p = 0; p < 5; p++, power *= 3) {
                u32 a[2], b[2];
                floors(a, words + w, power), floors(b, words + w + 1, power);
                later.add(a, b, first + p * step);
                if (p < 4) earlier.add(a, b, first + (p + 1) * step);
            }
        }
        // The last two bytes hold four digits each, and a word takes two from both.
        const u32 last[2] = {words[6], words[6 + 2 * BYTES]};
        u32 f01[2], f12[2], f23[2], f34[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const u32 two = __byte_perm(last[row], 0, 0x4140);
            f01[row] = __byte_perm(0, two * 3, 0x7531), f12[row] = __byte_perm(two * 3, two * 9, 0x7531);
            f23[row] = __byte_perm(two * 9, two * 27, 0x7531), f34[row] = __byte_perm(two * 27, two * 81, 0x7531);
        }
        later.add(f12, f34, x + 30), earlier.add(f01, f23, x + 30);
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const int total = int(later.whole(row) - 3 * earlier.whole(row)) - terms.y;  // a weight is its digit less 1
            y[row] = float(total) * (__int_as_float(terms.x) * from_half(last[row] >> 16));
        }
    }
};

constexpr int STRIPS = K / (4 * Blocks::UNIT), WARPS = ACROSS * DOWN, SLOT = 16 * Blocks::BYTES;

struct Shared {
    char slots[WARPS][DEPTH][SLOT];
    float parts[ACROSS][ROWS];
    u64 arrivals[WARPS][DEPTH];
};

// A warp's tiles in the order of their use: down one strip, and then down the one ACROSS further on.
struct Ring {
    const Arguments &a;
    const u32 slots;
    const Barrier arrivals;
    const int top, end;  // of the matrix's rows
    int strip, row = top;

    DEVICE void fetch(int slot) {
        if (strip < STRIPS && is_elected()) {
            const bool both = row + 8 < end;
            arrivals[slot].arrive_expecting(both ? SLOT : SLOT / 2);
            copy(slot, 0);
            if (both) copy(slot, 8);
        }
        if ((row += 16 * DOWN) >= end) row = top, strip += ACROSS;
    }

    // Weights are read once, so they should push nothing else out of L2.
    DEVICE void copy(int slot, int down) const {
        int part = 0, first = 0;
#pragma unroll
        for (int each = 1; each < PARTS; each++)
            if (row + down >= a.ends[each - 1]) part = each, first = a.ends[each - 1];
        u64 policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                     "[%0], [%1, {%3, %4}], [%2], %5;"
                     ::"r"(slots + slot * SLOT + down * Blocks::BYTES), "l"(a.weights + part), "r"(arrivals[slot].at),
                     "r"(strip * Blocks::BYTES), "r"(row + down - first), "l"(policy) : "memory");
    }

    static DEVICE bool is_elected() {
        u32 elected;
        asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
        return elected;
    }
};

extern "C" __global__ void __launch_bounds__(2048 / REGISTERS * 32) gemv(const __grid_constant__ Arguments a) {
    extern __shared__ __align__(128) char memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, g = lane / 4, j = lane % 4;
    const int first = blockIdx.x * a.rows, end = min(first + a.rows, a.ends[PARTS - 1]);
    const int top = first + warp / ACROSS * 16, column = top < end ? warp % ACROSS : STRIPS;

    Ring ring{a, address(shared.slots[warp]), {address(shared.arrivals[warp])}, top, end, column};
    if (lane < DEPTH) ring.arrivals[lane].start(1);
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
#pragma unroll 1
    for (int slot = 0; slot < DEPTH; slot++) ring.fetch(slot);
    await_inputs();
    const int own = first + threadIdx.x;
    const float bias = own < end && a.bias ? a.bias[own] : 0, before = own < end && a.add ? a.out[own] : 0;

    int slot = 0, parity = 0;
#pragma unroll 1
    for (int strip = column; strip < STRIPS; strip += ACROSS) {
        Blocks blocks;
        blocks.read(a.digits, 4 * strip + j, g % 2, g / 2 == j);
#pragma unroll 1
        for (int row = top; row < end; row += 16 * DOWN) {
            float y[2];
            ring.arrivals[slot].await(parity);
            blocks.multiply(y, shared.slots[warp][slot] + g * Blocks::BYTES, j);
            float sum = (j % 2 ? y[1] : y[0]) + __shfl_xor_sync(~0u, j % 2 ? y[0] : y[1], 1);
            __syncwarp();
            ring.fetch(slot);
            if (++slot == DEPTH) slot = 0, parity ^= 1;
            sum += __shfl_xor_sync(~0u, sum, 2);
            float *part = shared.parts[column] + row - first + g + 8 * j;
            if (j < 2) *part = strip == column ? sum : *part + sum;
        }
    }
    __syncthreads();
    if (own < end) {
        float y = 0;
#pragma unroll
        for (int each = 0; each < ACROSS; each++) y += shared.parts[each][threadIdx.x];
        a.out[own] = y + bias + before;
    }
}
