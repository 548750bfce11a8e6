// Which tile of the result a block makes next, and over which terms.

constexpr u32 DEPTH = 128 / sizeof(Element);
// 64 rows or columns of a factor, over DEPTH terms.
constexpr u32 PANEL_BYTES = 8192;
constexpr u32 GROUP_ROWS = 64 * GROUP_PANELS, TILE_ROWS = TAKE_TURNS ? GROUP_ROWS : 2 * GROUP_ROWS;
constexpr u32 LEFT_BYTES = TILE_ROWS * 128, STAGE_BYTES = LEFT_BYTES + TILE_COLUMNS * 128;
// The blocks of a cluster make tiles one below another, and share the right factor's boxes.
constexpr u32 DOWN = (ROWS + CLUSTER * TILE_ROWS - 1) / (CLUSTER * TILE_ROWS);
constexpr u32 ACROSS = (COLUMNS + TILE_COLUMNS - 1) / TILE_COLUMNS;
constexpr u32 TILES = PARTS * BATCH * SPLITS * DOWN * ACROSS, CLUSTERS = BLOCKS / CLUSTER;
constexpr u32 SIDES = TAKE_TURNS && !SHARE_A_TREE ? 2 : 1;

struct Tile {
    u32 part, batch, split, row, column;
    bool exists;
};

// Tiles that run at one time make a rough square, so that they share their factors in L2.
FUNCTION Tile tile_at(u32 index) {
    constexpr u32 BAND = ACROSS * TILE_COLUMNS <= 2304 ? 1 : 2048 / (CLUSTER * TILE_ROWS), LAST_BAND = (DOWN - 1) % BAND + 1;
    const u32 matrix = index / (DOWN * ACROSS), within = index % (DOWN * ACROSS);
    const u32 top = within / (BAND * ACROSS) * BAND, at = within % (BAND * ACROSS);
    const bool is_last = top + BAND >= DOWN;
    const u32 down = top + (is_last ? at % LAST_BAND : at % BAND), across = is_last ? at / LAST_BAND : at / BAND;
    return {
        PARTS == 1 ? 0 : matrix / (SPLITS * BATCH), matrix / SPLITS % BATCH, matrix % SPLITS,
        (down * CLUSTER + BLOCK % CLUSTER) * TILE_ROWS, across * TILE_COLUMNS, index < TILES,
    };
}

// The terms of one chain: a block of a shard.
struct Chain {
    u32 start, end;

    METHOD u32 steps() const { return (end - start + DEPTH - 1) / DEPTH; }
};

FUNCTION Chain chain_of(const Tile& tile, u32 leaf) {
    const u32 index = tile.split * LEAVES + leaf, shard = index / SHARD_LEAVES;
    const u32 start = shard * SHARD_LEN + index % SHARD_LEAVES * BLOCK_LEN;
    const u32 end = min(min(start + BLOCK_LEN, (shard + 1) * SHARD_LEN), tile.exists ? terms(tile.part) : 0);
    return {start, max(start, end)};
}

// The ring of stages in shared memory. A stage is full once its copies are in, and empty once it is used.
struct Ring {
    u32 base, step;

    METHOD u32 stage() const { return base + step % STAGES * STAGE_BYTES; }
    METHOD u32 full() const { return base + STAGES * STAGE_BYTES + step % STAGES * 16; }
    METHOD u32 empty() const { return full() + 8; }
    METHOD u32 parity() const { return step / STAGES % 2; }
};
