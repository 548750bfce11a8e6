//! Workers that come and go around a coordinator that nobody supervises.

use std::{
    fs,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use croton_graph::Array;
use croton_proto::{ClusterFile, Notice, snapshot::ClusterSnapshot};

use crate::{
    harness::{Case, Running, Signal, eventually, signal},
    standing::{Cluster, NEVER},
};

/// The rows that a member has read since it joined.
fn rows_of(survey: &ClusterSnapshot, name: &str) -> Option<u64> {
    survey
        .workers
        .iter()
        .find(|worker| worker.name == name && worker.left.is_none())
        .map(|worker| worker.rows)
}

impl Cluster {
    fn until_it_works(&self, name: &str) {
        self.until_it_shows(&format!("{name} works"), |now| rows_of(now, name) > Some(0));
    }

    fn until_it_is_gone(&self, name: &str) {
        self.until_it_shows(&format!("{name} is gone"), |now| {
            rows_of(now, name).is_none()
        });
    }

    fn until_it_has_waited(&self, times: usize) {
        self.until_it_shows("the job waits", |now| {
            now.events
                .iter()
                .filter(|event| event.text.contains("there is no worker"))
                .count()
                == times
        });
    }

    /// Compares an epoch that is still to come with a run that ends there. The sum of all logits
    /// depends on every bit of every weight.
    fn assert_undisturbed(mut self) {
        let step = self.survey(false).jobs[0].step;
        let pass = self.until(|notice| match notice {
            Notice::Pass(pass) if pass.phase == "test" && pass.step > step => Some(pass),
            _ => None,
        });
        drop(self);
        let alone = Case::mlp().run(&format!("--set epochs={} --threads 1", pass.epoch + 1));
        let total = &pass
            .accumulators
            .iter()
            .find(|series| series.name == "total")
            .unwrap()
            .value;
        assert_eq!(
            alone["accumulators"]["test.total"],
            total.elements::<f64>()[0]
        );
        assert_eq!(alone["steps"], pass.step);
    }
}

#[test]
fn a_job_waits_for_workers_and_uses_those_that_join() {
    let cluster = Cluster::with_an_endless_mlp(NEVER);
    cluster.until_it_has_waited(1);
    let first = cluster.worker("first");
    cluster.until_it_works("first");
    signal(first.pid(), Signal::TERM);
    first.finish().ended(0, &[]);
    cluster.until_it_has_waited(2);

    let _others = [cluster.worker("second"), cluster.worker("third")];
    ["second", "third"]
        .iter()
        .for_each(|name| cluster.until_it_works(name));
    assert_eq!(cluster.survey(false).totals.recoveries, 0);
    cluster.assert_undisturbed();
}

#[test]
fn a_worker_that_is_frozen_replaced_and_thawed_changes_nothing() {
    let cluster = Cluster::with_an_endless_mlp(2);
    let (sleeper, _other) = (cluster.worker("sleeper"), cluster.worker("other"));
    cluster.until_it_works("sleeper");
    freeze(&sleeper);
    cluster.until_it_is_gone("sleeper");
    let _replacement = cluster.worker("replacement");
    cluster.until_it_works("replacement");
    signal(sleeper.pid(), Signal::CONT);
    cluster.until_it_works("sleeper");
    cluster.assert_undisturbed();
}

#[test]
fn a_drain_outlasts_the_coordinator() {
    let cluster = Cluster::start(Case::mlp(), NEVER);
    let (mut leaving, other) = (cluster.worker("leaving"), cluster.worker("other"));
    cluster.submit(&["epochs=1000000000".into()]);
    ["leaving", "other"]
        .iter()
        .for_each(|name| cluster.until_it_works(name));
    // So that the span which they share does not end.
    freeze(&other);
    let mut drain = cluster
        .case
        .croton("drain leaving --cluster state/cluster.json");
    Running::start(&mut drain).finish().ended(0, &[]);
    leaving.wait_for("finish its work and leave");
    signal(cluster.coordinator.pid(), Signal::KILL);
    leaving.finish().ended(0, &[]);
}

#[test]
fn a_second_interrupt_ends_the_wait_for_a_coordinator_that_is_gone() {
    let cluster = Cluster::start(Case::mlp(), NEVER);
    let _worker = cluster.worker("only");
    let submit = "submit job.toml --set epochs=1000000000 --wait --cluster state/cluster.json";
    let mut waiting = Running::start(&mut cluster.case.croton(submit));
    waiting.wait_for("epoch ");
    signal(cluster.coordinator.pid(), Signal::KILL);
    signal(waiting.pid(), Signal::INT);
    waiting.wait_for("interrupt again");
    signal(waiting.pid(), Signal::INT);
    waiting.finish().ended(130, &["`croton status` shows"]);
}

/// Returns once every one of its threads has stopped.
fn freeze(process: &Running) {
    signal(process.pid(), Signal::STOP);
    eventually("it has stopped", || {
        let mut threads = fs::read_dir(format!("/proc/{}/task", process.pid()))
            .unwrap()
            .flatten();
        let status = |thread: fs::DirEntry| fs::read_to_string(thread.path().join("status"));
        threads
            .all(|thread| status(thread).is_ok_and(|text| text.contains("State:\tT")))
            .then_some(())
    });
}

/// Forwards connections to `target` until `cut` is set, and then swallows what they carry.
fn relay(target: String, cut: Arc<AtomicBool>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let pipe = move |mut from: TcpStream, mut to: TcpStream| {
        let cut = cut.clone();
        to.set_nodelay(true).unwrap();
        thread::spawn(move || {
            let mut buffer = [0; 65536];
            while let Ok(count @ 1..) = from.read(&mut buffer) {
                if !cut.load(Relaxed) && to.write_all(&buffer[..count]).is_err() {
                    break;
                }
            }
            if !cut.load(Relaxed) {
                _ = to.shutdown(Shutdown::Both);
            }
        });
    };
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&target) else {
                return;
            };
            pipe(near.try_clone().unwrap(), far.try_clone().unwrap());
            pipe(far, near);
        }
    });
    address
}

