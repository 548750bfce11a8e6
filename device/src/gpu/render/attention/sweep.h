// How persistent thread blocks share an attention. In each turn, every warpgroup keeps one block of 64
// rows, and the blocks of the other side pass all of them through a ring of stages in shared memory.

constexpr u32 QUERY_BLOCKS = div_ceil(QUERIES, 64), KEY_BLOCKS = div_ceil(KEYS, 64);
constexpr u32 OWN_BLOCKS = KEEPS_KEYS ? KEY_BLOCKS : QUERY_BLOCKS, TILES = div_ceil(OWN_BLOCKS, WARPGROUPS);
// Under a causal mask, a long turn and a short one make a unit, so that all units take as long.
// In one pass, a unit is a whole head.
constexpr u32 UNIT_TURNS = IS_ONE_PASS ? TILES : IS_CAUSAL && TILES > 1 ? 2 : 1, MATRIX_UNITS = div_ceil(TILES, UNIT_TURNS);
constexpr u32 UNITS = (KEEPS_KEYS ? HEADS / GROUP : HEADS) * SLICES * MATRIX_UNITS;
// The query heads that pass in one turn.
constexpr u32 ROUNDS = KEEPS_KEYS ? GROUP : 1;

// A thread block's turn. In each round, the blocks from `first` up to `end` pass.
struct Turn {
    u32 index, matrix, slice, tile, first, end;

    METHOD explicit Turn(u32 wanted) : index(wanted) {
        if (TILES % UNIT_TURNS != 0 && index % 2 == 1 && unit() % MATRIX_UNITS == TILES / 2) index++;
        const u32 place = unit() % MATRIX_UNITS;
        matrix = unit() / MATRIX_UNITS / SLICES;
        slice = unit() / MATRIX_UNITS % SLICES;
        tile = IS_ONE_PASS ? index % TILES : index % UNIT_TURNS == KEEPS_KEYS ? TILES - 1 - place : place;
        // Keys that no query sees still meet the last block, and skip it.
        first = IS_CAUSAL && KEEPS_KEYS ? min(tile * WARPGROUPS, QUERY_BLOCKS - 1) : 0;
        end = KEEPS_KEYS ? QUERY_BLOCKS : IS_CAUSAL ? min((tile + 1) * WARPGROUPS, KEY_BLOCKS) : KEY_BLOCKS;
    }

    METHOD u32 unit() const { return BLOCK + index / UNIT_TURNS * gridDim.x; }
    METHOD bool exists() const { return unit() < UNITS; }
    METHOD Turn next() const { return Turn(index + 1); }
    METHOD u32 steps() const { return (end - first) * ROUNDS; }
};

