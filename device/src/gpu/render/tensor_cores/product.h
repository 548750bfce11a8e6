// A stack of products of M by K and K by N, in squares of 64 results.

FUNCTION void stacked_product(const u16* a, const u16* b, f32* result) {
    constexpr u32 SIDE = BLOCK_ROWS, DOWN = (M + SIDE - 1) / SIDE, ACROSS = (N + SIDE - 1) / SIDE;
    SHARED Tile<SIDE, SIDE> as[2], bs[2];
    const u64 batch = BLOCK / (DOWN * ACROSS);
    const u32 top = BLOCK / ACROSS % DOWN * SIDE, left = BLOCK % ACROSS * SIDE, own = THREAD / 32 * 16;
    a += batch * M * K, b += batch * K * N;
    Sums<SIDE> sums = {};
    const auto fetch = [&](u32 side, u32 k) {
        TRANSPOSES_A ? as[side].fetch<K, M>(a, k, top) : as[side].fetch<M, K>(a, top, k);
        TRANSPOSES_B ? bs[side].fetch<N, K>(b, left, k) : bs[side].fetch<K, N>(b, k, left);
    };
    sweep<SIDE>(0, K, fetch, [&](u32 side, u32 within, u32) {
        EACH(half, STEP / 16) {
            const u32 k = within + 16 * half;
            const Fragment rows = TRANSPOSES_A ? as[side].squares<false, true>(k, own)
                                               : as[side].squares<true, false>(own, k);
            multiply_add<TRANSPOSES_B>(sums, rows, bs[side], k, 0);
        }
    });
    sums.store<M, N>(result + batch * M * N, top + own, left);
}
