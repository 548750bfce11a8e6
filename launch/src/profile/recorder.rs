//! Writes a line for each marked span: its kind, what it was, its start and its length in nanoseconds,
//! and the bytes and floating-point operations of its work, where those are known.

use std::{
    collections::BTreeMap,
    fmt::{Debug, Write as _},
    fs::File,
    io::{BufWriter, Write},
    sync::Mutex,
    time::{Duration, Instant, UNIX_EPOCH},
};

use croton_graph::lock;
use tracing::{
    Event, Subscriber,
    field::Field,
    span::{Attributes, Id},
};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

use super::{MOST_EVENTS_A_PROCESS, TARGET, VARIABLE};

pub struct Recorder {
    log: Mutex<Log>,
    /// One moment, on the clock that never jumps and on the one that all processes share.
    origin: Instant,
    origin_since_epoch: Duration,
}

struct Log {
    file: BufWriter<File>,
    /// How many more lines it takes.
    room: usize,
}

struct OpenSpan {
    what: String,
    began: Instant,
}

impl Recorder {
    /// `None` unless this process was started to record.
    pub fn if_asked() -> Option<Self> {
        let mut path = std::env::var_os(VARIABLE)?;
        path.push(format!(".{}", std::process::id()));
        let file = BufWriter::new(File::create(path).ok()?);
        let log = Mutex::new(Log {
            file,
            room: MOST_EVENTS_A_PROCESS,
        });
        Some(Self {
            log,
            origin: Instant::now(),
            origin_since_epoch: UNIX_EPOCH.elapsed().ok()?,
        })
    }

    fn write(&self, kind: &str, what: &str, began: Instant, [length, bytes, flops]: [u64; 3]) {
        let start = (self.origin_since_epoch + (began - self.origin)).as_nanos();
        let Log { file, room } = &mut *lock(&self.log);
        if let Some(left) = room.checked_sub(1) {
            *room = left;
            let what = what.trim_matches('"');
            _ = writeln!(file, "{kind}\t{what}\t{start}\t{length}\t{bytes}\t{flops}");
        }
        // A child is killed when the job is done, and all work that counts ends in a commit.
        if kind == "commit" {
            _ = file.flush();
        }
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let Some(span) = context
            .span(id)
            .filter(|span| span.metadata().target() == TARGET)
        else {
            return;
        };
        let mut what = String::new();
        attributes.record(&mut |_: &Field, value: &dyn Debug| _ = write!(what, "{value:?}"));
        span.extensions_mut().insert(OpenSpan {
            what,
            began: Instant::now(),
        });
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        let Some(span) = context.span(&id) else {
            return;
        };
        let Some(OpenSpan { what, began }) = span.extensions_mut().remove() else {
            return;
        };
        let length = began.elapsed().as_nanos() as u64;
        self.write(span.name(), &what, began, [length, 0, 0]);
    }

    /// A GPU's kernel, which the host hears of when it is over.
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if event.metadata().target() != TARGET {
            return;
        }
        let mut fields = BTreeMap::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            fields.insert(field.name(), format!("{value:?}"));
        });
        let number = |name: &str| fields.get(name)?.parse().ok();
        let [ago, numbers @ ..] =
            ["ago", "nanos", "bytes", "flops"].map(|name| number(name).unwrap_or(0));
        let began = Instant::now().checked_sub(Duration::from_nanos(ago));
        if let Some((what, began)) = fields.get("what").zip(began) {
            self.write("kernel", what, began, numbers);
        }
    }
}
