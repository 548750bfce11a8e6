//! Bounds on what a job may ask for. Each is far above real use.

/// Bytes of a job file, and of its overrides together.
pub const MAX_JOB_BYTES: usize = 256 << 10;
/// Levels of one expression. Each bracket, call, sign and operator in a chain is a level.
pub const MAX_EXPRESSION_DEPTH: usize = 200;
/// Blocks of `for`, `if` and `def` inside each other.
pub const MAX_BLOCK_DEPTH: usize = 20;
/// Parameters of one `def`.
pub const MAX_PARAMETERS: usize = 256;
/// Bytes of a string that an f-string or `+` makes.
pub const MAX_STRING_BYTES: usize = 1024;
/// Bytes of text that loops and calls run, counted each time.
pub const MAX_UNROLLED_BYTES: usize = 16 << 20;
/// Nodes that a graph with loops or calls makes, also those that it drops again.
pub const MAX_UNROLLED_NODES: usize = 2_000_000;
/// Items of a list in the graph language, those of the lists inside it included.
pub const MAX_LIST_ITEMS: usize = 65_536;
/// Axes of one tensor whose lengths follow from the batch's.
pub const MAX_SYMBOLIC_AXES: usize = 4;
/// Characters of the formula for a length that follows from the batch's.
pub const MAX_LENGTH_FORMULA: usize = 256;
/// Nodes and list items visited while one model is built, since a few lines can ask for many.
pub const MAX_BUILD_WORK: usize = 2_000_000;
/// Bins of a histogram, and classes of a confusion matrix.
pub const MAX_BINS: usize = 65_536;
/// Phases of one job, and datasets of one job.
pub const MAX_PHASES: usize = 256;
/// Datasets in use whose columns differ in type. The graph is built once for each.
pub const MAX_SCHEMAS: usize = 16;
