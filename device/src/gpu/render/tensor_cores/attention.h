// Attention and its gradients, with no score ever in memory.
//
// They give the bits of the separate ops, so no running maximum rescales a sum: the scores are made
// again for each reduction over them. Each result belongs to one thread, and nothing is atomic.

constexpr int DEPTH = WIDTH <= 64 && VALUE_WIDTH <= 64 ? 64 : 32;
#define MINUS_INFINITY float_from_bits(0xff800000u)
#define LOWEST_FINITE float_from_bits(0xff7fffffu)

typedef Sums<STEP> Scores;
#define EACH_SCORE EACH(n, STEP / 8) EACH(i, 4)

// What the softmax of one query needs: its highest score, its sum of exponentials, one over that,
// and the weighted mean of its weights' gradients.
struct ALIGNED(16) Statistics { f32 highest, total, inverse, mean; };

// A warp's own 16 rows, which stay in registers.
template <u32 HEIGHT, int COLUMNS> struct Rows {
    Fragment at[padded(COLUMNS) / 16];

    METHOD Rows(const u16* matrix, u32 top) {
        EACH(k, padded(COLUMNS) / 16) EACH(i, 4) {
            const u32 y = top + row(i % 2 * 2), x = column(2 * k + i / 2, 0);
            at[k].at[i] = y < HEIGHT && x < COLUMNS ? *(const u32*)(matrix + (u64)y * COLUMNS + x) : 0;
        }
    }

    // Their products with a step of a tile's rows.
    METHOD Scores dot(const Tile<DEPTH, COLUMNS>& tile, u32 within) const {
        Scores products = {};
        EACH(k, padded(COLUMNS) / 16) multiply_add<true>(products, at[k], tile, 16 * k, within);
        return products;
    }
};

// Adds a step of a tile's rows, each times its weight rounded to bfloat16.
template <int COLUMNS>
FUNCTION void add_weighted(Sums<COLUMNS>& sums, const Scores& weights, const Tile<DEPTH, COLUMNS>& tile, u32 within) {
    EACH(k, STEP / 16) {
        Fragment rounded;
        EACH(i, 4) {
            const f32* pair = weights.at[2 * k + i / 2] + i % 2 * 2;
            asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(rounded.at[i]) : "f"(pair[1]), "f"(pair[0]));
        }
        multiply_add<false>(sums, rounded, tile, within + 16 * k, 0);
    }
}

// Sums along rows, in the reference evaluator's order. A thread has four of a row's 16 lanes.
struct RowSums {
    static constexpr int LEVELS = CHAIN_LEVELS;
    f32 lanes[2][4], subtrees[LEVELS + 1][2][4];
    u32 chains;

    METHOD void add(const Scores& terms, u32 left) {
        EACH_SCORE lanes[i / 2][n % 2 * 2 + i % 2] += terms.at[n][i];
        if (LEVELS == 0 || (left + STEP) % CHAINED_KEYS != 0) return;
        EACH(level, LEVELS) {
            const u32 low_bits = chains & (2u << level) - 1;
            if (low_bits == (2u << level) - 1) join(level);
            if (low_bits == (1u << level) - 1) EACH(r, 2) EACH(l, 4) subtrees[level][r][l] = lanes[r][l];
        }
        EACH(r, 2) EACH(l, 4) lanes[r][l] = 0;
        chains++;
    }

    METHOD void join(int level) { EACH(r, 2) EACH(l, 4) lanes[r][l] += subtrees[level][r][l]; }

    METHOD void finish(f32& upper_row, f32& lower_row) {
        EACH(level, LEVELS) if (chains >> level & 1) join(level);
        EACH(r, 2) {
            f32 pair[2];
            EACH(l, 2) {
                pair[l] = lanes[r][l] + lanes[r][l + 2];
                pair[l] += __shfl_xor_sync(~0u, pair[l], 2);
                pair[l] += __shfl_xor_sync(~0u, pair[l], 1);
            }
            (r == 0 ? upper_row : lower_row) = pair[0] + pair[1];
        }
    }
};

