// The body of the plain GEMM. gemm.rs declares its constants, and writes the lines that start with $.
//
// A block of threads walks the terms of one split, a slab of DEPTH at a time. It fetches a slab of
// each factor into registers while it multiplies the one before, which lies in shared memory.

#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define EACH_SUM UNROLL(A_OWN) for (int y = 0; y < A_OWN; y++) UNROLL(B_OWN) for (int x = 0; x < B_OWN; x++)
// The place in the tile of a thread's `nth` row or column. They come in runs of neighbours.
#define OWN(F, own, nth) (((nth) / F##_RUN * F##_THREADS + (own)) * F##_RUN + (nth) % F##_RUN)

SHARED ALIGNED(16) T a_slabs[2][A_SIZE];
SHARED ALIGNED(16) T b_slabs[2][B_SIZE];
T a_next[A_LOADS][A_WIDTH], b_next[B_LOADS][B_WIDTH];
T sums[A_OWN][B_OWN], waiting[LEVELS > 0 ? LEVELS : 1][A_OWN][B_OWN];

// A warp makes 4 by 8 threads' outputs. Threads that share a row or a column differ in one of their
// two lowest bits, which halves the cost of a wide read of shared memory.
const idx t = THREAD;
const idx a_own = t / 32 / (B_THREADS / 8) * 4 + t % 32 / 16 * 2 + t % 2;
const idx b_own = t / 32 % (B_THREADS / 8) * 8 + t % 16 / 2;

// The slab from `at` is the next to be fetched, and its chain stops at `end`. Slots count from the
// split's first: the fetched slab is in `slot`, and the one at `at` in `next`.
const idx shard = split * SPLIT_SLOTS / SHARD_SLOTS;
idx at = shard * shard_len + split * SPLIT_SLOTS % SHARD_SLOTS * block_len;
idx shard_end = LEAST(shard * shard_len + shard_len, terms), end = LEAST(at + block_len, shard_end);
idx slot = 0, next = 0, fetched = 0;

// A split with no terms must leave any sum as it is.
EACH_SUM sums[y][x] = HAS_EMPTY_SPLITS && at >= end ? -(T)0 : (T)0;

for (int side = 0;; side ^= 1) {
    if (at < end) {
        $fetch
    }
    if (fetched > 0) {
        UNROLL(DEPTH) for (int k = 0; k < DEPTH; k += GROUP) {
            T a[A_OWN][GROUP], b[B_OWN][GROUP];
            UNROLL(GROUP) for (int j = 0; j < GROUP; j++) {
                UNROLL(A_OWN) for (int y = 0; y < A_OWN; y++) {
                    a[y][j] = a_slabs[side ^ 1][OWN(A, a_own, y) * A_STEP + (k + j) * A_TERM];
                }
                UNROLL(B_OWN) for (int x = 0; x < B_OWN; x++) {
                    b[x][j] = b_slabs[side ^ 1][OWN(B, b_own, x) * B_STEP + (k + j) * B_TERM];
                }
            }
            UNROLL(GROUP) for (int j = 0; j < GROUP; j++) EACH_SUM {
                $multiply
            }
        }
    }
    // A finished chain joins the subtrees on its left, up to the level at which it meets the next.
    if (LEVELS > 0 && next != slot) {
        UNROLL(UNROLLED_LEVELS) for (int level = 0; level < LEVELS; level++) {
            if ((slot ^ next) >> level > 1 && (slot >> level & 1)) EACH_SUM {
                $join
            }
        }
    }
    if (at >= end) break;
    if (LEVELS > 0 && next != slot) {
        UNROLL(UNROLLED_LEVELS) for (int level = 0; level < LEVELS; level++) {
            if ((slot ^ next) >> level == 1) EACH_SUM waiting[level][y][x] = sums[y][x];
        }
        EACH_SUM sums[y][x] = 0;
    }
    $stage
    BARRIER;
    slot = next, fetched = end - at, at += DEPTH;
    if (SPLIT_SLOTS > 1 && at >= end) {
        at = end, next = slot + 1;
        if (at == shard_end) {
            next = (slot | (SHARD_SLOTS - 1)) + 1, shard_end = LEAST(at + shard_len, terms);
        }
        if (at == terms || next >= SPLIT_SLOTS) next = SPLIT_SLOTS;
        else end = LEAST(at + block_len, shard_end);
    }
}
$store

#undef LEAST
#undef EACH_SUM
#undef OWN
