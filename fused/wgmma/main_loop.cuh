// One persistent block on each multiprocessor takes tile after tile. Its warps each have one job:
//
//   warp 0      has the copy engine fill a ring of stages with operands
//   warp 1      has it store the last tile's results and fetch the next one's residual, and fetches per-column terms
//   warps 4-11  are two warpgroups, which each multiply BLOCKS x 64 rows by WIDTH columns, and finish their results
//
// The two blocks of a cluster take neighbouring rows, and each fetches half of the columns' operand for both.
// If PAIRED, those halves are of two matrices, and each result is made from one sum of each.
// A step's rows serve TAPS stages, each of which may read them from another offset: that is a convolution's halo.
// The sizes and `multiply` are in "tile.cuh", which tiles.py writes. A `Problem` says where things lie:
//
//   int tiles                                 for a cluster
//   Tile tile(index, rank)                    with its number of `steps`
//   u32 load_rows(tile, step, to, done)       gives the bytes
//   At2 columns_at(tile, step, tap)           in the maps `columns`
//   u32 block_offset(block), tap_offset(tap), group_stride()     within a step's rows, in bytes
//   At out_at(tile, block, panel)             in the maps `out` and, if `has_residual`, `residual`
//   float term(tile, which, column)           TERMS of them for each column
//   Row row(tile, row)                        the same for a row
//   void finish(tile, results)                calls `results.write`
#pragma once
#include "tile.cuh"

constexpr int CLUSTER = 2, PANELS = TRANSPOSED ? 1 : OUT_WIDTH / PANEL;
constexpr u32 COLUMN_BYTES = WIDTH * DEPTH, BLOCK_BYTES = 64 * OUT_WIDTH * 2;

