//! Files as arrays whose rows can be read in any order, and arrays as files.
//!
//! [`Files`] describes a file when a job is compiled, [`Reader`] serves its rows, and [`Order`] says
//! which rows come next. `docs/data.md` is the manual.

mod cache;
mod decode;
mod draft;
mod files;
mod format;
mod order;
mod reader;
mod source;
mod stamp;

pub use cache::Cache;
pub use draft::publish_file;
pub use files::Files;
pub use format::{npy::npy_header, safetensors::write_safetensors};
pub use order::Order;
pub use reader::Reader;