// One warp's rows of one matrix of scores or, BY_KEYS, of its transpose.
template <bool BY_KEYS> struct Band {
    static constexpr u32 BLOCKS = ((BY_KEYS ? KEYS : QUERIES) + BLOCK_ROWS - 1) / BLOCK_ROWS;
    const Mask* mask;
    f32 scale;
    u64 batch;
    u32 top, start, end;

    // The blocks that see the most go first.
    METHOD Band(const f32* scale, const Mask* mask) : mask(mask), scale(*scale), batch(BLOCK / BLOCKS) {
        const u32 first = (BY_KEYS ? BLOCK % BLOCKS : BLOCKS - 1 - BLOCK % BLOCKS) * BLOCK_ROWS;
        top = first + THREAD / 32 * 16;
        start = IS_CAUSAL && BY_KEYS ? first : 0;
        end = BY_KEYS ? QUERIES : IS_CAUSAL ? min(KEYS, first + BLOCK_ROWS) : KEYS;
    }

    METHOD bool sees_any(u32 left) const {
        return !IS_CAUSAL || (BY_KEYS ? top < left + STEP : left < top + 16);
    }

    // Turns products into scores, and gives a bit for each that is hidden.
    METHOD u32 score(Scores& x, u32 left) const {
        const u32 first_query = BY_KEYS ? left : top, first_key = BY_KEYS ? top : left;
        const u32 last_query = first_query + (BY_KEYS ? STEP : 16) - 1, last_key = first_key + (BY_KEYS ? 16 : STEP) - 1;
        EACH_SCORE x.at[n][i] *= scale;
        if (!HAS_MASK && last_query < QUERIES && last_key < KEYS && !(IS_CAUSAL && last_key > first_query)) return 0;
        u32 hidden = 0;
        EACH_SCORE {
            const u32 query = first_query + (BY_KEYS ? column(n, i) : row(i));
            const u32 key = first_key + (BY_KEYS ? row(i) : column(n, i));
            bool is_seen = (QUERIES % BLOCK_ROWS == 0 || query < QUERIES) && (KEYS % BLOCK_ROWS == 0 || key < KEYS);
            is_seen = is_seen && !(IS_CAUSAL && key > query);
            if (HAS_MASK && is_seen) {
                const Mask own = mask[mask_position(batch, query, key)];
                if (sizeof(Mask) == 1) is_seen = own; else x.at[n][i] += own;
            }
            if (!is_seen) x.at[n][i] = MINUS_INFINITY, hidden |= 1 << (4 * n + i);
        }
        return hidden;
    }

    // Turns the weights' gradients into the products'.
    template <class StatisticsOf>
    METHOD void pull_back(Scores& gradients, const Scores& weights, u32 hidden, StatisticsOf of_query) const {
        EACH_SCORE gradients.at[n][i] = weights.at[n][i] * (gradients.at[n][i] - of_query(n, i).mean) * scale;
        if (hidden) EACH_SCORE if (hidden >> (4 * n + i) & 1) gradients.at[n][i] = 0;
    }
};

// At or below the first, `exp_f32` gives 0. Above the second, neither its result nor the remainder
// of a division is subnormal.
constexpr f32 VANISHING = -104.0f, ORDINARY = -68.0f;

static __device__ __noinline__ f32 rare_weight(f32 x, f32 total) {
    return x <= VANISHING ? 0.0f : exp_f32(x) / total;
}

// Turns scores into exponentials or, if it DIVIDES, into weights. With a correctly rounded inverse,
// one correction gives the correctly rounded quotient.
template <bool DIVIDES, class StatisticsOf> FUNCTION void weigh(Scores& x, StatisticsOf of_query) {
    bool is_usual = true;
    EACH_SCORE {
        x.at[n][i] -= of_query(n, i).highest;
        is_usual &= x.at[n][i] > ORDINARY | x.at[n][i] <= VANISHING;
    }
    if (!is_usual) {
        EACH_SCORE x.at[n][i] = rare_weight(x.at[n][i], DIVIDES ? of_query(n, i).total : 1.0f);
        return;
    }
    EACH_SCORE {
        f32 power = exp_f32(x.at[n][i]);
        // As C, this choice becomes a branch around each polynomial, and no two of those overlap.
        asm("{ .reg .pred p; setp.gt.f32 p, %1, %2; selp.f32 %0, %0, 0f00000000, p; }"
            : "+f"(power) : "f"(x.at[n][i]), "f"(ORDINARY));
        const f32 total = of_query(n, i).total, inverse = of_query(n, i).inverse, guess = power * inverse;
        x.at[n][i] = DIVIDES ? fma(fma(-guess, total, power), inverse, guess) : power;
    }
}

