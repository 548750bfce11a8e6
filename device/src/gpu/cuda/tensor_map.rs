//! Describes tensors to Hopper's copy engine.

use std::ptr;

use croton_graph::Result;
use cudarc::driver::sys::{
    self, CUtensorMap, CUtensorMapDataType::*, CUtensorMapFloatOOBfill::*,
    CUtensorMapInterleave::*, CUtensorMapL2promotion::*, CUtensorMapSwizzle::*,
};

use super::context::made;
use crate::gpu::render::TensorMap;

pub fn encode(map: &TensorMap, address: u64) -> Result<CUtensorMap> {
    let element = match map.element_size {
        2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
        _ => CU_TENSOR_MAP_DATA_TYPE_UINT32,
    };
    let lens = map.lens.map(|len| len as u64);
    let strides = map.strides.map(|stride| stride as u64);
    let (sides, steps) = ([128 / map.element_size as u32, 64, 1, 1], [1; 4]);
    // SAFETY: each array has the length that four axes need, and the address is only recorded.
    made(CUtensorMap { opaque: [0; 16] }, |encoded| unsafe {
        sys::cuTensorMapEncodeTiled(
            encoded,
            element,
            4,
            ptr::without_provenance_mut(address as usize),
            lens.as_ptr(),
            strides.as_ptr(),
            sides.as_ptr(),
            steps.as_ptr(),
            CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B,
            CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    })
}
