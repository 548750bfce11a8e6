// Tiles of 64 rows of bfloat16 on NVIDIA's tensor cores: how they reach shared memory, and their products.
// Hopper uses TMA and `wgmma`. Other GPUs use `cp.async` and `mma.sync`, which deal out sums alike.

// A tile is a run of panels of 64 by 64, each with the 128-byte swizzle.
constexpr u32 PANEL_BYTES = 8192, WARPS = 4 * WARPGROUPS, ALL_LANES = ~0u;

FUNCTION constexpr u32 div_ceil(u32 a, u32 b) { return (a + b - 1) / b; }
FUNCTION constexpr u32 tile_bytes(u32 width) { return div_ceil(width, 64) * PANEL_BYTES; }

// Through a shuffle, so that the compiler knows it to be the same in all lanes.
FUNCTION u32 warp_index() { return __shfl_sync(ALL_LANES, THREAD / 32, 0); }

// A stack of matrices in global memory, whose rows start on multiples of 16 bytes.
struct Stack {
    const TensorMap* map;
    const u16* first;
    u32 inner;
    i64 outer_stride, inner_stride, row_stride;

    METHOD const u16* row(u32 matrix, u32 row) const {
        return first + matrix / inner * outer_stride + matrix % inner * inner_stride + row * row_stride;
    }
};

// A thread's share of its warp's 16 rows: `at[n][i]` lies in `row_of(i)` and `column_of(n, i)`.
struct Sums { f32 at[8][4]; };

FUNCTION u32 row_of(int i) { return LANE / 4 + i / 2 * 8; }
FUNCTION u32 column_of(int n, int i) { return n * 8 + LANE % 4 * 2 + i % 2; }

// A thread's share of 16 by 16 elements of a left factor.
struct Fragment { u32 at[4]; };

