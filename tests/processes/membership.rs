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

use croton_graph::{
    Array,
    job::{self, JobFile},
    registry::Registry,
};
use croton_proto::{ClusterFile, Link, Notice, Outcome, Request, Submission, route::Route};
use tokio::runtime::Runtime;

use crate::harness::{Case, PATIENCE, Running, Signal, eventually, signal, undisturbed};

struct Cluster {
    runtime: Runtime,
    link: Link<Request, Notice>,
    written: Vec<Array>,
    file: ClusterFile,
    _coordinator: Running,
    case: Case,
}

impl Cluster {
    fn submit(case: Case, overrides: &[String], workers: usize) -> Self {
        let options =
            "coordinator --state state --data-root . --heartbeat-timeout 2 --commit-interval 0.03";
        let coordinator = Running::start(&mut case.croton(options));
        let file =
            eventually("it listens", || ClusterFile::read(&case.path("state/cluster.json")).ok());
        let text = fs::read_to_string(case.path("job.toml")).unwrap();
        let files = croton_data::Files::new(case.path(""));
        let compiled = job::compile(
            &JobFile { name: "job.toml", text: &text, overrides },
            &Registry::standard(),
            &files,
        )
        .unwrap();
        let runtime = Runtime::new().unwrap();
        let link =
            runtime.block_on(Route::File(case.path("state/cluster.json")).as_client()).unwrap();
        link.outbox
            .post(Request::Submit(Submission {
                id: compiled.identity,
                job: Arc::new(compiled.job),
                workers,
                stages: None,
            }))
            .unwrap();
        Self { runtime, link, written: Vec::new(), file, _coordinator: coordinator, case }
    }

    fn long_mlp(workers: usize) -> Self {
        Self::submit(Case::mlp(), &["epochs=150".into()], workers)
    }

    fn worker(&self, name: &str) -> Running {
        self.worker_through(name, "state/cluster.json")
    }

    fn worker_through(&self, name: &str, cluster_file: &str) -> Running {
        Running::start(
            &mut self
                .case
                .croton(&format!("worker --cluster {cluster_file} --name {name} --threads 1")),
        )
    }

    fn until<T>(&mut self, mut wanted: impl FnMut(Notice) -> Option<T>) -> T {
        let listen = async {
            loop {
                let notice = self.link.inbox.recv().await.expect("the coordinator left");
                match &notice {
                    Notice::Failed(error) => panic!("{error}"),
                    Notice::Rows(rows) => self.written.extend(rows.written.iter().cloned()),
                    _ => {}
                }
                let is_last = matches!(notice, Notice::Done(_));
                if let Some(found) = wanted(notice) {
                    return found;
                }
                assert!(!is_last, "the job ended first");
            }
        };
        self.runtime
            .block_on(async { tokio::time::timeout(PATIENCE, listen).await })
            .expect("it hangs")
    }

    fn until_told(&mut self, text: &str) {
        self.until(|notice| {
            matches!(notice, Notice::Message(message) if message.contains(text)).then_some(())
        });
    }

    fn until_a_pass(&mut self) {
        self.until(|notice| matches!(notice, Notice::Pass(_)).then_some(()));
    }

    fn outcome(&mut self) -> Outcome {
        self.until(|notice| if let Notice::Done(outcome) = notice { Some(outcome) } else { None })
    }

    /// The sum of all logits depends on every bit of every weight.
    fn assert_undisturbed(&mut self) -> Outcome {
        let outcome = self.outcome();
        for name in ["test.total", "train.loss"] {
            let value = &outcome.accumulators.iter().find(|own| own.name == name).unwrap().value;
            assert_eq!(undisturbed()["accumulators"][name], value.elements::<f64>()[0]);
        }
        assert_eq!(undisturbed()["steps"], outcome.steps);
        outcome
    }
}

#[test]
fn a_job_waits_for_workers_and_uses_those_that_join() {
    let mut cluster = Cluster::long_mlp(0);
    cluster.until_told("there is no worker");
    let first = cluster.worker("first");
    cluster.until_a_pass();
    signal(first.pid(), Signal::TERM);
    first.finish().ended(0, &[]);
    cluster.until_told("there is no worker");

    let _others = [cluster.worker("second"), cluster.worker("third")];
    let outcome = cluster.assert_undisturbed();
    assert_eq!(
        (outcome.recoveries, outcome.workers.iter().filter(|worker| worker.rows > 0).count()),
        (0, 3)
    );
}

#[test]
fn a_worker_that_is_frozen_replaced_and_thawed_changes_nothing() {
    let mut cluster = Cluster::long_mlp(2);
    let (sleeper, _other) = (cluster.worker("sleeper"), cluster.worker("other"));
    cluster.until_a_pass();
    signal(sleeper.pid(), Signal::STOP);
    cluster.until(|notice| (notice == Notice::Silent("sleeper".into())).then_some(()));
    let _replacement = cluster.worker("replacement");
    cluster.until_a_pass();
    signal(sleeper.pid(), Signal::CONT);
    cluster.assert_undisturbed();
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
            let Ok(far) = TcpStream::connect(&target) else { return };
            pipe(near.try_clone().unwrap(), far.try_clone().unwrap());
            pipe(far, near);
        }
    });
    address
}

#[test]
fn a_worker_that_is_cut_off_is_left_behind() {
    let (mut cluster, cut) = (Cluster::long_mlp(2), Arc::new(AtomicBool::new(false)));
    let address = relay(cluster.file.address.clone(), cut.clone());
    ClusterFile { address, credentials: cluster.file.credentials.clone() }
        .write(&cluster.case.path("relayed.json"))
        .unwrap();
    let _workers = [cluster.worker_through("remote", "relayed.json"), cluster.worker("near")];
    cluster.until_a_pass();
    cut.store(true, Relaxed);
    cluster.until(|notice| (notice == Notice::Silent("remote".into())).then_some(()));
    cluster.assert_undisturbed();
}

/// Rows 1 to 5, with a first worker that is given the first batch and then does nothing.
fn with_a_stuck_first_worker() -> (Cluster, Running, Running) {
    let phase = "batch = 1\nwrite = { \"x.npy\" = \"x\" }\naccumulate = { n = \"count(x)\", total = \"sum(x)\" }";
    let cluster =
        Cluster::submit(Case::over(Array::vector(vec![1i64, 2, 3, 4, 5]), "", phase), &[], 2);
    let mut first = cluster.worker("first");
    first.wait_for("joined");
    signal(first.pid(), Signal::STOP);
    let second = cluster.worker("second");
    let mut cluster = cluster;
    cluster.until(|notice| matches!(notice, Notice::Progress(at) if at.batches >= 4).then_some(()));
    (cluster, first, second)
}

fn assert_each_row_once_in_order(cluster: &mut Cluster) {
    let totals: Vec<_> = cluster.outcome().accumulators.into_iter().map(|own| own.value).collect();
    assert_eq!(totals, [Array::scalar(5i64), Array::scalar(15i64)]);
    assert_eq!(
        cluster.written.iter().flat_map(Array::to_vec::<i64>).collect::<Vec<_>>(),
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
