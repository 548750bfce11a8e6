//! This process's ledger. Each cell carries its own entry and lock, so calls that share no variable
//! never wait for each other here.

use std::sync::{Arc, MutexGuard};

use croton_graph::{self as graph, Array, error};
use croton_job::call::{Entry, Ledger, Owner};

use super::{Cell, Record, stored::Stored};
use crate::{
    Result,
    library::{device::check_not_computing, lock},
};

const FEW_CELLS: usize = 4;

/// The entries of some cells, locked. While it lives, nobody else reads, changes or moves them.
pub(crate) struct LocalLedger<'a>(Vec<Locked<'a>>);

struct Locked<'a> {
    cell: &'a Cell,
    record: MutexGuard<'a, Record>,
    is_changed: bool,
}

impl<'a> LocalLedger<'a> {
    /// Locks in the order of the ids, so that two callers cannot deadlock.
    pub fn lock(cells: impl IntoIterator<Item = &'a Arc<Cell>>) -> Result<Self> {
        check_not_computing()?;
        let mut cells = Vec::from_iter(cells);
        cells.sort_unstable_by_key(|cell| cell.id);
        cells.dedup_by_key(|cell| cell.id);
        let locked = |cell: &'a Arc<Cell>| Locked {
            cell,
            record: lock(&cell.record),
            is_changed: false,
        };
        Ok(Self(cells.into_iter().map(locked).collect()))
    }

    fn position(&self, key: &str) -> graph::Result<usize> {
        // This is on the path of every call. Comparing a few keys is quicker than parsing one.
        let found = if self.0.len() <= FEW_CELLS {
            self.0.iter().position(|locked| locked.cell.key == key)
        } else {
            // A key ends in its cell's id.
            let digits = key.bytes().rev().take_while(u8::is_ascii_digit).count();
            let id = key[key.len() - digits..].parse::<u64>().ok();
            id.and_then(|id| self.0.binary_search_by_key(&id, |entry| entry.cell.id).ok())
        };
        found.ok_or_else(|| error!(NotFound, "`{key}` is not among the locked variables"))
    }

    /// All that a cell holds, on the host.
    pub fn arrays(&self, cell: &Cell) -> Result<Vec<Array>> {
        self.entry(&cell.key)?
            .value
            .iter()
            .map(Stored::read)
            .collect()
    }

    /// Gives a cell a value of any type, and makes it local if it was remote.
    pub fn replace(&mut self, cell: &Cell, value: Vec<Stored>) -> Result<&mut Entry<Stored>> {
        lock(&cell.known).cluster = None;
        let entry = self.entry_mut(&cell.key)?;
        entry.advance(value);
        Ok(entry)
    }

    /// Drops the value of a cell that has moved to a cluster.
    pub(super) fn evict(&mut self, cell: &Cell) -> Result<()> {
        let position = self.position(&cell.key)?;
        self.0[position].record.entry.advance(Vec::new());
        Ok(())
    }

    /// Frees all of its cells from the jobs that own them.
    pub fn free(&mut self) {
        self.0
            .iter_mut()
            .for_each(|locked| locked.record.owner = None);
    }
}

impl Ledger for LocalLedger<'_> {
    type Value = Stored;

    fn entry(&self, name: &str) -> graph::Result<&Entry<Stored>> {
        Ok(&self.0[self.position(name)?].record.entry)
    }

    fn entry_mut(&mut self, name: &str) -> graph::Result<&mut Entry<Stored>> {
        let position = self.position(name)?;
        let locked = &mut self.0[position];
        locked.is_changed = true;
        Ok(&mut locked.record.entry)
    }

    fn owner(&self, name: &str) -> Option<&Owner> {
        self.0[self.position(name).ok()?].record.owner.as_ref()
    }

    fn set_owner(&mut self, name: &str, owner: Owner) {
        if let Ok(position) = self.position(name) {
            self.0[position].record.owner = Some(owner);
        }
    }
}

impl Drop for LocalLedger<'_> {
    /// Expressions learn of new types before anyone can read the new values.
    fn drop(&mut self) {
        for Locked { cell, record, .. } in self.0.iter().filter(|locked| locked.is_changed) {
            cell.note_type(record.entry.borrowed_type().as_deref());
        }
    }
}
