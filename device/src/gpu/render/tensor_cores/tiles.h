// bfloat16 matrices on NVIDIA's tensor cores, in blocks of four warps that each make 16 rows.
//
// Every product takes its terms 16 at a time, in index order, from zero. So its bits depend neither
// on which factor is transposed, nor on runs of zeros that are left out, nor on the kernel it is in.

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define METHOD __device__ __forceinline__
#define LANE (THREAD % 32)

constexpr int THREADS = 128, BLOCK_ROWS = 64, STEP = 32;

FUNCTION constexpr int padded(int width) { return (width + 15) / 16 * 16; }

// A thread's share of 16 rows. `at[n][i]` lies in `row(i)` and `column(n, i)`.
template <int WIDTH> struct Sums {
    f32 at[padded(WIDTH) / 8][4];

    template <u32 HEIGHT, u32 FULL_WIDTH> METHOD void store(f32* matrix, u32 top, u32 left) const;
};

FUNCTION u32 row(int i) { return LANE / 4 + i / 2 * 8; }
FUNCTION u32 column(int n, int i) { return n * 8 + LANE % 4 * 2 + i % 2; }

template <int WIDTH> template <u32 HEIGHT, u32 FULL_WIDTH>
METHOD void Sums<WIDTH>::store(f32* matrix, u32 top, u32 left) const {
    EACH(n, padded(WIDTH) / 8) EACH(half, 2) {
        const u32 y = top + row(2 * half), x = left + column(n, 0);
        const f32* pair = at[n] + 2 * half;
        f32* to = matrix + (u64)y * FULL_WIDTH + x;
        if (y >= HEIGHT || x >= FULL_WIDTH) continue;
        if (FULL_WIDTH % 2 == 0) {
            *(float2*)to = make_float2(pair[0], pair[1]);
        } else {
            to[0] = pair[0];
            if (x + 1 < FULL_WIDTH) to[1] = pair[1];
        }
    }
}

// A thread's share of 16 by 16 elements: a left factor, or two right ones of 8 columns.
struct Fragment { u32 at[4]; };

FUNCTION void multiply_add(f32 (&sums)[4], const Fragment& a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
}

// Part of a matrix, in shared memory. Eight spare columns put neighbouring rows on different banks.
template <int ROWS, int COLUMNS> struct ALIGNED(16) Tile {
    u16 at[ROWS][padded(COLUMNS) + 8];

    // Starts to copy. Beyond the matrix it gives zeros.
    template <u32 HEIGHT, u32 WIDTH> METHOD void fetch(const u16* matrix, u32 top, u32 left) {
        constexpr int RUNS = padded(COLUMNS) / 8;
        EACH(turn, (ROWS * RUNS + THREADS - 1) / THREADS) {
            const u32 run = turn * THREADS + THREAD, y = run / RUNS, x = run % RUNS * 8;
            if (ROWS * RUNS % THREADS != 0 && y >= ROWS) break;
            const bool inside = top + y < HEIGHT && left + x < WIDTH;
            const u16* from = inside ? matrix + (u64)(top + y) * WIDTH + left + x : matrix;
            if (WIDTH % 8 == 0) {
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                    :: "r"((u32)__cvta_generic_to_shared(&at[y][x])), "l"(from), "r"(inside ? 16 : 0) : "memory");
            } else {
                EACH(e, 8) at[y][x + e] = inside && left + x + e < WIDTH ? from[e] : 0;
            }
        }
    }

    // Four squares of 8 by 8, down first or else across first, each perhaps transposed.
    template <bool DOWN_FIRST, bool TRANSPOSED> METHOD Fragment squares(u32 top, u32 left) const {
        const u32 first = LANE / 8 % 2 * 8, second = LANE / 16 * 8;
        const u32 y = top + LANE % 8 + (DOWN_FIRST ? first : second), x = left + (DOWN_FIRST ? second : first);
        const u32 address = (u32)__cvta_generic_to_shared(&at[y][x]);
        Fragment f;
        if (TRANSPOSED) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3]) : "r"(address) : "memory");
        } else {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3]) : "r"(address) : "memory");
        }
        return f;
    }
};

// Adds `a` times the 16 rows from `k`, and the columns from `left`, of a tile or of its transpose.
template <bool TRANSPOSED, int WIDTH, class T>
FUNCTION void multiply_add(Sums<WIDTH>& sums, const Fragment& a, const T& tile, u32 k, u32 left) {
    EACH(n, padded(WIDTH) / 16) {
        const Fragment b = TRANSPOSED ? tile.template squares<false, false>(left + 16 * n, k)
                                      : tile.template squares<true, true>(k, left + 16 * n);
        multiply_add(sums.at[2 * n], a, b.at[0], b.at[1]);
        multiply_add(sums.at[2 * n + 1], a, b.at[2], b.at[3]);
    }
}

// Goes from `start` to `end` by steps, with the next tiles on their way meanwhile.
template <int DEPTH, class Fetch, class Visit>
FUNCTION void sweep(u32 start, u32 end, Fetch fetch, Visit visit) {
    if (start < end) fetch(0, start);
    UNROLL(1) for (u32 first = start, side = 0; first < end; first += DEPTH, side ^= 1) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        BARRIER;
        if (first + DEPTH < end) fetch(side ^ 1, first + DEPTH);
        UNROLL(1) for (u32 within = 0; within < DEPTH && first + within < end; within += STEP) {
            visit(side, within, first + within);
        }
    }
    BARRIER;
}
