// A persistent GEMM. One warpgroup loads, and two multiply. Those either halve a tile, or take turns
// at the tensor cores, so that one's epilogue or merge runs under the other's chain.

template <class T> struct ALIGNED(RUN * sizeof(T) < 16 ? RUN * sizeof(T) : 16) Run { T at[RUN]; };

// A warp regroups its sums a strip of 8 rows by 64 columns at a time, so that a thread holds runs of
// neighbours. The gaps keep both steps free of bank conflicts.
constexpr u32 SIDE_BY_SIDE = TILE_COLUMNS / 64, STRIPS = GROUP_PANELS * 2 * SIDE_BY_SIDE;
constexpr u32 REGROUPED_PITCH = 72, STRIP_RUNS = 16 / RUN;
FUNCTION u32 regrouped(u32 row, u32 column) { return row * REGROUPED_PITCH + column + column / 32 * 4; }

// A run as it was loaded. Taking it apart waits for the load, so that is left until it is used.
template <class T> struct ALIGNED(alignof(Run<T>)) Packed {
    u32 words[sizeof(Run<T>) / 4];

    METHOD Run<T> open() {
        EACH(i, sizeof words / 4) asm volatile("" : "+r"(words[i]));
        Run<T> run;
        memcpy(&run, words, sizeof run);
        return run;
    }
};

// Adds a chain's sums into the fixed tree. Subtrees that wait for their siblings lie on a stack.
FUNCTION void merge(Sums& sums, u32 leaf, float4* stack) {
    constexpr u32 QUADS = THREAD_SUMS / 4, LEVEL = GROUP_PANELS * QUADS * 128;
    const u32 waiting = __popc(leaf), kept = leaf + 1 == LEAVES ? 0 : __popc(leaf + 1) - 1;
    UNROLL(1) for (u32 level = waiting; level > kept; level--) {
        EACH(panel, GROUP_PANELS) EACH(i, QUADS) {
            const float4 left = __ldcg(stack + (level - 1) * LEVEL + (panel * QUADS + i) * 128);
            f32* to = sums[panel] + 4 * i;
            to[0] += left.x, to[1] += left.y, to[2] += left.z, to[3] += left.w;
        }
    }
    if (leaf + 1 < LEAVES) EACH(panel, GROUP_PANELS) EACH(i, QUADS) {
        const f32* from = sums[panel] + 4 * i;
        __stcg(stack + kept * LEVEL + (panel * QUADS + i) * 128, make_float4(from[0], from[1], from[2], from[3]));
    }
}

// Registers cannot be indexed, so it bisects the strips.
template <u32 FIRST, u32 END> FUNCTION void write_strip(const Sums& sums, u32 strip, u32 to) {
    constexpr u32 MIDDLE = (FIRST + END) / 2, EIGHTH = FIRST / SIDE_BY_SIDE;
    if constexpr (MIDDLE == FIRST) {
        EACH(n, 8) {
            const f32* pair = sums[EIGHTH / 2] + FIRST % SIDE_BY_SIDE * 32 + 4 * n + EIGHTH % 2 * 2;
            asm volatile("st.shared.v2.f32 [%0], {%1, %2};" :: "r"(to + 4 * regrouped(0, 8 * n)), "f"(pair[0]), "f"(pair[1]) : "memory");
        }
    } else if (strip < MIDDLE) {
        write_strip<FIRST, MIDDLE>(sums, strip, to);
    } else {
        write_strip<MIDDLE, END>(sums, strip, to);
    }
}

// `fetch` loads what the epilogue needs for a run, some strips before `finish` gets that and the sums.
template <class Fetch, class Finish>
FUNCTION void store_tile(const Sums& sums, const Tile& tile, u32 top, f32* regrouping, Fetch fetch, Finish finish) {
    const auto each_run = [&](u32 strip, auto visit) {
        EACH(run, STRIP_RUNS) {
            const u32 eighth = strip / SIDE_BY_SIDE, y = (run * 32 + LANE) * RUN / 64, x = (run * 32 + LANE) * RUN % 64;
            const u32 row = top + eighth / 2 * 64 + eighth % 2 * 8 + y, column = tile.column + strip % SIDE_BY_SIDE * 64 + x;
            const bool has_row = PARTS == 1 && ROWS % (CLUSTER * TILE_ROWS) == 0 || row < rows(tile.part);
            if (has_row && (COLUMNS % TILE_COLUMNS == 0 || column < COLUMNS)) visit(run, row, column, regrouped(y, x));
        }
    };
    constexpr u32 AHEAD = IS_LONG_EPILOGUE ? 1 : STRIPS_AHEAD;
    decltype(fetch(tile, 0, 0)) now[STRIP_RUNS], later[AHEAD][STRIP_RUNS];
    const auto fetch_strip = [&](u32 strip) {
        if (strip < STRIPS) each_run(strip, [&](int run, u32 row, u32 column, u32) { later[strip % AHEAD][run] = fetch(tile, row, column); });
    };
    EACH(strip, AHEAD) fetch_strip(strip);
    // Long epilogues would overflow the instruction cache.
    UNROLL((IS_LONG_EPILOGUE ? 1 : STRIPS)) for (u32 strip = 0; strip < STRIPS; strip++) {
        __syncwarp();
        write_strip<0, STRIPS>(sums, strip, shared_address(regrouping + regrouped(LANE / 4, LANE % 4 * 2)));
        __syncwarp();
        EACH(run, STRIP_RUNS) now[run] = later[strip % AHEAD][run];
        fetch_strip(strip + AHEAD);
        each_run(strip, [&](int run, u32 row, u32 column, u32 at) {
            finish(tile, row, column, now[run], Run<f32>(*(const Run<f32>*)(regrouping + at)));
        });
    }
}

