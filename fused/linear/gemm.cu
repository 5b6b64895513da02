// x W^T on the main loop: with an activation, in int8, or with a W that is 2:4 sparse. gemm_cuda.py has the contracts.
#include "main_loop.cuh"

// x * sigmoid(2 * half).
DEVICE float gated(float x, float half) {
    float y;
    if constexpr (HALF[0] == 'b') {  // the fast tanh has 11 bits, which is too few for fp16
        asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(half));
        return fmaf(y, 0.5f * x, 0.5f * x);
    }
    asm("{ .reg .f32 e; ex2.approx.ftz.f32 e, %1; add.f32 e, e, 0f3F800000; rcp.approx.ftz.f32 %0, e; }"
        : "=f"(y) : "f"(half * -2.8853900818f));
    return x * y;
}
DEVICE float gelu_tanh(float x) { return gated(x, x * fmaf(x * x, 0.0356774081f, 0.7978845608f)); }
DEVICE float silu(float x) { return gated(x, 0.5f * x); }

// A sparse W has to be the operand with the rows, and the tokens are then the columns.
struct Gemm {
    TensorMap rows, columns[2], out, residual, kept;
    float *x_terms, *w_terms;  // for int8, as in `Codes`
    const u16 *bias, *second;  // the gate for int8, and the value's bias for SwiGLU
    int tiles, row_tiles, column_tiles, band, steps, M, N, has_residual;

    struct Tile {
        int row, column, steps;
    };
    struct Row {
        float scale, along;  // or, for a sparse W, its bias
        float squares;
        int m;
    };
    enum { BIAS, SECOND, SCALE, ALONG };

    // Tiles go down each column of a band, so that both operands stay in L2.
    DEVICE Tile tile(int index, int rank) const {
        const int first = index / (band * column_tiles) * band, within = index - first * column_tiles;
        const int height = min(row_tiles - first, band);
        return {((first + within % height) * CLUSTER + rank) * ROWS, within / height * OUT_WIDTH, steps};
    }

    DEVICE u32 load_rows(Tile tile, int step, u32 to, Barrier done) const {
        load(to, rows, At2{step * (INT8 ? ROW_BYTES : ROW_BYTES / 2), tile.row}, done);
        if constexpr (SPARSE) load(to + ROWS * ROW_BYTES, kept, At2{step * 128, tile.row / 64}, done);
        return ROWS * (ROW_BYTES + 8 * SPARSE);
    }
    DEVICE At2 columns_at(Tile tile, int step, int) const { return {step * (INT8 ? DEPTH : DEPTH / 2), tile.column}; }
    DEVICE u32 block_offset(int block) const { return block * 64 * ROW_BYTES; }
    DEVICE u32 tap_offset(int) const { return 0; }
    DEVICE u32 group_stride() const { return 8 * ROW_BYTES; }
    DEVICE At2 out_at(Tile tile, int block, int panel) const {
        return SPARSE ? At2{tile.row + 64 * block, tile.column} : At2{tile.column + PANEL * panel, tile.row + 64 * block};
    }

    DEVICE float term(Tile tile, int which, int column) const {
        const int n = min(tile.column + column, N - 1);
        if (SPARSE) return 0;
        if (which == SECOND) return second ? widened(second[n]) : 0;
        if (INT8) return w_terms[(which == BIAS ? 2 : which - SCALE) * N + n];
        return bias ? widened(bias[n]) : 0;
    }
    DEVICE Row row(Tile tile, int row) const {
        if (SPARSE) return {0, bias ? widened(bias[min(tile.row + row, N - 1)]) : 0};
        const int m = min(tile.row + row, M - 1);
        return INT8 ? Row{x_terms[m], x_terms[M + m], 0, tile.row + row} : Row{};
    }

    DEVICE static float scaled(Sum sum, Row row, const float* terms) {
        return fmaf(float(sum) * row.scale, terms[SCALE], fmaf(row.along, terms[ALONG], terms[BIAS]));
    }
    DEVICE void store_norms(const Row (&rows)[2]) const {
        for (Row row : rows) {
            row.squares += __shfl_xor_sync(~0u, row.squares, 1);
            row.squares += __shfl_xor_sync(~0u, row.squares, 2);
            if (row.m < M && threadIdx.x % 4 == 0) x_terms[2 * M + row.m] = sqrtf(row.squares);
        }
    }
    DEVICE void finish(Tile tile, Results<Row>& results) const {
        if (INT8 && has_residual) {
            results.write<true>([](Sum sum, Row& row, const float* terms, float residual) {
                const float y = scaled(sum, row, terms);
                row.squares += y * y;
                return fmaf(y, terms[SECOND], residual);
            });
            if (tile.column == 0) store_norms(results.rows[0]);
            return;
        }
        results.write<false>([](Sum sum, Row row, const float* terms, float partner) {
            if constexpr (INT8) return scaled(sum, row, terms);
            else if constexpr (SPARSE) return sum + row.along;
            else if constexpr (PAIRED) return silu(sum + terms[BIAS]) * (partner + terms[SECOND]);
            else return gelu_tanh(sum + terms[BIAS]);
        });
    }
};

MAIN_LOOP_KERNEL void gemm(const __grid_constant__ Gemm problem) { main_loop(problem); }
