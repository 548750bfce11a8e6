// One chain on the tensor cores, by wgmma or by mma.sync. Both give a warp 16 rows of each panel, and
// a thread two neighbours in every eight columns, in two rows that are eight apart.

constexpr u32 THREAD_SUMS = TILE_COLUMNS / 2;
typedef f32 Sums[GROUP_PANELS][THREAD_SUMS];

FUNCTION void release(Ring ring) {
#if HAS_WGMMA
    if (CLUSTER > 1 && LANE < CLUSTER) barrier_arrive_at(ring.empty(), LANE);
#endif
    if (CLUSTER == 1 && LANE == 0) barrier_arrive(ring.empty());
}

#if HAS_WGMMA

// `top` is the byte of a stage at which this warpgroup's rows start. `issued` is called as soon as
// the tensor cores have all their work.
template <class Left, class Right, class Issued>
FUNCTION void run_chain(Sums& sums, Ring& ring, u32 steps, u32 top, Issued issued) {
    constexpr u32 A_STEP = Left::IS_TRANSPOSED ? 2048 : 32, B_STEP = Right::IS_TRANSPOSED ? 2048 : 32;
    EACH(panel, GROUP_PANELS) pin(sums[panel]);
    UNROLL(1) for (u32 step = 0; step < steps; step++, ring.step++) {
        barrier_wait(ring.full(), ring.parity());
        if (Producer<Left, Right>::GATHERS) async_fence();
        const u64 a = matrix_descriptor(ring.stage() + top), b = matrix_descriptor(ring.stage() + LEFT_BYTES);
        wgmma_fence();
        EACH(k, 4) EACH(panel, GROUP_PANELS) {
            wgmma(sums[panel], a + (panel * PANEL_BYTES + k * A_STEP) / 16, b + k * B_STEP / 16);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (step > 0) release({ring.base, ring.step - 1});
    }
    issued();
    wgmma_wait<0>();
    EACH(panel, GROUP_PANELS) pin(sums[panel]);
    if (steps > 0) release({ring.base, ring.step - 1});
}

#else

// Four squares of 8 rows or columns by 16 bytes of terms. Each eight lanes name one.
template <bool IS_TRANSPOSED> FUNCTION void load_squares(u32 (&to)[4], u32 tile, u32 x, u32 chunk) {
    if (IS_TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
            : "r"(tile + x / 64 * PANEL_BYTES + swizzled(8 * chunk + LANE % 8, x % 64 / 8)) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(tile + swizzled(x + LANE % 8, chunk)) : "memory");
    }
}

FUNCTION void mma(f32* sums, const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned." MMA_KIND ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

template <class Left, class Right, class Issued>
FUNCTION void run_chain(Sums& sums, Ring& ring, u32 steps, u32 top, Issued issued) {
    const u32 near = LANE / 8 % 2, far = LANE / 16;
    UNROLL(1) for (u32 step = 0; step < steps; step++, ring.step++) {
        barrier_wait(ring.full(), ring.parity());
        EACH(k, 4) {
            u32 a[GROUP_PANELS][4], b[4];
            EACH(panel, GROUP_PANELS) {
                const u32 row = 64 * panel + THREAD / 32 % 4 * 16 + 8 * near;
                load_squares<Left::IS_TRANSPOSED>(a[panel], ring.stage() + top, row, 2 * k + far);
            }
            EACH(n, TILE_COLUMNS / 16) {
                load_squares<Right::IS_TRANSPOSED>(b, ring.stage() + LEFT_BYTES, 16 * n + 8 * far, 2 * k + near);
                EACH(panel, GROUP_PANELS) {
                    mma(sums[panel] + 8 * n, a[panel], b[0], b[1]);
                    mma(sums[panel] + 8 * n + 4, a[panel], b[2], b[3]);
                }
            }
        }
        __syncwarp();
        release(ring);
    }
    issued();
}

#endif
