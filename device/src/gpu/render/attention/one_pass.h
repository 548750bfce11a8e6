// All three gradients in one pass, on Hopper, for heads of one panel. A thread block takes a whole head, two
// blocks of keys in each turn. The gradients by their scores cross shared memory, and each warpgroup
// carries on 32 columns of the queries' chains, which wait in `carries` from one turn to the next.

// Starts `sums += left.T @ right`, for 32 columns of `right`.
FUNCTION void multiply_add_transposed(f32 (&at)[4][4], u32 left, u32 right) {
    struct { f32 (&at)[4][4]; } sums = {at};
    EACH(k, 4) asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
        "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, %16, %17, 1, 1, 1, 1, 1;"
        : FOUR_SUMS("+f", 0), FOUR_SUMS("+f", 1), FOUR_SUMS("+f", 2), FOUR_SUMS("+f", 3)
        : "l"(panel_descriptor(left, k * 2048)), "l"(panel_descriptor(right, k * 2048)));
}

FUNCTION void store_fragments(u32 tile, const Fragment* left) {
    EACH(k, 4) asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
        :: "r"(chunk_address(tile, THREAD / 32 % 4 * 16 + LANE % 16, 16 * k + LANE / 16 * 8)), FRAGMENT(left[k]) : "memory");
}

// What is known of one query before its tiles arrive.
struct Saved {
    float2 statistics;
    u32 seed;

    METHOD Saved(const f32* all, const u32* seeds, u32 head, u32 row) {
        const bool exists = head < HEADS && row < QUERIES;
        statistics = exists ? ((const float2*)all)[(u64)head * QUERIES + row] : make_float2(INFINITE, 0);
        seed = HAS_DROPOUT && exists ? seeds[(u64)head * QUERIES + row] : 0;
    }
};

FUNCTION void attention_gradients(Stack query, Stack key, Stack value, Stack arriving, Stack result, const f32* statistics,
                                  const Mask* mask, const u32* seeds, Stack to_query, Stack to_key, Stack to_value, f32* carries) {
    Sweep sweep(
        [&](u32 to, u32 barrier, u32 matrix, u32 block) {
            copy_tile<KEYS, WIDTH>(to, barrier, key, matrix, block);
            copy_tile<KEYS, VALUE_WIDTH>(to + VALUE_TILE, barrier, value, matrix, block);
        },
        [&](u32 to, u32 barrier, u32 matrix, u32 block, u32 tile) {
            copy_tile<QUERIES, WIDTH>(to, barrier, query, matrix, block);
            copy_tile<QUERIES, VALUE_WIDTH>(to + VALUE_TILE, barrier, arriving, matrix, block);
            if (tile == 0) copy_tile<QUERIES, VALUE_WIDTH>(to + AFTER_TILES, barrier, result, matrix, block);
        });
    const u32 side = sweep.group(), first_row = sweep.warp % 4 * 16, own_row = first_row + row_of(2 * side);
    Saved saved(statistics, seeds, BLOCK, own_row);
    UNROLL(1) for (Turn turn(0); turn.exists(); turn = turn.next()) {
        KeySums sums(sweep.await_own(), sweep.top_row(turn), 0);
        Masking masking(mask, turn.matrix, sums.top);
        const u32 keys = sums.own - side * OWN_BYTES + side * 64;
        UNROLL(1) for (u32 block = turn.first; block < QUERY_BLOCKS; block++) {
            const u32 met = blocks_seen(block), crossing = sweep.spare() + sweep.taken % 2 * 2 * PANEL_BYTES;
            const u32 planes = sweep.spare() + 4 * PANEL_BYTES + block * PLANES * 512;
            float4* carry = (float4*)carries + ((u64)BLOCK * QUERY_BLOCKS + block) * 1024 + THREAD;
            f32 chains[4][4] = {};
            if (turn.tile > 0) EACH(n, 4) *(float4*)chains[n] = carry[256 * n];
            masking.fetch(block);
            const u32 stage = sweep.await_stage();
            sweep.advance();
            if (turn.tile == 0) {
                const f32 mean = mean_gradient(stage + VALUE_TILE, stage + AFTER_TILES, side);
                if (LANE % 4 == 0) {
                    describe_query((f32*)__cvta_shared_to_generic(planes), own_row, saved.statistics.x * -SHRINK, saved.statistics.y, mean, saved.seed);
                }
                const bool is_last = block == QUERY_BLOCKS - 1;
                saved = Saved(statistics, seeds, is_last ? turn.matrix + gridDim.x : turn.matrix, is_last ? own_row : own_row + (block + 1) * 64);
                BARRIER;
            }
            if (2 * turn.tile >= met) continue;

            if (2 * turn.tile + side < met) {
                sums.add(stage, planes, masking, block, [] {}, [&](const Fragment* left) { store_fragments(crossing + side * PANEL_BYTES, left); });
            }
            async_fence();
            BARRIER;
            EACH(n, 4) pin_four(chains[n]);
            EACH(half, 2) if (half == 0 || 2 * turn.tile + 1 < met) {
                begin_products();
                multiply_add_transposed(chains, crossing + half * PANEL_BYTES, keys + half * OWN_BYTES);
                commit_products();
            }
            sums.await();
            EACH(n, 4) pin_four(chains[n]);
            if (2 * turn.tile + 2 < met) {
                EACH(n, 4) carry[256 * n] = *(float4*)chains[n];
            } else {
                store_columns<QUERIES, WIDTH>(to_query, turn.matrix, block * 64 + first_row, side * 32, chains, SCALE, SCALE);
            }
        }
        sweep.release_own(turn);
        sums.store(to_key, to_value, turn.matrix);
    }
}