#[test]
fn a_worker_that_is_cut_off_is_left_behind() {
    let (cluster, cut) = (
        Cluster::with_an_endless_mlp(2),
        Arc::new(AtomicBool::new(false)),
    );
    let address = relay(cluster.file.address.clone(), cut.clone());
    ClusterFile {
        address,
        credentials: cluster.file.credentials.clone(),
    }
    .write(&cluster.case.path("relayed.json"))
    .unwrap();
    let _workers = [
        cluster.worker_through("remote", "relayed.json"),
        cluster.worker("near"),
    ];
    cluster.until_it_works("remote");
    cut.store(true, Relaxed);
    cluster.until_it_is_gone("remote");
    cluster.assert_undisturbed();
}

/// Rows 1 to 5, with a first worker that is given the first batch and then does nothing.
fn with_a_stuck_first_worker() -> (Cluster, Running, Running) {
    let phase = "batch = 1\nwrite = { \"x.npy\" = \"x\" }\naccumulate = { n = \"count(x)\", total = \"sum(x)\" }";
    let case = Case::over(Array::vector(vec![1i64, 2, 3, 4, 5]), "", phase);
    // A wait for the disk could outlast the link to a frozen worker.
    let mut cluster =
        Cluster::with_options(case, &format!("--volatile --heartbeat-timeout {NEVER}"));
    let (first, second) = (cluster.worker("first"), cluster.worker("second"));
    freeze(&first);
    cluster.submit(&[]);
    cluster.until(|notice| matches!(notice, Notice::Progress(at) if at.batches == 4).then_some(()));
    (cluster, first, second)
}

fn assert_each_row_once_in_order(cluster: &mut Cluster) {
    let outcome = cluster.until(|notice| {
        if let Notice::Done(outcome) = notice {
            Some(outcome)
        } else {
            None
        }
    });
    let totals: Vec<_> = outcome
        .accumulators
        .into_iter()
        .map(|named| named.value)
        .collect();
    assert_eq!(totals, [Array::scalar(5i64), Array::scalar(15i64)]);
    assert_eq!(
        cluster
            .written
            .iter()
            .flat_map(Array::to_vec::<i64>)
            .collect::<Vec<_>>(),
        [1, 2, 3, 4, 5]
    );
}

#[test]
fn rows_stay_in_order_when_the_first_worker_is_slow() {
    let (mut cluster, first, _second) = with_a_stuck_first_worker();
    signal(first.pid(), Signal::CONT);
    assert_each_row_once_in_order(&mut cluster);
}

#[test]
fn a_worker_that_dies_before_its_reply_loses_no_row() {
    let (mut cluster, first, _second) = with_a_stuck_first_worker();
    drop(first);
    assert_each_row_once_in_order(&mut cluster);
}
