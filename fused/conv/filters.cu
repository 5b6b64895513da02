// Lays a convolution's weight out in the order in which conv3d.cu reads it: [N, KT, chunks, KH x KW, chunk].
// Channels past the end are zero. Keeping this would double the model's memory.
#include "kernel.cuh"

struct Filters {
    const u16* weight;
    u16* out;
    int C, KT, KH, KW, chunk, stride_n, stride_c, stride_t, stride_h, stride_w;
};

extern "C" __global__ void filters(Filters p) {
    await_inputs();
    const int chunks = (p.C + p.chunk - 1) / p.chunk, taps = p.KH * p.KW, n = blockIdx.x / p.KT, kt = blockIdx.x % p.KT;
    const u16* __restrict__ weight = p.weight + (long long)n * p.stride_n + kt * p.stride_t;
    u16* __restrict__ out = p.out + (long long)blockIdx.x * chunks * taps * p.chunk;
    for (int c = threadIdx.x; c < chunks * p.chunk; c += blockDim.x) {
#pragma unroll 9
        for (int tap = 0; tap < taps; tap++)
            out[(c / p.chunk * taps + tap) * p.chunk + c % p.chunk] =
                c < p.C ? weight[c * p.stride_c + tap / p.KW * p.stride_h + tap % p.KW * p.stride_w] : 0;
    }
}
