//! The safetensors format: a length, a JSON table of contents, then the tensors with no gaps.

use std::{cmp::Reverse, collections::BTreeSet, io::Write};

use croton_graph::{Array, DType, Result, ensure, error};

/// Writes named tensors. The bytes depend on the set of tensors, not on the order they come in.
pub fn write_safetensors(out: &mut dyn Write, tensors: &[(&str, &Array)]) -> Result<()> {
    let mut tensors = tensors.to_vec();
    // The widest elements go first, which leaves every tensor aligned.
    tensors.sort_by_key(|&(name, array)| (Reverse(array.dtype().size()), name));
    let header = header(&tensors)?;
    let length = (header.len() as u64).to_le_bytes();
    let elements = tensors.iter().map(|(_, array)| array.bytes().as_ref());
    let mut parts = [&length, header.as_bytes()].into_iter().chain(elements);
    parts.try_for_each(|part| out.write_all(part)).map_err(|cause| {
        error!(Data, "cannot write the tensors: {cause}; check the disk's free space")
    })
}

fn header(tensors: &[(&str, &Array)]) -> Result<String> {
    let (mut entries, mut names, mut start) = (Vec::new(), BTreeSet::new(), 0);
    for &(name, array) in tensors {
        ensure!(name != "__metadata__", Value, "safetensors reserves the name `{name}`; rename it");
        ensure!(names.insert(name), Value, "two tensors are named `{name}`; rename one");
        let dtype = type_name(array.dtype()).ok_or_else(|| {
            error!(DType, "`{name}` is complex128, which safetensors cannot hold; use complex64")
        })?;
        let end = start + array.bytes().len();
        let (name, shape) = (serde_json::json!(name), serde_json::json!(array.shape()));
        entries.push(format!(
            r#"{name}:{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{start},{end}]}}"#
        ));
        start = end;
    }
    let header = format!("{{{}}}", entries.join(","));
    let padding = header.len().next_multiple_of(8) - header.len();
    Ok(header + &" ".repeat(padding))
}

fn type_name(dtype: DType) -> Option<&'static str> {
    Some(match dtype {
        DType::Bool => "BOOL",
        DType::Int8 => "I8",
        DType::Int16 => "I16",
        DType::Int32 => "I32",
        DType::Int64 => "I64",
        DType::UInt8 => "U8",
        DType::UInt16 => "U16",
        DType::UInt32 => "U32",
        DType::UInt64 => "U64",
        DType::Float16 => "F16",
        DType::BFloat16 => "BF16",
        DType::Float32 => "F32",
        DType::Float64 => "F64",
        DType::Complex64 => "C64",
        DType::Complex128 => return None,
    })
}
