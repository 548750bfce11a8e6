// The warpgroup that brings the factors into shared memory, in one of three ways for each.

enum Loading { BY_BOXES, BY_CHUNKS, BY_ELEMENTS };

constexpr u32 CHUNK = 16 / sizeof(Element);

template <class Factor, int PANELS, int SHARERS> struct Loader {
    const Element* memory;
    const TensorMap* map;
    // A thread fills one chunk in every 16th row of the stage.
    Place places[Factor::IS_TRANSPOSED ? PANELS : 4 * PANELS];
    u32 first;

    METHOD void start(const Tile& tile, u32 first_row) {
        first = first_row;
        if constexpr (Factor::LOADING != BY_BOXES) EACH(i, sizeof places / sizeof(Place)) {
            const u32 within = Factor::IS_TRANSPOSED ? 64 * i + THREAD % 8 * CHUNK : 16 * i + THREAD / 8;
            places[i] = Factor::row(tile.part, tile.batch, first + within);
        }
    }

    METHOD void load(const Tile& tile, const Chain& chain, u32 k, u32 to, u32 barrier) const {
        const auto term = [&](u32 within) {
            const Place place = Factor::term(tile.part, k + within);
            return Place{place.at, k + within < chain.end ? place.pixel : NOWHERE};
        };
        const u32 mine = to + swizzled(THREAD / 8, THREAD % 8);
        if constexpr (Factor::LOADING == BY_CHUNKS) {
            EACH(i, 4) {
                const Place along = term(Factor::IS_TRANSPOSED ? 16 * i + THREAD / 8 : THREAD % 8 * CHUNK);
                EACH(panel, PANELS) {
                    const Place row = places[Factor::IS_TRANSPOSED ? panel : 4 * panel + i];
                    const bool is_present = is_inside(row, along, Factor::LAST_PIXEL);
                    copy_chunk(mine + panel * PANEL_BYTES + i * 2048, memory + (is_present ? row.at + along.at : 0), is_present);
                }
            }
        } else if constexpr (Factor::LOADING == BY_ELEMENTS) {
            // A panel's loads are all on their way at once, as no branch guards them. More would spill.
            EACH(panel, PANELS) {
                u32 words[4][4] = {};
                EACH(e, CHUNK) {
                    const Place along = term(THREAD % 8 * CHUNK + e);
                    EACH(i, 4) {
                        const Place row = places[4 * panel + i];
                        const bool is_present = is_inside(row, along, Factor::LAST_PIXEL);
                        const u32 bits = __ldca(memory + (is_present ? row.at + along.at : 0));
                        words[i][e * 4 / CHUNK] |= (is_present ? bits : 0) << e * 128 / CHUNK % 32;
                    }
                }
                EACH(i, 4) {
                    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" :: "r"(mine + panel * PANEL_BYTES + i * 2048),
                        "r"(words[i][0]), "r"(words[i][1]), "r"(words[i][2]), "r"(words[i][3]) : "memory");
                }
                __syncwarp();
            }
        } else {
#if HAS_WGMMA
            const u32 run = k / Factor::RUN_LEN, within = k % Factor::RUN_LEN;
            const u32 matrix = Factor::row(0, tile.batch, 0).at / CHUNK;
            EACH(panel, PANELS) if (THREAD == 0 && panel % SHARERS == BLOCK % SHARERS) {
                const u32 row = first + 64 * panel;
                const u32 inner = Factor::IS_TRANSPOSED ? row : within, outer = Factor::IS_TRANSPOSED ? within : row;
                copy_box<SHARERS>(to + panel * PANEL_BYTES, *map, barrier, inner, outer, run, matrix);
            }
#endif
        }
    }
};

template <class Left, class Right> struct Producer {
    static METHOD constexpr bool uses(Loading loading) { return Left::LOADING == loading || Right::LOADING == loading; }
    static constexpr bool GATHERS = uses(BY_CHUNKS) || uses(BY_ELEMENTS);
    static constexpr u32 ARRIVALS = uses(BY_BOXES) + 128 * (uses(BY_CHUNKS) + uses(BY_ELEMENTS));

    // It visits the chains in the order in which the consumers take them.
    static METHOD void run(Ring ring, const Element* a, const Element* b, const TensorMap* a_map, const TensorMap* b_map) {
        Loader<Left, TILE_ROWS / 64, 1> left{a, a_map};
        Loader<Right, TILE_COLUMNS / 64, CLUSTER> right{b, b_map};
        if (!GATHERS && THREAD != 0) return;
        UNROLL(1) for (u32 index = BLOCK / CLUSTER; index < TILES; index += SIDES * CLUSTERS) {
            UNROLL(1) for (u32 turn = 0; turn < LEAVES * SIDES; turn++) {
                const Tile tile = tile_at(index + turn % SIDES * CLUSTERS);
                if (!tile.exists) continue;
                const Chain chain = chain_of(tile, turn / SIDES);
                left.start(tile, tile.row);
                right.start(tile, tile.column);
                UNROLL(1) for (u32 k = chain.start; k < chain.end; k += DEPTH, ring.step++) {
                    barrier_wait(ring.empty(), ring.parity() ^ 1);
#if HAS_WGMMA
                    constexpr u32 BOXED = (Left::LOADING == BY_BOXES) * LEFT_BYTES + (Right::LOADING == BY_BOXES) * (STAGE_BYTES - LEFT_BYTES);
                    if (BOXED > 0 && THREAD == 0) barrier_arrive_expecting(ring.full(), BOXED);
#endif
                    right.load(tile, chain, k, ring.stage() + LEFT_BYTES, ring.full());
                    left.load(tile, chain, k, ring.stage(), ring.full());
                    if (uses(BY_CHUNKS)) barrier_arrive_after_chunks(ring.full());
                    if (uses(BY_ELEMENTS)) barrier_arrive(ring.full());
                }
            }
        }
        if (uses(BY_CHUNKS)) asm volatile("cp.async.wait_all;" ::: "memory");
    }
};
