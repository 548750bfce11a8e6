// Asynchronous copies, their barriers, and the operands of `wgmma`.

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define METHOD __device__ __forceinline__
#define LANE (THREAD % 32)

struct ALIGNED(64) TensorMap { u64 opaque[16]; };

FUNCTION u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// In a tile of 128-byte rows, where the 16 bytes of a chunk lie. No two of 8 rows share a bank.
FUNCTION u32 swizzled(u32 row, u32 chunk) { return row * 128 + (chunk ^ row % 8) * 16; }

FUNCTION void barrier_init(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

FUNCTION void barrier_arrive(u32 barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" :: "r"(barrier) : "memory");
}

// Waits for the end of the phase that has this parity.
FUNCTION void barrier_wait(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred done; again:\n"
#if __CUDA_ARCH__ >= 900
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
        "@!done bra again; }" :: "r"(barrier), "r"(parity) : "memory");
}

// Starts to copy 16 bytes, or to write zeros in their place.
FUNCTION void copy_chunk(u32 to, const void* from, bool is_present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(is_present ? 16 : 0) : "memory");
}

// Arrives once this thread's chunks are in.
FUNCTION void barrier_arrive_after_chunks(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(barrier) : "memory");
}

// The rest needs sm_90a.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

FUNCTION void barrier_arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

// Arrives at the same barrier of a block in this cluster.
FUNCTION void barrier_arrive_at(u32 barrier, u32 rank) {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
        :: "r"(barrier), "r"(rank) : "memory");
}

FUNCTION void cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Orders threads' accesses to shared memory before those of TMA and wgmma.
FUNCTION void async_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts to copy a box of a tensor, to this block or to the first BLOCKS of its cluster.
template <int BLOCKS = 1>
FUNCTION void copy_box(u32 to, const TensorMap& map, u32 barrier, i32 x0, i32 x1, i32 x2, i32 x3) {
    if (BLOCKS == 1) {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
            :: "r"(to), "l"(&map), "r"(barrier), "r"(x0), "r"(x1), "r"(x2), "r"(x3) : "memory");
    } else {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;"
            :: "r"(to), "l"(&map), "r"(barrier), "r"(x0), "r"(x1), "r"(x2), "r"(x3), "h"((u16)((1 << BLOCKS) - 1)) : "memory");
    }
}

// Describes to wgmma swizzled rows of 128 bytes. If they run along m or n, 64 rows make a panel, and
// the next 64 elements lie in the next panel.
FUNCTION u64 matrix_descriptor(u32 address) {
    return (u64)(address >> 4 & 0x3fff) | (u64)(8192 >> 4) << 16 | (u64)(1024 >> 4) << 32 | (u64)1 << 62;
}

FUNCTION void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUNCTION void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> FUNCTION void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// Keeps the compiler from moving a use of these registers across a wait or a fence.
template <int COUNT> FUNCTION void pin(f32 (&registers)[COUNT]) {
    EACH(i, COUNT) asm volatile("" : "+f"(registers[i]) :: "memory");
}

template <int COUNT> FUNCTION void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT> FUNCTION void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }

#endif
