// The gradients by the keys and the values. Each warpgroup keeps a block of them, and the queries pass it.

FUNCTION float4 load_four(u32 address) {
    float4 four;
    asm volatile("ld.shared.v4.f32 {%0,%1,%2,%3}, [%4];" : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w) : "r"(address) : "memory");
    return four;
}

// It works on the transposed scores. Registers hold two panels of each gradient, so wider ones take SLICES turns.
struct KeySums {
    static constexpr u32 KEY_SHARE = div_ceil(PANELS, SLICES), VALUE_SHARE = div_ceil(VALUE_PANELS, SLICES);
    Sums keys[KEY_SHARE] = {}, values[VALUE_SHARE] = {};
    u32 own, top, slice, powers[2];

    METHOD KeySums(u32 own, u32 top, u32 slice) : own(own), top(top), slice(slice) {
        if (HAS_DROPOUT) EACH(half, 2) powers[half] = multiplier_power(top + row_of(2 * half) + 1);
    }

    METHOD u32 first_block() const {
        return top / 64 >= KEY_BLOCKS ? QUERY_BLOCKS : IS_CAUSAL ? min(top / 64, QUERY_BLOCKS) : 0;
    }

    // Takes in the block of queries at `stage`, and leaves its last products running. `before_weights`
    // is called once the earlier ones have ended, and `with_gradients` gets the gradients by the scores.
    template <class Before, class With>
    METHOD void add(u32 stage, u32 planes, Masking& masking, u32 block, Before before_weights, With with_gradients) {
        Sums scores, gradients, dropped;
        begin_products();
        multiply_transposed<WIDTH>(scores, own, stage);
        commit_products();
        multiply_transposed<VALUE_WIDTH>(gradients, own + VALUE_TILE, stage + VALUE_TILE);
        commit_products();
        // Where registers allow, the first plane arrives while the scores are made.
        constexpr bool IS_EARLY = KEY_SHARE + VALUE_SHARE == 2 && PLANES == 1;
        const u32 pairs = planes + LANE % 4 * 16;
        float4 early[8];
        if (IS_EARLY) EACH(n, 8) early[n] = load_four(pairs + n * 64);
        await_products<1>();
        before_weights();
        pin(scores);
        masking.apply(scores, block);
        f32 means[8][2];
        u32 kept = 0;
        EACH(n, 8) {
            const float4 main = IS_EARLY ? early[n] : load_four(pairs + n * 64), more = PLANES == 2 ? load_four(pairs + 512 + n * 64) : main;
            means[n][0] = main.z, means[n][1] = main.w;
            EACH(i, 4) {
                const f32 shrunk = fma(scores.at[n][i], SHRINK, i % 2 ? main.y : main.x);
                scores.at[n][i] = weight(HAS_BIAS ? fma(i % 2 ? more.y : more.x, -SHRINK, shrunk) : shrunk);
                const bool is_kept = !HAS_DROPOUT || float_bits(i % 2 ? more.w : more.z) * powers[i / 2] >= THRESHOLD;
                dropped.at[n][i] = is_kept ? scores.at[n][i] : 0.0f;
                kept |= (u32)is_kept << (4 * n + i);
            }
        }
        Fragment weights[4], left[4];
        narrow(weights, dropped);
        pin(weights), pin(values);
        begin_products();
        EACH(panel, VALUE_SHARE) {
            multiply_add(values[panel], weights, stage + VALUE_TILE + min(slice * VALUE_SHARE + panel, VALUE_PANELS - 1) * PANEL_BYTES);
        }
        commit_products();
        await_products<1>();
        pin(gradients);
        EACH(n, 8) EACH(i, 4) scores.at[n][i] *= weight_gradient(gradients.at[n][i], means[n][i % 2], kept >> (4 * n + i) & 1);
        narrow(left, scores);
        with_gradients(left);
        pin(left), pin(keys);
        begin_products();
        EACH(panel, KEY_SHARE) multiply_add(keys[panel], left, stage + min(slice * KEY_SHARE + panel, PANELS - 1) * PANEL_BYTES);
        commit_products();
    }

    METHOD void await() {
        await_products<0>();
        pin(keys), pin(values);
    }

    METHOD void store(const Stack& to_key, const Stack& to_value, u32 matrix) const {
        EACH(panel, KEY_SHARE) store_panel<KEYS, WIDTH>(to_key, matrix, top, slice * KEY_SHARE + panel, keys[panel], SCALE, SCALE);
        EACH(panel, VALUE_SHARE) {
            store_panel<KEYS, VALUE_WIDTH>(to_value, matrix, top, slice * VALUE_SHARE + panel, values[panel], KEPT_SCALE, KEPT_SCALE);
        }
    }
};

FUNCTION void attention_to_keys(Stack query, Stack key, Stack value, Stack arriving, const f32* planes, const Mask* mask,
                                Stack to_key, Stack to_value) {
    Sweep sweep(
        [&](u32 to, u32 barrier, u32 matrix, u32 block) {
            copy_tile<KEYS, WIDTH>(to, barrier, key, matrix, block);
            copy_tile<KEYS, VALUE_WIDTH>(to + VALUE_TILE, barrier, value, matrix, block);
        },
        [&](u32 to, u32 barrier, u32 matrix, u32 block, u32) {
            copy_tile<QUERIES, WIDTH>(to, barrier, query, matrix, block);
            copy_tile<QUERIES, VALUE_WIDTH>(to + VALUE_TILE, barrier, arriving, matrix, block);
            copy_bytes(to + AFTER_TILES, barrier, planes + ((u64)matrix * QUERY_BLOCKS + block) * PLANES * 128, PLANES * 512);
        });
    UNROLL(1) for (Turn turn(0); turn.exists(); turn = turn.next()) {
        KeySums sums(sweep.await_own(), sweep.top_row(turn), turn.slice);
        UNROLL(1) for (u32 round = 0; round < ROUNDS; round++) {
            Masking masking(mask, turn.matrix * GROUP + round, sums.top);
            sweep.skip(sums.first_block() - turn.first);
            UNROLL(1) for (u32 block = sums.first_block(); block < QUERY_BLOCKS; block++) {
                masking.fetch(block);
                const u32 stage = sweep.await_stage();
                sums.add(stage, stage + AFTER_TILES, masking, block, [&] { sweep.advance(); }, [](const Fragment*) {});
            }
            sums.await();
        }
        sweep.release_own(turn);
        sums.store(to_key, to_value, turn.matrix);
    }
}
