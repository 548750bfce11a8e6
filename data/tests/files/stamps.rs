//! A job notices when its data changes, and only then.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    time::{Duration, SystemTime},
};

use croton_graph::job::{Column, ColumnSource, Resolver};

use crate::fixture::*;

fn stamp(column: &Column) -> &str {
    match &column.source {
        ColumnSource::File { stamp, .. } => &stamp.0,
        _ => panic!("not a file"),
    }
}

fn at_second(second: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(second)
}

#[test]
fn a_small_file_is_stamped_by_its_contents_alone() {
    let (folder, bytes) = (Folder::new(), idx(8, &[100_000], &noise(0, 100_000)));
    let column = folder.put("x", &bytes).unwrap();
    assert_eq!(stamp(&column), format!("whole:100008:{}", blake3::hash(&bytes)));

    let reader = folder.open(&column).unwrap();
    let file = File::options().write(true).open(folder.path("x")).unwrap();
    file.set_modified(at_second(1)).unwrap();
    reader.check_unchanged().unwrap();

    file.write_all_at(&[!bytes[70_000]], 70_000).unwrap();
    file.set_modified(at_second(1)).unwrap();
    assert_refused(reader.check_unchanged(), &["/x", "has changed"]);
    assert_refused(folder.open(&column), &["/x", "has changed"]);

    fs::remove_file(folder.path("x")).unwrap();
    assert_refused(reader.check_unchanged(), &["/x", "cannot open"]);
    folder.put("x", &bytes).unwrap();
    folder.open(&column).unwrap();
}

#[test]
fn a_large_file_is_stamped_by_its_time_and_samples() {
    let (folder, rows) = (Folder::new(), 64 << 20);
    let file = File::create(folder.path("x")).unwrap();
    file.write_all_at(&idx(8, &[rows], &[]), 0).unwrap();
    let describe = |last_byte, second| {
        file.write_all_at(&[last_byte], u64::from(rows) + 7).unwrap();
        file.set_modified(at_second(second)).unwrap();
        folder.files().describe(&"x".into()).unwrap()
    };
    let column = describe(0, 1000);
    let mut samples = idx(8, &[rows], &[]);
    samples.resize(64 << 16, 0);
    let hash = blake3::hash(&samples);
    assert_eq!(stamp(&column), format!("sampled:67108872:1000.000000000:{hash}"));
    assert_ne!(describe(0, 1001), column);
    assert_ne!(describe(1, 1000), column);
    assert_eq!(describe(0, 1000), column);
}
