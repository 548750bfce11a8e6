//! Says what a file is, when it is not one that Croton reads.

use croton_graph::{Error, error};

const CONVERT: &str = "save its arrays as .npy files, with `numpy.save`";
const UNPACK: &str = "unpack it, and name the file inside";
const DOWNLOAD: &str = "a download probably failed, so fetch it again";

/// First bytes, what they mean, and the remedy.
const SIGNATURES: &[(&[u8], &str, &str)] = &[
    (b"version https://git-lfs", "a Git LFS pointer, not the data", "run `git lfs pull`"),
    (b"/annex/objects/", "a git-annex pointer, not the data", "run `git annex get`"),
    (b"MATLAB ", "a MATLAB file", "read it with `scipy.io.loadmat`, and save it with `numpy.save`"),
    (b"\x89HDF", "an HDF5 file", CONVERT),
    (b"PAR1", "a Parquet file", CONVERT),
    (b"PK\x03\x04", "a zip archive, such as a .npz file or a PyTorch checkpoint", CONVERT),
    (b"\x1f\x8b", "gzipped twice", "run `gunzip` on it once"),
    (b"BZh", "compressed with bzip2", UNPACK),
    (b"\xfd7zXZ\0", "compressed with xz", UNPACK),
    (b"\x28\xb5\x2f\xfd", "compressed with Zstandard", UNPACK),
];

pub(super) fn refusal(head: &[u8]) -> Error {
    let (what, remedy) = identify(head);
    error!(Data, "this file is {what}; {remedy}")
}

/// The refusal of a file that should hold named tensors.
pub(super) fn not_safetensors(head: &[u8]) -> Error {
    const SAVE: &str = "save the tensors with `safetensors.torch.save_file`";
    match identify(head) {
        (what, CONVERT) => error!(Data, "this file is {what}; {SAVE}"),
        (_, remedy) if remedy.contains(".npy") => {
            error!(Data, "this is not a safetensors file; {SAVE}")
        }
        _ => refusal(head),
    }
}

fn identify(head: &[u8]) -> (&'static str, &'static str) {
    if let Some((_, what, remedy)) = SIGNATURES.iter().find(|(magic, ..)| head.starts_with(magic)) {
        return (what, remedy);
    }
    let is_text = head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
    let lowercase = String::from_utf8_lossy(head).to_lowercase();
    let has = |tag: &str| is_text && lowercase.contains(tag);
    match head {
        [] => ("empty", "download or write it again"),
        _ if has("<!doctype html") || has("<html") => ("an HTML page, not the data", DOWNLOAD),
        _ if has("<?xml") => ("an XML page, not the data", DOWNLOAD),
        [_, 0x4c, 0x3d, 0x1e, ..] => ("a NORB matrix", CONVERT),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => ("a safetensors file", CONVERT),
        [0x80, 2..=5, ..] => ("a pickle, and pickles are never loaded", CONVERT),
        _ if head.get(257..262) == Some(b"ustar") => ("a tar archive", UNPACK),
        _ if is_text => ("text, such as CSV", "save its numbers as a .npy file, with `numpy.save`"),
        _ => ("in no format that Croton knows", "use .npy or IDX, gzipped or not"),
    }
}
