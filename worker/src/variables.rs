//! This worker's copies of shared variables. The coordinator holds the true values.

use std::ops::Range;

use croton_device::{Buffer, Executor};
use croton_graph::{Array, Element, Result, ensure, error, job::Job, plan::Seat, with_element};
use croton_proto::{Slice, Wanted};

struct Copy {
    /// `None` while a span is changing it.
    version: Option<u64>,
    elements: Range<usize>,
    bytes: usize,
    buffer: Buffer,
}

pub struct Snapshot {
    pub slice: Slice,
    pub has_nan: bool,
}

fn has_nan(array: &Array) -> bool {
    with_element!(array.dtype(), T => array.elements::<T>().iter().fold(false, |found, x| found | Element::is_nan(*x)))
}

pub struct Variables(Vec<Option<Copy>>);

impl Variables {
    pub fn new(job: &Job) -> Self {
        Self(job.variables.iter().map(|_| None).collect())
    }

    /// Drops the copies that are not these elements at these versions, and lists what to fetch.
    pub fn missing(
        &mut self,
        holdings: Vec<(usize, Range<usize>)>,
        versions: &[u64],
    ) -> Vec<Wanted> {
        let want = |(variable, elements): (usize, Range<usize>)| {
            let (copy, version) = (&mut self.0[variable], versions[variable]);
            copy.take_if(|copy| copy.version != Some(version) || copy.elements != elements);
            copy.is_none().then_some(Wanted { variable, version, elements })
        };
        holdings.into_iter().filter_map(want).collect()
    }

    pub fn fill(
        &mut self,
        executor: &mut Executor,
        wanted: Vec<Wanted>,
        slices: Vec<Slice>,
    ) -> Result<()> {
        ensure!(
            wanted.len() == slices.len(),
            Value,
            "the coordinator sent too few or too many values"
        );
        for (Wanted { variable, version, elements }, slice) in wanted.into_iter().zip(slices) {
            let sent = (slice.variable, slice.start..slice.start + slice.elements.count());
            ensure!(
                sent == (variable, elements.clone()),
                Value,
                "the coordinator sent the wrong value"
            );
            let data = slice.elements.bytes();
            let mut buffer = executor.allocate(data.len())?;
            executor.write(&mut buffer, &mut |into| {
                into.copy_from_slice(data);
                Ok(())
            })?;
            self.0[variable] =
                Some(Copy { version: Some(version), elements, bytes: data.len(), buffer });
        }
        Ok(())
    }

    pub fn set_version(&mut self, variable: usize, version: Option<u64>) {
        if let Some(copy) = &mut self.0[variable] {
            copy.version = version;
        }
    }

    /// Each variable's buffer, by index.
    pub fn buffers(&mut self) -> Vec<Option<&mut Buffer>> {
        self.0.iter_mut().map(|copy| copy.as_mut().map(|copy| &mut copy.buffer)).collect()
    }

    /// Starts to copy the elements of a variable that this seat answers for, and gives what ends that.
    pub fn snapshot(
        &self,
        executor: &mut Executor,
        job: &Job,
        variable: usize,
        seat: Seat,
    ) -> Result<impl FnOnce() -> Result<Snapshot> + Send + use<>> {
        let ty = job.variables[variable].ty();
        let copy = self.0[variable]
            .as_ref()
            .ok_or_else(|| error!(Value, "variable {variable} is not held"))?;
        let own = seat.slice_of(ty.count().fixed()?);
        let offset = |element: usize| (element - copy.elements.start) * ty.dtype.size();
        let reading = executor.start_read(&copy.buffer, offset(own.start)..offset(own.end))?;
        let dtype = ty.dtype;
        Ok(move || {
            let elements = Array::from_bytes(dtype, [own.len()], reading.wait()?)?;
            let has_nan = has_nan(&elements);
            let elements = if has_nan { elements.with_canonical_nans() } else { elements };
            Ok(Snapshot { slice: Slice { variable, start: own.start, elements }, has_nan })
        })
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().flatten().map(|copy| copy.bytes as u64).sum()
    }
}