// `copy_own(to, barrier, matrix, block)` and `copy_stage(to, barrier, matrix, block, tile)` say what is copied.
template <class CopyOwn, class CopyStage> struct Sweep {
    static constexpr u32 STAGE_SPACE = div_ceil(STAGE_BYTES, 1024) * 1024;
    // A stage is filled again this many steps after its use, so warpgroups may drift that far apart.
    static constexpr u32 LAG = IS_ONE_PASS ? 1 : STAGES > 6 ? 3 : STAGES > 3 ? 2 : 1;

    CopyOwn copy_own;
    CopyStage copy_stage;
    u32 base, warp, turns_taken = 0;
    // Steps taken so far, the next one's stage, and the turn and step whose copy starts next.
    u32 taken = 0, stage = 0, phase = 0, ahead_turn, ahead_step = 0, ahead_steps;

    METHOD u32 group() const { return warp / 4; }
    METHOD u32 own_buffer() const { return turns_taken % OWN_BUFFERS * WARPGROUPS + group(); }
    METHOD u32 own_tiles(u32 buffer) const { return base + STAGES * STAGE_SPACE + buffer * OWN_BYTES; }
    // The forward pass keeps ones here.
    METHOD u32 spare() const { return own_tiles(OWN_BUFFERS * WARPGROUPS); }
    METHOD u32 full(u32 at) const { return spare() + SPARE_BYTES + 8 * at; }
    METHOD u32 empty(u32 at) const { return full(STAGES + at); }
    METHOD u32 own_full(u32 buffer) const { return full(2 * STAGES + buffer); }

    // Every other turn has the warpgroups in reverse, which evens out what a causal mask leaves them.
    METHOD u32 own_block(const Turn& turn) const {
        return turn.tile * WARPGROUPS + (turn.index % 2 && !IS_ONE_PASS ? WARPGROUPS - 1 - group() : group());
    }
    METHOD u32 top_row(const Turn& turn) const { return own_block(turn) * 64 + warp % 4 * 16; }

    METHOD Sweep(CopyOwn copy_own, CopyStage copy_stage) : copy_own(copy_own), copy_stage(copy_stage), warp(warp_index()) {
        extern __shared__ ALIGNED(1024) u32 space[];
        base = shared_address(space);
        if (THREAD < 2 * STAGES + OWN_BUFFERS * WARPGROUPS) barrier_init(full(THREAD), THREAD / STAGES == 1 ? WARPS : COPYING_LANES);
        for (u32 at = THREAD; HAS_ONES && at < SPARE_BYTES / 4; at += 32 * WARPS) space[(spare() - base) / 4 + at] = 0x3f803f80u;
        publish_to_copies();
        BARRIER;
        const Turn turn(0);
        ahead_turn = turn.index, ahead_steps = turn.steps();
        fetch_own(turn, group());
        UNROLL(1) for (u32 step = 0; step < STAGES - LAG; step++) fetch_stage(step);
        if (OWN_BUFFERS == 2) fetch_own(turn.next(), WARPGROUPS + group());
    }

    METHOD void fetch_own(const Turn& turn, u32 buffer) {
        if (warp % 4 != 3 || !turn.exists()) return;
        copy_together(own_full(buffer), OWN_BYTES, [&] { copy_own(own_tiles(buffer), own_full(buffer), turn.matrix, own_block(turn)); });
    }

    METHOD u32 await_own() {
        barrier_wait(own_full(own_buffer()), turns_taken / OWN_BUFFERS % 2);
        return own_tiles(own_buffer());
    }

    METHOD void release_own(const Turn& turn) {
        if (IS_ONE_PASS) BARRIER; else sync_warpgroup(group());
        fetch_own(OWN_BUFFERS == 2 ? turn.next().next() : turn.next(), own_buffer());
        turns_taken++;
    }

    // The warps take turns at this.
    METHOD void fetch_stage(u32 step) {
        if (step % WARPS == warp) {
            const Turn turn(ahead_turn);
            const u32 at = step % STAGES, len = turn.end - turn.first, round = ROUNDS == 1 ? 0 : ahead_step / len;
            const u32 matrix = KEEPS_KEYS ? turn.matrix * GROUP + round : turn.matrix / GROUP;
            if (turn.exists()) {
                barrier_wait(empty(at), step / STAGES % 2 ^ 1);
                // One pass reads the result only in a head's first turn.
                copy_together(full(at), STAGE_BYTES - (IS_ONE_PASS && turn.tile > 0 ? PANEL_BYTES : 0), [&] {
                    copy_stage(base + at * STAGE_SPACE, full(at), matrix, turn.first + ahead_step - round * len, turn.tile);
                });
            }
        }
        if (++ahead_step == ahead_steps) {
            const Turn turn(ahead_turn + 1);
            ahead_turn = turn.index, ahead_step = 0, ahead_steps = turn.steps();
        }
    }

    METHOD u32 await_stage() {
        barrier_wait(full(stage), phase);
        return base + stage * STAGE_SPACE;
    }

    // Called once in each step, when the products of the step before have ended.
    METHOD void advance() {
        __syncwarp();
        if (LANE == 0 && taken > 0) barrier_arrive(empty(stage == 0 ? STAGES - 1 : stage - 1));
        if (++stage == STAGES) stage = 0, phase ^= 1;
        fetch_stage(taken++ + STAGES - LAG);
    }

    METHOD void skip(u32 steps) {
        UNROLL(1) for (u32 step = 0; step < steps; step++) await_stage(), advance();
    }
};
