//! Joins passes that hand each other values, or read the same ones.
//!
//! A softmax or a norm becomes one kernel that keeps each row in registers, and an optimizer one
//! kernel for each variable. A joined pass runs where the first ran, or else where the second did.

use std::collections::{BTreeSet, HashSet};

use super::draft::{Draft, Item};
use crate::{
    gpu::kernel::{Formula, Geometry, Level},
    view::{Axis, View, coalesce},
};

const MAX_TERMS: usize = 192;
/// OpenCL promises 1,024 bytes of arguments, and a view takes 16.
const MAX_VIEWS: usize = 48;
/// Each takes shared memory.
const MAX_REDUCTIONS: usize = 6;
/// The latest readers of a tensor that a new one is offered to.
const NEIGHBOURS: usize = 8;
/// About what keeps a large GPU busy.
const BUSY_THREADS: usize = 1 << 15;

struct Merger<'a> {
    /// The outermost tensor that holds each tensor.
    holders: &'a [usize],
    /// Tensors that are meant to overwrite an input, which a pass with a reduction cannot do.
    updates: &'a HashSet<usize>,
    places: Vec<Option<Item>>,
    /// The places that read, and that write, each outermost tensor.
    readers: Vec<BTreeSet<usize>>,
    writers: Vec<BTreeSet<usize>>,
}

pub fn merge(items: Vec<Item>, holders: &[usize], updates: &HashSet<usize>) -> Vec<Item> {
    let nobody = vec![BTreeSet::new(); holders.len()];
    let places = Vec::with_capacity(items.len());
    let mut merger = Merger { holders, updates, places, readers: nobody.clone(), writers: nobody };
    for item in items {
        let mut place = merger.places.len();
        merger.places.push(None);
        merger.put(place, item);
        while let Some(joined) = merger.join_an_earlier(place) {
            place = joined;
        }
    }
    merger.places.into_iter().flatten().collect()
}

impl Merger<'_> {
    fn put(&mut self, place: usize, item: Item) {
        item.reads().iter().for_each(|v| _ = self.readers[self.holders[v.buffer]].insert(place));
        item.writes().iter().for_each(|v| _ = self.writers[self.holders[v.buffer]].insert(place));
        self.places[place] = Some(item);
    }

    fn clear(&mut self, place: usize) {
        let Some(item) = self.places[place].take() else { return };
        item.reads().iter().for_each(|v| _ = self.readers[self.holders[v.buffer]].remove(&place));
        item.writes().iter().for_each(|v| _ = self.writers[self.holders[v.buffer]].remove(&place));
    }

    fn pass(&self, place: usize) -> Option<&Draft> {
        if let Some(Item::Pass(draft)) = &self.places[place] { Some(draft) } else { None }
    }

    /// Gives the place of the joined pass.
    fn join_an_earlier(&mut self, late: usize) -> Option<usize> {
        let second = self.pass(late)?;
        let (early, place, joined) = self.partners(late, second).into_iter().find_map(|early| {
            let first = self.pass(early)?;
            let any_between = |table: &[BTreeSet<usize>], views: &[View]| {
                let users = |view: &View| table[self.holders[view.buffer]].range(early + 1..late);
                views.iter().any(|view| users(view).next().is_some())
            };
            let waits = [&second.reads, &second.writes].map(|v| any_between(&self.writers, v));
            let awaited = [&self.readers, &self.writers].map(|t| any_between(t, &first.writes));
            let place = match (waits, awaited) {
                ([false, false], _) => early,
                (_, [false, false]) => late,
                _ => return None,
            };
            Some((early, place, self.join(first, second)?))
        })?;
        self.clear(early);
        self.clear(late);
        self.put(place, Item::Pass(joined));
        Some(place)
    }

    /// The places that make what `draft` reads, and then those that read the same, latest first.
    fn partners(&self, place: usize, draft: &Draft) -> Vec<usize> {
        let (mut makers, mut neighbours) = (BTreeSet::new(), BTreeSet::new());
        for view in &draft.reads {
            let holder = self.holders[view.buffer];
            makers.extend(self.writers[holder].range(..place).next_back());
            if view.distinct() * 4 >= draft.pass.count {
                let shares =
                    |&other: &usize| self.pass(other).is_some_and(|o| o.reads.contains(view));
                let latest = self.readers[holder].range(..place).rev().take(NEIGHBOURS);
                neighbours.extend(latest.copied().filter(shares));
            }
        }
        makers.into_iter().rev().chain(neighbours.into_iter().rev()).collect()
    }

    fn join(&self, first: &Draft, second: &Draft) -> Option<Draft> {
        let loops = if first.pass.geometry.is_some() { first } else { second };
        let geometry = loops.pass.geometry.as_ref();
        let lift = |draft: &Draft| match (&draft.pass.geometry, geometry) {
            (Some(own), _) => (Some(own) == geometry).then_some(false),
            _ if draft.pass.count == loops.pass.count => Some(false),
            (None, Some(all)) if all.is_whole() && draft.pass.count == all.results() => Some(true),
            _ => None,
        };
        if first.pass.geometry.is_none() && geometry.is_some_and(starves) {
            return None;
        }
        let lifts = [lift(first)?, lift(second)?];
        let mut written = first.writes.iter().chain(&second.writes);
        let updates = written.any(|view| self.updates.contains(&view.buffer));
        let in_first = |view: &View| {
            let holder = self.holders[view.buffer];
            first.writes.iter().position(|written| self.holders[written.buffer] == holder)
        };
        if updates && geometry.is_some() || second.writes.iter().any(|v| in_first(v).is_some()) {
            return None;
        }

        let mut joined = loops.emptied();
        joined.absorb(first, lifts[0], |joined, view, level| Some(joined.load(view, level)))?;
        joined.absorb(second, lifts[1], |joined, view, level| {
            let Some(store) = in_first(view) else { return Some(joined.load(view, level)) };
            let ((term, made_for), written) = (joined.pass.stores[store], &first.writes[store]);
            let is_at_hand = match (made_for, level) {
                (Level::Element, Level::Element) => view == written,
                (Level::Element, Level::Result) => false,
                (Level::Result, Level::Result) => geometry?.is_whole() && view == written,
                (Level::Result, Level::Element) => spreads(geometry?, view, written),
            };
            is_at_hand.then_some(term)
        })?;
        let terms = &joined.pass.terms;
        let reductions = terms.iter().filter(|term| matches!(term.formula, Formula::Reduce(_)));
        let fits = terms.len() <= MAX_TERMS
            && joined.reads.len() + joined.writes.len() <= MAX_VIEWS
            && reductions.count() <= MAX_REDUCTIONS;
        fits.then_some(joined)
    }
}

/// Whether a reduction has too few threads for its elements. Work that others wait for stays out of it.
fn starves(geometry: &Geometry) -> bool {
    let (count, steps) = (geometry.results() * geometry.length(), geometry.teams().steps);
    count >= BUSY_THREADS && count / steps < BUSY_THREADS && steps > 4
}

/// Whether `view` gives each element the value that its own result has in `results`.
fn spreads(geometry: &Geometry, view: &View, results: &View) -> bool {
    let Some([kept, reduced]) = view.split(&geometry.kept, &geometry.reduced) else { return false };
    geometry.is_whole()
        && (view.buffer, view.offset) == (results.buffer, results.offset)
        && coalesce(kept) == results.axes
        && reduced.iter().all(|&Axis { stride, .. }| stride == 0)
}