// Goes over the keys that a band sees, and gives `visit` their scores.
struct KeyTiles {
    Tile<DEPTH, WIDTH> keys[2];
    Tile<DEPTH, VALUE_WIDTH> values[2];

    template <bool NEEDS_VALUES, class Visit>
    METHOD void over(const Band<false>& band, const Rows<QUERIES, WIDTH>& queries, const u16* key, const u16* value, Visit visit) {
        const auto fetch = [&](u32 side, u32 first) {
            keys[side].fetch<KEYS, WIDTH>(key + band.batch * KEYS * WIDTH, first, 0);
            if (NEEDS_VALUES) values[side].fetch<KEYS, VALUE_WIDTH>(value + band.batch * KEYS * VALUE_WIDTH, first, 0);
        };
        sweep<DEPTH>(band.start, band.end, fetch, [&](u32 side, u32 within, u32 left) {
            if (!band.sees_any(left)) return;
            Scores scores = queries.dot(keys[side], within);
            const u32 hidden = band.score(scores, left);
            visit(scores, hidden, side, within, left);
        });
    }
};

FUNCTION void store_statistics(const Band<false>& band, const Statistics (&own)[2], Statistics* statistics) {
    EACH(r, 2) {
        const u32 query = band.top + row(2 * r);
        if (LANE % 4 == 0 && query < QUERIES) statistics[band.batch * QUERIES + query] = own[r];
    }
}

FUNCTION void attention(const u16* query, const u16* key, const u16* value, const f32* scale, const Mask* mask,
                        f32* result, f32* statistics) {
    SHARED KeyTiles tiles;
    const Band<false> band(scale, mask);
    const Rows<QUERIES, WIDTH> queries(query + band.batch * QUERIES * WIDTH, band.top);
    Statistics own[2] = {{MINUS_INFINITY}, {MINUS_INFINITY}};
    const auto of_query = [&](int, int i) -> const Statistics& { return own[i / 2]; };

    tiles.over<false>(band, queries, key, value, [&](Scores& scores, u32, u32, u32, u32) {
        EACH_SCORE own[i / 2].highest = max_f32(own[i / 2].highest, scores.at[n][i]);
    });
    EACH(r, 2) EACH(turn, 2) own[r].highest = max_f32(own[r].highest, __shfl_xor_sync(~0u, own[r].highest, 1 << turn));
    EACH(r, 2) own[r].highest = max_f32(own[r].highest, LOWEST_FINITE);

    RowSums totals = {};
    tiles.over<false>(band, queries, key, value, [&](Scores& scores, u32, u32, u32, u32 left) {
        weigh<false>(scores, of_query);
        totals.add(scores, left);
    });
    totals.finish(own[0].total, own[1].total);
    EACH(r, 2) own[r].total = max_f32(own[r].total, 1.0f);
    EACH(r, 2) own[r].inverse = 1.0f / own[r].total;
    store_statistics(band, own, (Statistics*)statistics);

    Sums<VALUE_WIDTH> sums = {};
    tiles.over<true>(band, queries, key, value, [&](Scores& scores, u32, u32 side, u32 within, u32) {
        weigh<true>(scores, of_query);
        add_weighted(sums, scores, tiles.values[side], within);
    });
    sums.store<QUERIES, VALUE_WIDTH>(result + band.batch * QUERIES * VALUE_WIDTH, band.top, 0);
}

