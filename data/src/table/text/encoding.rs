//! From a file's bytes to text in which ASCII stands for itself.

use std::io::{BufRead, BufReader};

use croton_graph::{Result, error};
use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::source::Source;

/// Whether a file that starts so is text.
pub(crate) fn is_text(head: &[u8]) -> bool {
    let text = detect(head).unwrap_or(encoding_rs::WINDOWS_1252).decode(head).0;
    let odd = text.chars().filter(|c| c.is_ascii_control() && !c.is_ascii_whitespace());
    // A stray NUL or a colour code leaves it text. One random byte in nine is a control code.
    !head.is_empty() && odd.count() * 32 <= head.len()
}

/// The encoding, unless it is one in which each cell can be decoded on its own.
pub(super) fn of(source: &Source, given: Option<&str>) -> Result<Option<&'static Encoding>> {
    let Some(name) = given else { return Ok(detect(&source.head()?)) };
    let python = name.to_lowercase().replace('_', "-");
    let spellings = [
        name,
        &python,
        &python.replace("-sig", ""),
        &python.replace("16-", "16"),
        &python.replace('-', ""),
    ];
    let found =
        spellings.iter().find_map(|name| Encoding::for_label_no_replacement(name.as_bytes()));
    found.map(Some).ok_or_else(|| {
        error!(
            Value,
            "there is no encoding {name:?}; use a name such as utf-8, utf-16, latin1 or gbk"
        )
    })
}

fn detect(head: &[u8]) -> Option<&'static Encoding> {
    let pairs = head.as_chunks::<2>().0;
    let is_mostly =
        |form: fn(&&[u8; 2]) -> bool| pairs.iter().filter(form).count() * 4 > pairs.len() * 3;
    match Encoding::for_bom(head) {
        Some((encoding, _)) => Some(encoding).filter(|&encoding| encoding != encoding_rs::UTF_8),
        None if is_mostly(|pair| matches!(pair, [b'\t'..=b'~', 0])) => Some(UTF_16LE),
        None if is_mostly(|pair| matches!(pair, [0, b'\t'..=b'~'])) => Some(UTF_16BE),
        None => None,
    }
}

/// Without any byte-order mark.
pub(super) fn stream(source: &Source, encoding: Option<&'static Encoding>) -> impl BufRead + use<> {
    let mut builder = DecodeReaderBytesBuilder::new();
    builder.encoding(encoding).bom_override(true).utf8_passthru(true).strip_bom(true);
    BufReader::with_capacity(1 << 16, builder.build(source.stream()))
}
