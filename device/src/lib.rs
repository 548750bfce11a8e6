//! Croton's devices, fusion and kernels.