struct Shared {
    char results[2 * BLOCKS * BLOCK_BYTES], rows[SLOTS * SLOT_BYTES], columns[STAGES * COLUMN_BYTES];
    float terms[TERMS][OUT_WIDTH];
    u64 full[STAGES], empty[STAGES], room, finished;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Ring {
    int at = 0;
    u32 lap = 0;

    DEVICE void advance(int length) {
        if (++at == length) at = 0, lap ^= 1;
    }
};

template <class Problem, class Work> DEVICE void for_each_tile(const Problem& problem, Work work) {
    for (int index = blockIdx.x / CLUSTER; index < problem.tiles; index += gridDim.x / CLUSTER)
        work(problem.tile(index, blockIdx.x % CLUSTER));
}

// A slot of rows needs no barrier of its own: there are enough of them that its last stage has been emptied.
template <class Problem> DEVICE void fetch_operands(const Problem& problem, Shared& shared) {
    const Barrier full{address(shared.full)}, empty{address(shared.empty)};
    const int rank = blockIdx.x % CLUSTER, share = rank * (WIDTH / CLUSTER);
    Ring stage, slot;
    for_each_tile(problem, [&](auto tile) {
        for (int step = 0; step < tile.steps; step++, slot.advance(SLOTS)) {
#pragma unroll 1
            for (int tap = 0; tap < TAPS; tap++, stage.advance(STAGES)) {
                empty[stage.at].await(stage.lap ^ 1);
                u32 rows = address(shared.rows) + slot.at * SLOT_BYTES;
                u32 bytes = tap ? 0 : problem.load_rows(tile, step, rows, full[stage.at]);
                At2 at = problem.columns_at(tile, step, tap);
                multicast(address(shared.columns) + stage.at * COLUMN_BYTES + share * DEPTH,
                          problem.columns[PAIRED ? rank : 0], {at.a, PAIRED ? at.b : at.b + share}, full[stage.at],
                          (1 << CLUSTER) - 1);
                full[stage.at].arrive_expecting(bytes + COLUMN_BYTES);
            }
        }
    });
}

template <class Problem> DEVICE void move_results(const Problem& problem, Shared& shared) {
    const Barrier room{address(&shared.room)}, finished{address(&shared.finished)};
    const int lane = threadIdx.x % 32;
    u32 lap = 0;
    for_each_tile(problem, [&](auto tile) {
        auto for_each_panel = [&](auto copy) {
#pragma unroll 1
            for (int i = 0; i < 2 * BLOCKS * PANELS; i++)
                copy(problem.out_at(tile, i / PANELS, i % PANELS), address(shared.results) + i * (BLOCK_BYTES / PANELS));
        };
        if (lane == 0 && problem.has_residual)
            for_each_panel([&](auto at, u32 panel) { load(panel, problem.residual, at, room); });
        for (int column = lane; column < OUT_WIDTH; column += 32)
            for (int which = 0; which < TERMS; which++) shared.terms[which][column] = problem.term(tile, which, column);
        room.arrive_expecting(lane == 0 && problem.has_residual ? sizeof shared.results : 0);
        finished.await(lap);
        lap ^= 1;
        if (lane == 0) {
            for_each_panel([&](auto at, u32 panel) { store(problem.out, at, panel); });
            await_stores_read();
        }
        __syncwarp();
    });
    await_stores_done();
}

// One thread's sums. Of each 16 x 16 values, it has two neighbours in each of the four quarters.
template <class Row> struct Results {
    Sum sums[BLOCKS][WIDTH / 2];
    Row rows[BLOCKS][2];
    Shared& shared;
    int first_block, warp, lane;

    DEVICE u32 place(int block, int sixteen) const {
        const int row = 16 * warp + (lane & 8), column = 16 * sixteen + lane / 16 * 8;
        const u32 within = TRANSPOSED ? (column + lane % 8) * 128 + 2 * row
                                      : (16 * sixteen / PANEL * 64 + row + lane % 8) * (2 * PANEL) + column % PANEL * 2;
        return address(shared.results) + (first_block + block) * BLOCK_BYTES + (within ^ within >> 3 & (2 * PANEL - 16));
    }

    // `value` takes a sum, its row, its column's terms, and the residual or, if PAIRED, the sum's partner.
    template <bool RESIDUAL, class Value> DEVICE void write(Value value) {
#pragma unroll
        for (int sixteen = 0; sixteen < OUT_WIDTH / 16; sixteen++) {
            float terms[2][2][TERMS];
#pragma unroll
            for (int i = 0; i < 2 * TERMS; i++) {
                float2 two = reinterpret_cast<const float2*>(shared.terms[i / 2])[8 * sixteen + i % 2 * 4 + lane % 4];
                terms[i % 2][0][i / 2] = two.x, terms[i % 2][1][i / 2] = two.y;
            }
#pragma unroll
            for (int block = 0; block < BLOCKS; block++) {
                u32 pairs[4] = {};
                if constexpr (RESIDUAL) load_matrices(pairs, place(block, sixteen));
#pragma unroll
                for (int quarter = 0; quarter < 4; quarter++) {
                    auto one = [&](int i) {
                        const Sum* own = &sums[block][8 * sixteen + 2 * quarter + i];
                        const float other = PAIRED ? own[PAIRED * WIDTH / 4] : widened(u16(pairs[quarter] >> 16 * i));
                        return value(*own, rows[block][quarter % 2], terms[quarter / 2][i], other);
                    };
                    pairs[quarter] = rounded(one(0), one(1));
                }
                store_matrices<TRANSPOSED>(place(block, sixteen), pairs);
            }
        }
    }
};

template <class Problem> DEVICE void multiply_tiles(const Problem& problem, Shared& shared, int group) {
    const Barrier full{address(shared.full)}, empty{address(shared.empty)};
    const Barrier room{address(&shared.room)}, finished{address(&shared.finished)};
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32, first_block = group * BLOCKS;
    const u32 all_rows = address(shared.rows) & 0x3FFFF;
    Results<typename Problem::Row> results{{}, {}, shared, first_block, warp, lane};
    Ring stage, slot;
    u32 lap = 0;
    for_each_tile(problem, [&](auto tile) {
#pragma unroll
        for (int i = 0; i < 2 * BLOCKS; i++)
            results.rows[i / 2][i % 2] = problem.row(tile, 64 * (first_block + i / 2) + 16 * warp + i % 2 * 8 + lane / 4);
        for (int step = 0; step < tile.steps; step++, slot.advance(SLOTS)) {
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++, stage.advance(STAGES)) {
                full[stage.at].await(stage.lap);
                u32 rows = all_rows + slot.at * SLOT_BYTES + problem.tap_offset(tap), kept[BLOCKS] = {};
                u64 columns = operand(all_rows + sizeof shared.rows + stage.at * COLUMN_BYTES, DEPTH, 8 * DEPTH);
                if constexpr (SPARSE) {  // which two of each four weights are there
                    const u32* words = reinterpret_cast<const u32*>(shared.rows + slot.at * SLOT_BYTES + ROWS * ROW_BYTES);
#pragma unroll
                    for (int block = 0; block < BLOCKS; block++) {  // zero, as past the end, is no valid choice
                        const u32 word = words[128 * (first_block + block) + threadIdx.x % 128];
                        kept[block] = word ? word : 0x44444444;
                    }
                }
                begin_products();
#pragma unroll
                for (int k = 0; k < ROW_BYTES / 32; k++) {
#pragma unroll
                    for (int block = 0; block < BLOCKS; block++) {
                        u64 left = operand(rows + problem.block_offset(first_block + block), ROW_BYTES, problem.group_stride());
                        multiply(results.sums[block], left + 2 * k, columns + 2 * k * (DEPTH / ROW_BYTES), step | tap | k,
                                 kept[block], k);
                    }
                }
                end_products();
                await_products();  // the other warpgroup keeps the tensor cores busy meanwhile
                if (lane < CLUSTER) empty[stage.at].arrive_in_block(lane);
            }
        }
#pragma unroll
        for (int i = 0; i < BLOCKS * WIDTH / 2; i++) settle(results.sums[i / (WIDTH / 2)][i % (WIDTH / 2)]);
        room.await(lap);
        lap ^= 1;
        problem.finish(tile, results);
        show_to_copy_engine();
        finished.arrive();
    });
}

#define MAIN_LOOP_KERNEL extern "C" __global__ __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)

template <class Problem> DEVICE void main_loop(const Problem& problem) {
    extern __shared__ __align__(1024) char memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (threadIdx.x == 0) {
        for (int i = 0; i < STAGES; i++) {
            Barrier{address(shared.full)}[i].start(1);
            Barrier{address(shared.empty)}[i].start(8 * CLUSTER);
        }
        Barrier{address(&shared.room)}.start(32);
        Barrier{address(&shared.finished)}.start(256);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    meet_cluster();
    await_inputs();
    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 0) fetch_operands(problem, shared);
        if (warp == 1) move_results(problem, shared);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        multiply_tiles(problem, shared, warp / 4 - 1);
    }
    __syncwarp();
    meet_cluster();  // the other block may still have to reach this one's barriers
}
