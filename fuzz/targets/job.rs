//! Whole job files.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| croton_fuzz::compile(text));
