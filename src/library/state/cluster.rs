//! The link to a coordinator's ledger, and moving variables there and back.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError, RwLock, Weak, mpsc::sync_channel},
};

use croton_client::{Contact, QueuedQuestion};
use croton_graph::ensure;
use croton_job::call::Ledger;
use croton_launch::ProcessLayout;
use croton_proto::{
    Devices, Token,
    calls::{Answer, Entry, Question},
};
use tokio::sync::mpsc;

use super::{Cell, local::LocalLedger};
use crate::{
    Linker, Result,
    library::{
        device::check_not_computing,
        error::failure,
        lock, next_id,
        runtime::{runtime, wait},
    },
};

pub(crate) enum Workers {
    /// This process started them.
    Local(ProcessLayout),
    /// Other clients share them. Of those, the session's jobs ask for these.
    Standing {
        devices: Devices,
        stages: Option<usize>,
    },
}

impl Workers {
    /// For a client that submits no job.
    pub const ANY: Self = Self::Standing {
        devices: Devices::Auto,
        stages: None,
    };
}

pub(crate) struct Cluster {
    pub id: u64,
    pub contact: Contact,
    pub workers: Workers,
    /// For the functions that name none.
    pub linker: Option<Linker>,
    client: String,
    /// Each caller waits for its answer, so it holds no more than there are threads.
    questions: mpsc::UnboundedSender<QueuedQuestion>,
    is_open: RwLock<bool>,
    /// Held until `close` has brought the members back, so that a second call waits for that.
    closing: Mutex<()>,
    members: Mutex<HashMap<u64, Weak<Cell>>>,
    /// Names that nothing can use any more.
    released: Mutex<Vec<String>>,
}

impl Cluster {
    pub fn new(contact: Contact, workers: Workers, linker: Option<Linker>) -> Result<Arc<Self>> {
        let (client, (questions, queue)) = (Token::unique_name()?, mpsc::unbounded_channel());
        runtime()?.spawn(croton_client::ask_in_order(
            contact.clone(),
            client.clone(),
            queue,
        ));
        let (id, is_open, members, released) =
            (next_id(), true.into(), Mutex::default(), Mutex::default());
        Ok(Arc::new(Self {
            id,
            contact,
            workers,
            linker,
            client,
            questions,
            is_open,
            closing: Mutex::default(),
            members,
            released,
        }))
    }

    fn is_standing(&self) -> bool {
        matches!(self.workers, Workers::Standing { .. })
    }

