//! This worker's copies of a job's variables, on the device. The core knows their versions.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use croton_device::{Buffer, Executor, Reading};
use croton_graph::{Array, DType, Error, Result, error, probe::Finiteness};
use croton_job::Job;
use croton_proto::Slice;

use crate::core::Holding;

/// Where some of a variable's elements are, in a buffer or a snapshot.
#[derive(Clone)]
struct Place {
    dtype: DType,
    elements: Range<usize>,
    first_byte: usize,
    /// When the variable was last fetched or handed over.
    was_finite: Arc<AtomicBool>,
}

impl Place {
    fn bytes(&self, elements: &Range<usize>) -> Range<usize> {
        let offset =
            |element: usize| self.first_byte + (element - self.elements.start) * self.dtype.size();
        offset(elements.start)..offset(elements.end)
    }
}

struct Copy {
    place: Place,
    buffer: Buffer,
}

pub struct Variables(Vec<Option<Copy>>);

/// Parts of the variables as they once were, which another thread may read.
pub struct Snapshot {
    bytes: croton_device::Snapshot,
    places: BTreeMap<usize, Place>,
}

/// The worst that each variable has been seen to hold in one handover.
#[derive(Default)]
pub struct Findings(BTreeMap<usize, (Finiteness, Arc<AtomicBool>)>);

impl Findings {
    /// Ends the handover. Gives each variable, what it holds, and whether it was finite before.
    pub fn settle(&mut self) -> Vec<(usize, Finiteness, bool)> {
        let found = std::mem::take(&mut self.0).into_iter();
        Vec::from_iter(found.map(|(variable, (worst, was_finite))| {
            let is_finite = worst == Finiteness::Finite;
            (variable, worst, was_finite.swap(is_finite, Relaxed))
        }))
    }

    /// Waits for reads that have all been started, so that they overlap.
    fn receive(&mut self, started: Vec<(Holding, &Place, Reading)>) -> Result<Vec<Slice>> {
        let mut slices = Vec::new();
        for ((variable, range), place, reading) in started {
            let elements = Array::from_bytes(place.dtype, [range.len()], reading.wait()?)?;
            let (found, first) = (Finiteness::of(&elements), Finiteness::Finite);
            let known = self.0.entry(variable);
            let (worst, _) = known.or_insert_with(|| (first, place.was_finite.clone()));
            *worst = found.max(*worst);
            slices.push(Slice {
                variable,
                start: range.start,
                elements: match found {
                    Finiteness::Nan => elements.with_canonical_nans(),
                    _ => elements,
                },
            });
        }
        Ok(slices)
    }
}

impl Snapshot {
    /// As [`Variables::read`].
    pub fn read(&self, holdings: Vec<Holding>, findings: &mut Findings) -> Result<Vec<Slice>> {
        let start = |holding: Holding| {
            let place = self.places.get(&holding.0);
            let place = place.ok_or_else(|| not_held(holding.0))?;
            let reading = self.bytes.start_read(place.bytes(&holding.1))?;
            Ok((holding, place, reading))
        };
        findings.receive(holdings.into_iter().map(start).collect::<Result<_>>()?)
    }
}

pub fn not_held(variable: usize) -> Error {
    error!(Value, "variable {variable} is not held")
}

impl Variables {
    pub fn new(job: &Job) -> Self {
        Self(job.variables.iter().map(|_| None).collect())
    }

    /// Frees all copies but the `kept`, before it makes blank ones of the `missing`.
    pub fn allocate(
        &mut self,
        executor: &mut Executor,
        job: &Job,
        kept: &[usize],
        missing: Vec<Holding>,
    ) -> Result<()> {
        let mut next = Self::new(job);
        kept.iter()
            .for_each(|&variable| next.0[variable] = self.0[variable].take());
        *self = next;
        for (variable, elements) in missing {
            let dtype = job.variables[variable].ty().dtype;
            let buffer = executor.allocate(elements.len() * dtype.size())?;
            let place = Place {
                dtype,
                elements,
                first_byte: 0,
                was_finite: Arc::new(true.into()),
            };
            self.0[variable] = Some(Copy { place, buffer });
        }
        Ok(())
    }

    pub fn write(&mut self, executor: &mut Executor, slices: &[Slice]) -> Result<()> {
        for Slice {
            variable,
            start,
            elements,
        } in slices
        {
            let copy = self.0[*variable]
                .as_mut()
                .ok_or_else(|| not_held(*variable))?;
            let is_finite = Finiteness::of(elements) == Finiteness::Finite;
            copy.place.was_finite.fetch_and(is_finite, Relaxed);
            let bytes = copy.place.bytes(&(*start..start + elements.count()));
            executor.write_part(&mut copy.buffer, bytes, &mut |into| {
                into.copy_from_slice(elements.bytes());
                Ok(())
            })?;
        }
        Ok(())
    }

    fn copy(&self, variable: usize) -> Result<&Copy> {
        self.0[variable].as_ref().ok_or_else(|| not_held(variable))
    }

    /// All that this worker has of a variable.
    pub fn holding(&self, variable: usize) -> Option<Holding> {
        Some((variable, self.0[variable].as_ref()?.place.elements.clone()))
    }

    /// Copies elements to the host.
    pub fn read(
        &self,
        executor: &mut Executor,
        holdings: Vec<Holding>,
        findings: &mut Findings,
    ) -> Result<Vec<Slice>> {
        let start = |holding: Holding| {
            let Copy { place, buffer } = self.copy(holding.0)?;
            let reading = executor.start_read(buffer, place.bytes(&holding.1))?;
            Ok((holding, place, reading))
        };
        findings.receive(holdings.into_iter().map(start).collect::<Result<_>>()?)
    }

    /// Gives nothing unless the device can make one within `budget`.
    pub fn snapshot(
        &self,
        executor: &mut Executor,
        holdings: Vec<Holding>,
        budget: u64,
    ) -> Result<Option<Snapshot>> {
        let (mut parts, mut places, mut end) = (Vec::new(), BTreeMap::new(), 0);
        for (variable, elements) in holdings.into_iter().filter(|(_, all)| !all.is_empty()) {
            let Copy { place, buffer } = self.copy(variable)?;
            let (bytes, first_byte) = (place.bytes(&elements), end);
            end += bytes.len();
            parts.push((buffer, bytes));
            let place = Place {
                elements,
                first_byte,
                ..place.clone()
            };
            places.insert(variable, place);
        }
        let bytes = executor.snapshot(&parts, budget)?;
        Ok(bytes.map(|bytes| Snapshot { bytes, places }))
    }

    /// Each variable's buffer, by index.
    pub fn buffers(&mut self) -> Vec<Option<&mut Buffer>> {
        self.0
            .iter_mut()
            .map(|copy| copy.as_mut().map(|copy| &mut copy.buffer))
            .collect()
    }
}
