//! The headers of .npy, .npz, IDX, NORB and safetensors files, and gzip around them.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Parquet has a target of its own.
    if !bytes.starts_with(b"PAR1") {
        croton_fuzz::read(bytes, Default::default());
    }
});
