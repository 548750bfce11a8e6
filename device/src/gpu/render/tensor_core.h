// The tensor cores' sum, in integers, for a device that lacks them. See docs/numerics.md.

// OpenCL builds several kernels in one program.
#ifndef TENSOR_CORE_H
#define TENSOR_CORE_H

FUNCTION i32 exponent_of(f32 x) { return max_i32(float_bits(x) >> 23 & 0xff, 1) - 127; }

FUNCTION u32 significand_of(f32 x) {
    const u32 bits = float_bits(x);
    return (bits & 0x7fffff) | ((bits & 0x7f800000) != 0 ? 0x800000 : 0);
}

FUNCTION i64 cut_term(u32 magnitude, i32 shift, u32 sign) {
    const i64 units = magnitude >> min_i32(max_i32(shift, 0), 31);
    return sign >> 31 ? -units : units;
}

// Adds to `sum` one group of products: 16 in bfloat16, or 8 in TF32. The factors are already rounded.
FUNCTION f32 add_group(f32 sum, const f32* a, const f32* b, int count) {
    i32 largest = sum != 0 ? exponent_of(sum) : -133;
    f32 special = exponent_of(sum) == 128 ? sum : 0.0f;
    for (int k = 0; k < count; k++) {
        const i32 left = exponent_of(a[k]), right = exponent_of(b[k]);
        if (left == 128 || right == 128) special += a[k] * b[k];
        if (a[k] != 0 && b[k] != 0) largest = max_i32(largest, left + right);
    }
    if (special != 0) return special;

    i64 units = cut_term(significand_of(sum) << 2, largest - exponent_of(sum), float_bits(sum));
    for (int k = 0; k < count; k++) {
        const u32 product = (significand_of(a[k]) >> 13) * (significand_of(b[k]) >> 13) << 5;
        const i32 shift = largest - exponent_of(a[k]) - exponent_of(b[k]);
        units += cut_term(product, shift, float_bits(a[k]) ^ float_bits(b[k]));
    }
    if (units == 0) return 0.0f;

    const u32 sign = units < 0 ? 0x80000000u : 0;
    const u64 magnitude = (u64)(units < 0 ? -units : units);
    i32 top = 0;
    for (i32 step = 32; step > 0; step /= 2) top += magnitude >> (top + step) != 0 ? step : 0;
    const i32 exponent = largest - 25 + top;
    if (exponent > 127) return float_from_bits(sign | 0x7f800000u);
    const i32 kept = max_i32(exponent, -126), dropped = kept - 23 - (largest - 25);
    const u32 significand = (u32)(dropped > 0 ? magnitude >> dropped : magnitude << -dropped);
    return significand == 0 ? 0.0f : float_from_bits(sign | (((u32)(kept + 126) << 23) + significand));
}

#endif
