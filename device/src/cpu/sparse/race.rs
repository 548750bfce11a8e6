//! Finds the faster of two routines by timing them as they are used.
//!
//! Where few elements are zero, that depends on the processor more than a formula can tell. Both
//! give the same bits, so noise costs at most a little time.

use std::time::Duration;

/// The slower one gets one run in so many, since the data changes.
const RETRIAL: usize = 64;
/// Each is judged by the best of its last runs, so that an interruption does not count.
const KEPT: usize = 3;

#[derive(Default)]
pub struct Race {
    runs: usize,
    times: [[Duration; KEPT]; 2],
}

impl Race {
    /// Whose turn it is, 0 or 1. One that has had too few runs counts as the faster.
    pub fn next(&self) -> usize {
        let [first, second] = self.times.map(|times| times.into_iter().min());
        usize::from(second < first) ^ usize::from(self.runs % RETRIAL == RETRIAL - 1)
    }

    pub fn record(&mut self, routine: usize, took: Duration) {
        self.times[routine].rotate_left(1);
        self.times[routine][KEPT - 1] = took;
        self.runs += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_faster_runs_nearly_always_and_a_change_is_noticed() {
        let mut race = Race::default();
        let mut runs_of_second = |micros: [u64; 2]| {
            let run = |nth: usize| {
                let (routine, hiccup) = (race.next(), if nth.is_multiple_of(7) { 100 } else { 0 });
                race.record(routine, Duration::from_micros(micros[routine] + hiccup));
                routine
            };
            (0..1000).map(run).sum::<usize>()
        };
        assert!(runs_of_second([12, 10]) > 970);
        assert!(runs_of_second([8, 10]) < 150);
        assert!(runs_of_second([8, 10]) < 20);
    }
}
