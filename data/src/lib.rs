//! Croton's file formats and datasets.
