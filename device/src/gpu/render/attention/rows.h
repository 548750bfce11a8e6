// One row of a blocked attention, or of its gradients. See graph/src/ir/ops/attention/blocked.rs.

typedef struct {
    GLOBAL const u16* first;
    u32 inner;
    i64 outer_stride, inner_stride, row_stride;
} StackRows;

// A mask that is absent, and seeds, are null.
typedef struct {
    StackRows query, key, value, arriving;
    u32 group, queries, keys, width, value_width, is_causal;
    GLOBAL const u8* bools;
    GLOBAL const f32* bias;
    i64 mask_down, mask_across;
    GLOBAL const u32* seeds;
    u32 threshold;
    f32 scale, to_base_two, per_unit, headroom, kept_scale;
} AttentionRows;

FUNCTION GLOBAL const u16* stack_row(StackRows stack, u32 matrix, u32 row) {
    return stack.first + matrix / stack.inner * stack.outer_stride + matrix % stack.inner * stack.inner_stride + row * stack.row_stride;
}

FUNCTION f32 rounded_to_bf16(f32 x) { return widen_bf16(narrow_bf16(x)); }

FUNCTION f32 dot_rows(GLOBAL const u16* left, GLOBAL const u16* right, u32 width) {
    f32 sum = 0, a[16], b[16];
    UNROLL(1) for (u32 first = 0; first < width; first += 16) {
        const u32 count = min_u32(16, width - first);
        for (u32 k = 0; k < count; k++) a[k] = widen_bf16(left[first + k]), b[k] = widen_bf16(right[first + k]);
        sum = add_group(sum, a, b, count);
    }
    return sum;
}

// Adds `count` rows of a matrix, from `top`, each times its factor.
FUNCTION void add_rows(f32* sums, u32 width, const f32* factors, u32 count, StackRows stack, u32 matrix, u32 top) {
    GLOBAL const u16* rows = stack_row(stack, matrix, top);
    UNROLL(1) for (u32 at = 0; at < width; at++) {
        f32 column[16];
        for (u32 k = 0; k < count; k++) column[k] = widen_bf16(rows[k * stack.row_stride + at]);
        sums[at] = add_group(sums[at], factors, column, count);
    }
}

FUNCTION void finish_row(GLOBAL u16* row, const f32* sums, u32 width, f32 factor) {
    for (u32 at = 0; at < width; at++) {
        const f32 rounded = rounded_to_bf16(sums[at] * factor);
        row[at] = narrow_bf16(fma(rounded, -0.0f, rounded));
    }
}

FUNCTION f32 weight_of(const AttentionRows* a, f32 difference) {
    const f32 cubic[4] = WEIGHT_CUBIC, power = fma(difference, a->to_base_two, 255.0f);
    const u32 fixed = float_bits(power > 128.0f ? power : 128.0f);
    const f32 x = fma(float_from_bits(fixed & 0xff00ffffu), cubic[0], cubic[1]);
    return float_from_bits(((fixed & 0x7fffff) << 7) - (float_bits(fma(fma(x, x, cubic[2]), x, cubic[3])) & 0x7fffff));
}

FUNCTION f32 score_of(const AttentionRows* a, u32 head, u32 query, u32 key, i64 mask_start) {
    const i64 place = mask_start + query * a->mask_down + key * a->mask_across;
    if ((a->is_causal && key > query) || (a->bools != 0 && a->bools[place] == 0)) return float_from_bits(0xff800000u);
    const f32 product = dot_rows(stack_row(a->query, head, query), stack_row(a->key, head / a->group, key), a->width);
    return a->bias != 0 ? fma(product, a->scale, a->bias[place]) : product;
}

FUNCTION bool is_weight_kept(const AttentionRows* a, u32 head, u32 query, u32 key) {
    return a->seeds == 0 || a->seeds[(u64)head * a->queries + query] * (u32)power_u64(DROPOUT_MULTIPLIER, key + 1) >= a->threshold;
}

FUNCTION u32 keys_met(const AttentionRows* a, u32 query) {
    return a->is_causal ? min_u32(a->keys, (query / 64 + 1) * 64) : a->keys;
}

