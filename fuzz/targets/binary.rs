//! The headers of .npy, .npz, IDX, NORB and safetensors files, and gzip around them.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // The `parquet` crate's panics are caught, but under libFuzzer any panic aborts.
    if !bytes.starts_with(b"PAR1") {
        croton_fuzz::read(bytes, Default::default());
    }
});