FUNCTION void attention_to_queries(const u16* query, const u16* key, const u16* value, const f32* scale,
                                   const u16* gradient, const f32* statistics, const Mask* mask, f32* result, f32* full_statistics) {
    SHARED KeyTiles tiles;
    const Band<false> band(scale, mask);
    const Rows<QUERIES, WIDTH> queries(query + band.batch * QUERIES * WIDTH, band.top);
    const Rows<QUERIES, VALUE_WIDTH> arriving(gradient + band.batch * QUERIES * VALUE_WIDTH, band.top);
    Statistics own[2];
    EACH(r, 2) own[r] = ((const Statistics*)statistics)[band.batch * QUERIES + min(band.top + row(2 * r), QUERIES - 1)];
    const auto of_query = [&](int, int i) -> const Statistics& { return own[i / 2]; };

    RowSums means = {};
    tiles.over<true>(band, queries, key, value, [&](Scores& scores, u32, u32 side, u32 within, u32 left) {
        const Scores gradients = arriving.dot(tiles.values[side], within);
        weigh<true>(scores, of_query);
        EACH_SCORE scores.at[n][i] *= gradients.at[n][i];
        means.add(scores, left);
    });
    means.finish(own[0].mean, own[1].mean);
    store_statistics(band, own, (Statistics*)full_statistics);

    Sums<WIDTH> sums = {};
    tiles.over<true>(band, queries, key, value, [&](Scores& scores, u32 hidden, u32 side, u32 within, u32) {
        Scores gradients = arriving.dot(tiles.values[side], within);
        weigh<true>(scores, of_query);
        band.pull_back(gradients, scores, hidden, of_query);
        add_weighted(sums, gradients, tiles.keys[side], within);
    });
    sums.store<QUERIES, WIDTH>(result + band.batch * QUERIES * WIDTH, band.top, 0);
}

FUNCTION void attention_to_keys(const u16* query, const u16* key, const u16* value, const f32* scale,
                                const u16* gradient, const f32* full_statistics, const Mask* mask, f32* of_keys, f32* of_values) {
    constexpr int STATISTICS_WIDTH = sizeof(Statistics) / sizeof(u16);
    SHARED Tile<DEPTH, WIDTH> queries[2];
    SHARED Tile<DEPTH, VALUE_WIDTH> arriving[2];
    SHARED Tile<DEPTH, STATISTICS_WIDTH> statistics[2];
    const Band<true> band(scale, mask);
    const Rows<KEYS, WIDTH> keys(key + band.batch * KEYS * WIDTH, band.top);
    const Rows<KEYS, VALUE_WIDTH> values(value + band.batch * KEYS * VALUE_WIDTH, band.top);
    Sums<WIDTH> key_sums = {};
    Sums<VALUE_WIDTH> value_sums = {};

    const auto fetch = [&](u32 side, u32 first) {
        const u64 earlier = band.batch * QUERIES;
        queries[side].fetch<QUERIES, WIDTH>(query + earlier * WIDTH, first, 0);
        arriving[side].fetch<QUERIES, VALUE_WIDTH>(gradient + earlier * VALUE_WIDTH, first, 0);
        statistics[side].fetch<QUERIES, STATISTICS_WIDTH>((const u16*)full_statistics + earlier * STATISTICS_WIDTH, first, 0);
    };
    sweep<DEPTH>(band.start, band.end, fetch, [&](u32 side, u32 within, u32 left) {
        if (!band.sees_any(left)) return;
        const auto of_query = [&](int n, int i) -> const Statistics& { return *(const Statistics*)statistics[side].at[within + column(n, i)]; };
        Scores scores = keys.dot(queries[side], within), gradients = values.dot(arriving[side], within);
        const u32 hidden = band.score(scores, left);
        weigh<true>(scores, of_query);
        add_weighted(value_sums, scores, arriving[side], within);
        band.pull_back(gradients, scores, hidden, of_query);
        add_weighted(key_sums, gradients, queries[side], within);
    });
    key_sums.store<KEYS, WIDTH>(of_keys + band.batch * KEYS * WIDTH, band.top, 0);
    value_sums.store<KEYS, VALUE_WIDTH>(of_values + band.batch * KEYS * VALUE_WIDTH, band.top, 0);
}