// Makes a query's sums and its statistics, and gives the factor for those sums.
FUNCTION f32 attend(const AttentionRows* a, u32 head, u32 query, i64 mask_start, f32* sums, GLOBAL f32* statistics) {
    f32 ceiling = float_from_bits(0xff7fffffu), total = 0, scores[64], weights[16], ones[16];
    for (int k = 0; k < 16; k++) ones[k] = 1;
    UNROLL(1) for (u32 first = 0, end = keys_met(a, query); first < end; first += 64) {
        const u32 len = min_u32(64, end - first);
        f32 top = float_from_bits(0xff800000u);
        UNROLL(1) for (u32 k = 0; k < len; k++) top = max_f32(top, scores[k] = score_of(a, head, query, first + k, mask_start));
        const f32 raised = top <= ceiling ? ceiling : top + a->headroom;
        const f32 factor = weight_of(a, ceiling - raised) + (raised - raised);
        ceiling = raised, total *= factor;
        for (u32 at = 0; at < a->value_width; at++) sums[at] *= factor;
        UNROLL(1) for (u32 within = 0; within < len; within += 16) {
            const u32 count = min_u32(16, len - within);
            for (u32 k = 0; k < count; k++) weights[k] = rounded_to_bf16(weight_of(a, scores[within + k] - ceiling));
            total = add_group(total, weights, ones, count);
            for (u32 k = 0; k < count; k++) weights[k] = is_weight_kept(a, head, query, first + within + k) ? weights[k] : 0.0f;
            add_rows(sums, a->value_width, weights, count, a->value, head / a->group, first + within);
        }
    }
    const f32 logarithm = log_f32(total), lse = fma(logarithm, a->per_unit, ceiling);
    statistics[0] = total == 0 ? float_from_bits(0x7f800000u) : lse;
    statistics[1] = a->bias != 0 && total != 0 ? (ceiling - lse) + logarithm : 0.0f;
    return total == 0 ? 0.0f : a->kept_scale / total;
}

// The gradient by a score. `kept_weight` gets what multiplied the key's value.
FUNCTION f32 gradient_of_score(const AttentionRows* a, u32 head, u32 query, u32 key, i64 mask_start,
                               GLOBAL const f32* statistics, f32 mean, f32* kept_weight) {
    GLOBAL const f32* own = statistics + 2 * ((u64)head * a->queries + query);
    const f32 weight = weight_of(a, (score_of(a, head, query, key, mask_start) - own[0]) - own[1]);
    const bool is_kept = is_weight_kept(a, head, query, key);
    const f32 arriving = dot_rows(stack_row(a->arriving, head, query), stack_row(a->value, head / a->group, key), a->value_width);
    *kept_weight = is_kept ? rounded_to_bf16(weight) : 0.0f;
    return weight * fma(is_kept ? arriving : 0.0f, a->kept_scale, -mean);
}

// Gives the mean of the gradients by the query's weights. `to_mask` may be null.
FUNCTION f32 gradient_of_query(const AttentionRows* a, u32 head, u32 query, i64 mask_start, GLOBAL const f32* statistics,
                               StackRows result, f32* sums, GLOBAL f32* to_mask) {
    const f32 mean = dot_rows(stack_row(a->arriving, head, query), stack_row(result, head, query), a->value_width);
    const u32 end = keys_met(a, query);
    UNROLL(1) for (u32 first = 0; first < end; first += 16) {
        const u32 count = min_u32(16, end - first);
        f32 gradients[16], weight;
        UNROLL(1) for (u32 k = 0; k < count; k++) {
            const f32 gradient = gradient_of_score(a, head, query, first + k, mask_start, statistics, mean, &weight);
            if (to_mask != 0) to_mask[first + k] = gradient;
            gradients[k] = rounded_to_bf16(gradient);
        }
        add_rows(sums, a->width, gradients, count, a->key, head / a->group, first);
    }
    for (u32 key = end; to_mask != 0 && key < a->keys; key++) to_mask[key] = 0;
    return mean;
}

// Carries a key's sums on over the queries of one head.
FUNCTION void gradients_of_key(const AttentionRows* a, u32 head, u32 key, i64 mask_start, GLOBAL const f32* statistics,
                               GLOBAL const f32* means, f32* key_sums, f32* value_sums) {
    UNROLL(1) for (u32 first = a->is_causal ? key / 64 * 64 : 0; first < a->queries; first += 16) {
        const u32 count = min_u32(16, a->queries - first);
        f32 gradients[16], weights[16];
        UNROLL(1) for (u32 k = 0; k < count; k++) {
            const f32 mean = means[(u64)head * a->queries + first + k];
            gradients[k] = rounded_to_bf16(gradient_of_score(a, head, first + k, key, mask_start, statistics, mean, weights + k));
        }
        add_rows(key_sums, a->width, gradients, count, a->query, head, first);
        add_rows(value_sums, a->value_width, weights, count, a->arriving, head, first);
    }
}
