//! Whose turn it is. Jobs share the workers in time, so that each has all of them, and all of their
//! memory, while it runs. Like the core, this has no clock.

use std::time::Duration;

use crate::core::Time;

/// A turn is at least this many times as long as the last change of turns took.
const TURN_PER_CHANGE: u32 = 10;

struct Waiting {
    job: String,
    served: Duration,
}

struct Turn {
    job: String,
    /// When its job was loaded, and could start work.
    started: Option<Time>,
    /// When it was chosen, and then when it was asked to end.
    changing_since: Time,
    is_ending: bool,
    is_cut_short: bool,
}

pub struct Queue {
    shortest_turn: Duration,
    /// Oldest first. The job whose turn it is stays among them.
    waiting: Vec<Waiting>,
    turn: Option<Turn>,
    last_change: Duration,
}

impl Queue {
    pub fn new(shortest_turn: Duration) -> Self {
        Self {
            shortest_turn,
            waiting: Vec::new(),
            turn: None,
            last_change: Duration::ZERO,
        }
    }

    pub fn contains(&self, job: &str) -> bool {
        self.waiting.iter().any(|entry| entry.job == job)
    }

    /// The job whose turn it is.
    pub fn current(&self) -> Option<&str> {
        self.turn.as_ref().map(|turn| turn.job.as_str())
    }

    fn least_served(&self) -> Option<&Waiting> {
        self.waiting.iter().min_by_key(|entry| entry.served)
    }

    /// A newcomer starts level with the others: it neither waits for them nor has time to make up.
    pub fn add(&mut self, job: &str) {
        if !self.contains(job) {
            let served = self
                .least_served()
                .map_or(Duration::ZERO, |entry| entry.served);
            self.waiting.push(Waiting {
                job: job.into(),
                served,
            });
        }
    }

    pub fn withdraw(&mut self, job: &str) {
        self.waiting.retain(|entry| entry.job != job);
    }

    pub fn withdraw_all(&mut self) {
        self.waiting.clear();
    }

    /// Gives a turn, unless one is under way, to the job that has had least.
    pub fn begin(&mut self, now: Time) -> Option<String> {
        let job = self
            .least_served()
            .filter(|_| self.turn.is_none())?
            .job
            .clone();
        self.turn = Some(Turn {
            job: job.clone(),
            started: None,
            changing_since: now,
            is_ending: false,
            is_cut_short: false,
        });
        Some(job)
    }

    pub fn note_start(&mut self, now: Time) {
        if let Some(turn) = &mut self.turn {
            turn.started = Some(now);
            self.last_change += now - turn.changing_since;
        }
    }

    /// Has the current turn end, though no other job may be waiting.
    pub fn cut_short(&mut self) {
        if let Some(turn) = &mut self.turn {
            turn.is_cut_short = true;
        }
    }

    /// Counts the time that has passed, and says, once, that the current job must now stop.
    pub fn must_stop(&mut self, now: Time) -> bool {
        let Some(Turn {
            job,
            started: Some(started),
            changing_since,
            is_ending: is_ending @ false,
            is_cut_short,
        }) = &mut self.turn
        else {
            return false;
        };
        if let Some(entry) = self.waiting.iter_mut().find(|entry| entry.job == *job) {
            entry.served += now - std::mem::replace(changing_since, now).max(*started);
            let (served, least) = (
                entry.served,
                self.shortest_turn.max(self.last_change * TURN_PER_CHANGE),
            );
            let is_owed = |other: &Waiting| other.job != *job && other.served < served;
            if !*is_cut_short && (now - *started < least || !self.waiting.iter().any(is_owed)) {
                return false;
            }
        }
        (*changing_since, *is_ending) = (now, true);
        true
    }

    /// Gives the job whose turn it was.
    pub fn end(&mut self, now: Time) -> Option<String> {
        let Turn {
            job,
            changing_since,
            is_ending,
            ..
        } = self.turn.take()?;
        // The spans that were out when it was asked to stop were work, and no part of the change.
        let lingered = if is_ending {
            now - changing_since
        } else {
            Duration::ZERO
        };
        self.waiting
            .iter_mut()
            .filter(|entry| entry.job == job)
            .for_each(|entry| entry.served += lingered);
        self.last_change = Duration::ZERO;
        Some(job)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    const TICK: Duration = Duration::from_millis(250);

    /// The seconds that each job runs in the next `seconds`. One that `lingers` is slow to stop.
    fn run(
        queue: &mut Queue,
        now: &mut Time,
        seconds: u64,
        lingers: &str,
    ) -> BTreeMap<String, u64> {
        let (end, mut had) = (
            *now + Duration::from_secs(seconds),
            BTreeMap::<String, Duration>::new(),
        );
        while *now < end {
            if queue.begin(*now).is_some() {
                queue.note_start(*now);
            }
            let (job, before) = (queue.current().unwrap().to_owned(), *now);
            *now += TICK;
            if queue.must_stop(*now) {
                *now += if job == lingers { TICK * 80 } else { TICK };
                queue.end(*now);
            }
            *had.entry(job).or_default() += *now - before;
        }
        had.into_iter()
            .map(|(job, time)| (job, time.as_secs()))
            .collect()
    }

    #[test]
    fn jobs_get_equal_time_however_late_or_slow() {
        let (mut queue, mut now) = (Queue::new(Duration::from_secs(4)), Time::ZERO);
        queue.add("early");
        assert_eq!(run(&mut queue, &mut now, 1000, "")["early"], 1000);
        queue.add("late");
        queue.add("slow");
        let had = run(&mut queue, &mut now, 900, "slow");
        assert!(
            had.len() == 3 && had.values().all(|&seconds| seconds.abs_diff(300) < 25),
            "{had:?}"
        );
    }

    #[test]
    fn a_withdrawn_job_stops_at_once_and_only_once() {
        let mut queue = Queue::new(Duration::from_secs(4));
        queue.add("job");
        queue.begin(Time::ZERO);
        queue.withdraw("job");
        assert!(!queue.must_stop(TICK), "it is still being loaded");
        queue.note_start(TICK);
        assert_eq!(
            [queue.must_stop(TICK), queue.must_stop(TICK)],
            [true, false]
        );
        assert_eq!(
            (queue.end(TICK), queue.begin(TICK)),
            (Some("job".into()), None)
        );
    }
}