FUNCTION u32 narrow_pair(f32 low, f32 high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

FUNCTION void narrow(Fragment (&left)[4], const Sums& sums) {
    EACH(k, 4) EACH(i, 4) {
        const f32* pair = sums.at[2 * k + i / 2] + i % 2 * 2;
        left[k].at[i] = narrow_pair(pair[0], pair[1]);
    }
}

FUNCTION u32 chunk_address(u32 tile, u32 row, u32 column) {
    return tile + column / 64 * PANEL_BYTES + swizzled(row, column / 8 % 8);
}

// Four squares of 8 by 8, down first, each perhaps transposed.
template <bool TRANSPOSED> FUNCTION Fragment load_fragment(u32 tile, u32 top, u32 left) {
    const u32 address = chunk_address(tile, top + LANE % 16, left + LANE / 16 * 8);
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

FUNCTION Fragment own_fragment(u32 tile, int k) { return load_fragment<false>(tile, THREAD / 32 % 4 * 16, 16 * k); }

FUNCTION void mma(f32 (&sums)[4], const Fragment& a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
}

FUNCTION void sync_warpgroup(u32 group) { asm volatile("bar.sync %0, 128;" :: "r"(group + 1) : "memory"); }

#if IS_HOPPER

constexpr u32 COPYING_LANES = 1;

FUNCTION void publish_to_copies() { async_fence(); }

// One warp's copies to shared memory, which complete a phase of the barrier together.
template <class Copy> FUNCTION void copy_together(u32 barrier, u32 bytes, Copy copy) {
    u32 is_elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
    if (is_elected) {
        barrier_arrive_expecting(barrier, bytes);
        copy();
    }
    __syncwarp();
}

// Beyond the matrix it gives zeros.
template <u32 ROWS, u32 COLUMNS> FUNCTION void copy_tile(u32 tile, u32 barrier, const Stack& from, u32 matrix, u32 block) {
    EACH(panel, div_ceil(COLUMNS, 64)) {
        copy_box(tile + panel * PANEL_BYTES, *from.map, barrier, panel * 64, block * 64, matrix % from.inner, matrix / from.inner);
    }
}

FUNCTION void copy_bytes(u32 to, u32 barrier, const void* from, u32 bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        :: "r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

FUNCTION void begin_products() { wgmma_fence(); }
FUNCTION void commit_products() { wgmma_commit(); }
template <int PENDING> FUNCTION void await_products() { wgmma_wait<PENDING>(); }

// Of a swizzled panel, `bytes` into a tile, with 1,024 bytes from each eight rows to the next.
FUNCTION u64 panel_descriptor(u32 tile, u32 bytes, u32 next_panel = 16) {
    return 0x40000040ul << 32 | (tile / 16 + bytes / 16 + (next_panel / 16 << 16));
}

#define FOUR_SUMS(way, n) way(sums.at[n][0]), way(sums.at[n][1]), way(sums.at[n][2]), way(sums.at[n][3])
#define ALL_SUMS(way) FOUR_SUMS(way, 0), FOUR_SUMS(way, 1), FOUR_SUMS(way, 2), FOUR_SUMS(way, 3), \
    FOUR_SUMS(way, 4), FOUR_SUMS(way, 5), FOUR_SUMS(way, 6), FOUR_SUMS(way, 7)
#define FRAGMENT(f) "r"(f.at[0]), "r"(f.at[1]), "r"(f.at[2]), "r"(f.at[3])
#define WGMMA(shape) "wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11," \
    "%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"

// Starts `sums = left @ right.T`.
template <u32 COLUMNS> FUNCTION void multiply_transposed(Sums& sums, u32 left, u32 right) {
    EACH(k, div_ceil(COLUMNS, 16)) {
        const u32 bytes = k / 4 * PANEL_BYTES + k % 4 * 32;
        const u64 a = panel_descriptor(left, bytes), b = panel_descriptor(right, bytes);
        if (k == 0) asm volatile(WGMMA("m64n64k16") "}, %32, %33, 0, 1, 1, 0, 0;" : ALL_SUMS("=f") : "l"(a), "l"(b));
        else asm volatile(WGMMA("m64n64k16") "}, %32, %33, 1, 1, 1, 0, 0;" : ALL_SUMS("+f") : "l"(a), "l"(b));
    }
}

// Starts `sums += left @ panel`.
FUNCTION void multiply_add(Sums& sums, const Fragment (&left)[4], u32 panel) {
    EACH(k, 4) asm volatile(WGMMA("m64n64k16") "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
        : ALL_SUMS("+f") : FRAGMENT(left[k]), "l"(panel_descriptor(panel, k * 2048)));
}

// The same, with eight more columns from the 16 rows at `ones`, which lie after the panel.
FUNCTION void multiply_add_and_total(Sums& sums, f32 (&totals)[4], const Fragment (&left)[4], u32 panel, u32 ones) {
    EACH(k, 4) asm volatile(WGMMA("m64n72k16") ",%32,%33,%34,%35}, {%36,%37,%38,%39}, %40, 1, 1, 1, 1;"
        : ALL_SUMS("+f"), "+f"(totals[0]), "+f"(totals[1]), "+f"(totals[2]), "+f"(totals[3])
        : FRAGMENT(left[k]), "l"(panel_descriptor(panel, k * 2048, ones - panel - k * 2048)));
}

#else

constexpr u32 COPYING_LANES = 32;

FUNCTION void publish_to_copies() {}

template <class Copy> FUNCTION void copy_together(u32 barrier, u32, Copy copy) {
    copy();
    barrier_arrive_after_chunks(barrier);
}

template <u32 ROWS, u32 COLUMNS> FUNCTION void copy_tile(u32 tile, u32, const Stack& from, u32 matrix, u32 block) {
    constexpr u32 RUNS = div_ceil(COLUMNS, 64) * 8;
    UNROLL(2) for (u32 run = LANE; run < 64 * RUNS; run += 32) {
        const u32 row = run / RUNS, column = run % RUNS * 8;
        const bool is_inside = block * 64 + row < ROWS && column < COLUMNS;
        copy_chunk(chunk_address(tile, row, column), is_inside ? from.row(matrix, block * 64 + row) + column : from.first, is_inside);
    }
}

FUNCTION void copy_bytes(u32 to, u32, const void* from, u32 bytes) {
    for (u32 at = LANE * 16; at < bytes; at += 512) copy_chunk(to + at, (const u8*)from + at, true);
}

FUNCTION void begin_products() {}
FUNCTION void commit_products() {}
template <int PENDING> FUNCTION void await_products() {}

template <u32 COLUMNS> FUNCTION void multiply_transposed(Sums& sums, u32 left, u32 right) {
    sums = {};
    EACH(k, div_ceil(COLUMNS, 16)) {
        const Fragment a = own_fragment(left, k);
        EACH(n, 4) {
            const Fragment b = load_fragment<false>(right, 16 * n, 16 * k);
            EACH(half, 2) mma(sums.at[2 * n + half], a, b.at[half], b.at[half + 2]);
        }
    }
}

FUNCTION void multiply_add(Sums& sums, const Fragment (&left)[4], u32 panel) {
    EACH(k, 4) EACH(n, 4) {
        const Fragment b = load_fragment<true>(panel, 16 * k, 16 * n);
        EACH(half, 2) mma(sums.at[2 * n + half], left[k], b.at[2 * half], b.at[2 * half + 1]);
    }
}

#endif

// Keeps the compiler from moving a use of these registers across the start or the end of a product.
FUNCTION void pin_four(f32 (&four)[4]) { EACH(i, 4) asm volatile("" : "+f"(four[i]) :: "memory"); }
FUNCTION void pin(Sums& sums) { EACH(n, 8) pin_four(sums.at[n]); }
FUNCTION void pin(Fragment (&left)[4]) { EACH(k, 4) EACH(i, 4) asm volatile("" : "+r"(left[k].at[i]) :: "memory"); }
template <int PANELS> FUNCTION void pin(Sums (&sums)[PANELS]) { EACH(panel, PANELS) pin(sums[panel]); }

// Stores 32 columns of a warp's 16 rows, each row times its factor. Lanes trade pairs, to store 16 bytes each.
template <u32 ROWS, u32 COLUMNS>
FUNCTION void store_columns(const Stack& to, u32 matrix, u32 top, u32 left, const f32 (*sums)[4], f32 upper, f32 lower) {
    EACH(half, 2) {
        const f32 factor = half ? lower : upper;
        u32 pairs[4];
        EACH(n, 4) {
            pairs[n] = narrow_pair(sums[n][2 * half] * factor, sums[n][2 * half + 1] * factor);
            // x * -0 + x turns -0 into 0, and an infinity into NaN.
            asm("fma.rn.bf16x2 %0, %0, %1, %0;" : "+r"(pairs[n]) : "r"(0x80008000u));
        }
        EACH(turn, 2) EACH(n, 4) {
            const int bit = 1 << turn;
            if (n & bit) continue;
            const bool is_odd = LANE & bit;
            const u32 traded = __shfl_xor_sync(ALL_LANES, is_odd ? pairs[n] : pairs[n + bit], bit);
            pairs[n] = is_odd ? traded : pairs[n];
            pairs[n + bit] = is_odd ? pairs[n + bit] : traded;
        }
        const u32 row = top + row_of(2 * half), column = left + LANE % 4 * 8;
        if (row < ROWS && column < COLUMNS) {
            // In C++, the compiler would split it into four stores.
            asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};"
                :: "l"(to.row(matrix, row) + column), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
        }
    }
}

template <u32 ROWS, u32 COLUMNS>
FUNCTION void store_panel(const Stack& to, u32 matrix, u32 top, u32 panel, const Sums& sums, f32 upper, f32 lower) {
    EACH(side, 2) store_columns<ROWS, COLUMNS>(to, matrix, top, panel * 64 + side * 32, sums.at + 4 * side, upper, lower);
}
