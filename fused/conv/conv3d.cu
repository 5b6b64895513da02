// 3D convolution on the main loop. See conv3d.py for the contract; the stride in space is 1.
//
// A block of 64 rows is 8 x 8 pixels, and a tile is a rectangle of blocks. A step fetches that rectangle with its halo,
// for one frame and some channels, and every tap in space reads it from shared memory at its own offset.
//
// If DOUBLED, it makes the four convolutions of cells_triton.py. They have N columns each, which no tile straddles,
// and `out` is seen as [clips x frames, H, 2, W, 2 N].
#include "main_loop.cuh"

constexpr bool DOUBLED = TERMS == 2;  // the second is the gain

struct Conv {
    TensorMap x, older, newer, columns[1], out, residual;
    const u16* bias;
    const float* gain;
    int tiles, column_tiles, frames, pairs, tiles_across, across_bits;  // a tile is 2 ** across_bits blocks wide
    int C, N, T, KT, step_t, zeros, front, has_residual;  // `front` is the frames before x's first

    struct Tile {
        int column, w, h, t, batch, first_kt, steps, down, across;  // the last two are within a cell
    };
    struct Row {};

    DEVICE int chunks() const { return (C + DEPTH / 2 - 1) / (DEPTH / 2); }
    DEVICE int pitch() const { return (8 << across_bits) + TAPS_ACROSS - 1; }
    DEVICE int height() const { return 16 * BLOCKS >> across_bits; }
    DEVICE At2 corner(int block) const { return {8 * (block & (1 << across_bits) - 1), 8 * (block >> across_bits)}; }

    // Columns run fastest and then frames: a tile's input serves all of those, and stays in L2 meanwhile.
    DEVICE Tile tile(int index, int rank) const {
        const int t = index / column_tiles % frames, rest = index / column_tiles / frames;
        const int place = rest % pairs * CLUSTER + rank, first_kt = min(max(zeros - t * step_t, 0), KT - 1);
        const int column = index % column_tiles * WIDTH, pixel = DOUBLED ? column / N : 0;
        return {column, place % tiles_across * (8 << across_bits), place / tiles_across * height(), t, rest / pairs,
                first_kt, (KT - first_kt) * chunks(), pixel / 2, pixel % 2};
    }

    DEVICE u32 load_rows(Tile tile, int step, u32 to, Barrier done) const {
        const int kt = tile.t * step_t + tile.first_kt + step / chunks(), frame = kt - front;
        const TensorMap& source = frame >= 0 ? x : frame == -1 ? newer : older;
        const int t = kt < zeros ? -1 : min(max(frame, 0), T - 1);
        load(to, source, At5{step % chunks() * (DEPTH / 2), tile.w + tile.across, tile.h + tile.down, t, tile.batch}, done);
        return pitch() * (height() + TAPS / TAPS_ACROSS - 1) * DEPTH;
    }
    DEVICE At2 columns_at(Tile tile, int step, int tap) const {
        return {((tile.first_kt * chunks() + step) * TAPS + tap) * (DEPTH / 2), tile.column};
    }
    DEVICE u32 block_offset(int block) const { return (corner(block).b * pitch() + corner(block).a) * DEPTH; }
    DEVICE u32 tap_offset(int tap) const { return (tap / TAPS_ACROSS * pitch() + tap % TAPS_ACROSS) * DEPTH; }
    DEVICE u32 group_stride() const { return pitch() * DEPTH; }
    DEVICE At5 out_at(Tile tile, int block, int panel) const {
        const int column = tile.column + PANEL * panel, w = tile.w + corner(block).a, h = tile.h + corner(block).b;
        if constexpr (DOUBLED) return {column - tile.down * 2 * N, w, tile.down, h, tile.batch * frames + tile.t};
        return {column, w, h, tile.t, tile.batch};
    }

    DEVICE float term(Tile tile, int which, int column) const {
        const int n = min(tile.column + column - (2 * tile.down + tile.across) * N, N - 1);
        return which ? gain[n] : bias ? widened(bias[n]) : 0;
    }
    DEVICE Row row(Tile, int) const { return {}; }
    DEVICE void finish(Tile, Results<Row>& results) const {
        auto value = [](float sum, Row, const float* terms, float residual) {
            return (DOUBLED ? sum * terms[TERMS - 1] : sum) + terms[0] + residual;
        };
        if (!DOUBLED && has_residual) results.write<true>(value);
        else results.write<false>(value);
    }
};

MAIN_LOOP_KERNEL void conv(const __grid_constant__ Conv problem) { main_loop(problem); }