// Lets two warpgroups do something in turn, the first one first. It takes two named barriers.
template <bool IS_NEEDED, int BARRIER_ID> struct Turns {
    const u32 group;

    METHOD Turns(u32 group) : group(group) { if (group == 1) pass(); }
    METHOD ~Turns() { if (group == 0) await(); }
    METHOD void await() const { if (IS_NEEDED) asm volatile("bar.sync %0, 256;" :: "r"(BARRIER_ID + group) : "memory"); }
    METHOD void pass() const { if (IS_NEEDED) asm volatile("bar.arrive %0, 256;" :: "r"(BARRIER_ID + 1 - group) : "memory"); }
};

template <class Left, class Right, class Fetch, class Finish>
FUNCTION void consume(Ring ring, f32* regrouping, f32* stacks, Fetch fetch, Finish finish) {
    const u32 group = __shfl_sync(~0u, THREAD / 128 - 1, 0), top = TAKE_TURNS ? 0 : group * GROUP_ROWS;
    const u32 tree = SHARE_A_TREE ? BLOCK : 2 * BLOCK + group;
    float4* stack = (float4*)stacks + tree * (LEVELS * GROUP_PANELS * THREAD_SUMS * 32) + THREAD % 128;
    const Turns<TAKE_TURNS, 1> multiplying(group);
    const Turns<SHARE_A_TREE, 3> merging(group);
    UNROLL(1) for (u32 index = BLOCK / CLUSTER; index < TILES; index += SIDES * CLUSTERS) {
        const Tile tile = tile_at(index + group % SIDES * CLUSTERS);
        Sums sums;
        UNROLL(1) for (u32 leaf = SHARE_A_TREE * group; leaf < LEAVES; leaf += 1 + SHARE_A_TREE) {
            const Tile other = tile_at(index + (1 - group) % SIDES * CLUSTERS);
            const u32 others = TAKE_TURNS ? chain_of(other, leaf ^ SHARE_A_TREE).steps() : 0;
            EACH(panel, GROUP_PANELS) EACH(i, THREAD_SUMS) sums[panel][i] = 0;
            ring.step += group * others;
            multiplying.await();
            run_chain<Left, Right>(sums, ring, chain_of(tile, leaf).steps(), top * 128, [&] { multiplying.pass(); });
            ring.step += (1 - group) * others;
            merging.await();
            if (LEAVES > 1 && tile.exists) merge(sums, leaf, stack);
            merging.pass();
        }
        const bool has_the_root = tile.exists && (!SHARE_A_TREE || group == 1);
        if (has_the_root) store_tile(sums, tile, tile.row + top + THREAD / 32 % 4 * 16, regrouping, fetch, finish);
    }
}

template <class Left, class Right, class Fetch, class Finish>
FUNCTION void implicit_gemm(
    const void* a, const void* b, const TensorMap* a_map, const TensorMap* b_map, f32* stacks, Fetch fetch, Finish finish
) {
    typedef Producer<Left, Right> Loads;
    extern __shared__ ALIGNED(1024) u8 memory[];
    const Ring ring{shared_address(memory), 0};
    if (THREAD < STAGES) {
        barrier_init(Ring{ring.base, THREAD}.full(), Loads::ARRIVALS);
        barrier_init(Ring{ring.base, THREAD}.empty(), CLUSTER * (TAKE_TURNS ? 4 : 8));
    }
#if HAS_WGMMA
    constexpr int LOADERS_REGISTERS = !Loads::GATHERS ? 24 : Loads::uses(BY_ELEMENTS) && sizeof(Sums) <= 384 ? 152 : 104;
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    // No block may start or end while another of its cluster can write to it.
    if (CLUSTER > 1) cluster_barrier();
#endif
    BARRIER;
    if (THREAD < 128) {
#if HAS_WGMMA
        give_registers<LOADERS_REGISTERS>();
#endif
        Loads::run(ring, (const Element*)a, (const Element*)b, a_map, b_map);
    } else {
#if HAS_WGMMA
        take_registers<(504 - LOADERS_REGISTERS) / 2>();
#endif
        f32* regrouping = (f32*)(memory + STAGES * STAGE_BYTES + 256) + (THREAD / 32 - 4) * 8 * REGROUPED_PITCH;
        consume<Left, Right>(ring, regrouping, stacks, fetch, finish);
    }
#if HAS_WGMMA
    if (CLUSTER > 1) cluster_barrier();
#endif
}