    /// The name under which other clients find it too, if they may.
    fn public_name<'a>(&self, cell: &'a Cell) -> Option<&'a str> {
        cell.name
            .as_deref()
            .filter(|_| self.is_standing() && !cell.is_private)
    }

    /// Its name at the coordinator.
    pub fn key(&self, cell: &Cell) -> String {
        let private = || format!("{}-{}", cell.key, self.client);
        self.public_name(cell).map_or_else(private, String::from)
    }

    fn put(&self, question: Question) -> Result<Answer> {
        let (answer, answered) = sync_channel(1);
        _ = self.questions.send((question, answer));
        wait(&answered)
    }

    pub fn ask(&self, question: Question) -> Result<Answer> {
        let is_open = self.is_open.read().unwrap_or_else(PoisonError::into_inner);
        ensure!(*is_open, Interrupted, "the session is closed");
        self.put(question)
    }

    fn entries(answer: Answer, cells: &[Arc<Cell>]) -> Result<Vec<Entry>> {
        let entries = if let Answer::Entries(entries) = answer {
            entries
        } else {
            Vec::new()
        };
        ensure!(
            entries.len() == cells.len(),
            Value,
            "the coordinator's answer is incomplete"
        );
        for (cell, entry) in cells.iter().zip(&entries) {
            cell.note_remote(entry.ty().as_ref(), entry.schema.clone());
        }
        Ok(entries)
    }

    fn keys(&self, cells: &[Arc<Cell>]) -> Vec<String> {
        cells.iter().map(|cell| self.key(cell)).collect()
    }

    pub fn get(&self, cells: &[Arc<Cell>]) -> Result<Vec<Entry>> {
        Self::entries(self.ask(Question::Get(self.keys(cells)))?, cells)
    }

    /// Moves here those of `cells` that are local.
    pub fn admit(self: &Arc<Self>, local: &mut LocalLedger<'_>, cells: &[Arc<Cell>]) -> Result<()> {
        let newcomers: Vec<_> = cells
            .iter()
            .filter(|cell| cell.cluster().is_none())
            .collect();
        if newcomers.is_empty() {
            return Ok(());
        }
        let released = std::mem::take(&mut *lock(&self.released));
        if !released.is_empty() {
            self.ask(Question::Remove(released))?;
        }
        // They are listed first, so that a `close` from now on waits for their locks.
        lock(&self.members).extend(newcomers.iter().map(|cell| (cell.id, Arc::downgrade(cell))));
        let declared = newcomers.iter().map(|cell| {
            let schema = local.entry(&cell.key)?.schema.clone();
            let entry = Entry::new(cell.state_kind.clone(), local.arrays(cell)?);
            Ok((self.key(cell), Entry { schema, ..entry }))
        });
        let Answer::Types(types) = self.ask(Question::Declare(declared.collect::<Result<_>>()?))?
        else {
            return Err(failure!(Value, "the coordinator's answer is incomplete"));
        };
        for cell in newcomers {
            let schema = local.entry(&cell.key)?.schema.clone();
            local.evict(cell)?;
            let mut known = lock(&cell.known);
            (known.cluster, known.schema) = (Some(self.clone()), schema);
            drop(known);
            cell.note_type(types.get(&self.key(cell)).and_then(Option::as_ref));
            if let Some(owner) = local.owner(&cell.key) {
                // If another job has it, it can still be read, and this job fails to set it.
                _ = self.ask(Question::Own {
                    job: owner.job.clone(),
                    names: vec![self.key(cell)],
                });
            }
        }
        Ok(())
    }

    /// Notes that a member is gone for good.
    pub fn release(&self, cell: &Cell) {
        lock(&self.members).remove(&cell.id);
        lock(&self.released).extend(self.public_name(cell).is_none().then(|| self.key(cell)));
    }

    pub fn is_open(&self) -> bool {
        *self.is_open.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Brings every member back to this process. If that fails, they are left with no value.
    pub fn close(self: &Arc<Self>) -> Result<()> {
        check_not_computing()?;
        let _closing = lock(&self.closing);
        if !std::mem::take(&mut *self.is_open.write().unwrap_or_else(PoisonError::into_inner)) {
            return Ok(());
        }
        let members = std::mem::take(&mut *lock(&self.members));
        let members: Vec<_> = members.values().filter_map(Weak::upgrade).collect();
        let (mut local, mut cells) = (LocalLedger::lock(&members)?, members.clone());
        cells.retain(|cell| {
            cell.cluster()
                .is_some_and(|cluster| Arc::ptr_eq(&cluster, self))
        });
        let entries = self
            .put(Question::Get(self.keys(&cells)))
            .and_then(|all| Self::entries(all, &cells));
        let mut found = entries.iter().flatten().cloned();
        for cell in &cells {
            let (value, schema) = found
                .next()
                .map(|e| (e.value, e.schema))
                .unwrap_or_default();
            local.replace(cell, cell.stored(value))?.schema = schema;
        }
        drop(local);
        entries?;
        if self.is_standing() {
            cells.retain(|cell| self.public_name(cell).is_none());
            let private = [
                self.keys(&cells),
                std::mem::take(&mut *lock(&self.released)),
            ]
            .concat();
            // Leaving comes first, since it frees what this client's jobs own.
            self.put(Question::Leave)?;
            self.put(Question::Remove(private))?;
        }
        Ok(())
    }
}
