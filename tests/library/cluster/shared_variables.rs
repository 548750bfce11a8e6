//! Variables that a standing cluster's clients share.

use super::*;

#[test]
fn clients_share_variables_by_name() -> Result<()> {
    let cluster = Cluster::start(1);
    let (first, second) = (cluster.connect()?, cluster.connect()?);
    let named = |value: &[f64]| Shared::builder().name("w").build(value);
    let (mine, yours, private) = (named(&[1.0])?, named(&[7.0, 7.0])?, croton::shared(0.5)?);
    let grow = function(&[], &[&mine])
        .update(&mine, &mine + &private)
        .build()?;
    first.within(|| grow.run())?;
    assert_eq!(second.within(|| values(&yours)), [1.5]);
    yours.set_value([2.0, 3.0])?;
    assert_eq!(floats(&grow.run()?[0]), [2.0, 3.0]);
    assert_fails(
        second.within(|| Shared::builder().name("w").build(1)?.get_value()),
        ErrorKind::DType,
        &["`w`"],
    );

    assert_eq!(
        cluster.json("status")["shared"],
        json!([{"name": "w", "dtype": "float64", "shape": [2], "accumulator": null, "version": 3}])
    );
    cluster.refuses("set w [1] --if-version 2", "version 3");
    cluster.refuses("set w 1", "rank");
    cluster.refuses("get v", "no variable");
    cluster.json("set w [4,5,6] --if-version 3");
    cluster.json("get w --out w.npy");
    cluster.json("set copy w.npy");
    assert_eq!(cluster.json("get copy")["value"], json!([4.0, 5.0, 6.0]));
    first.close()?;
    assert_eq!(
        (values(&mine), values(&private), values(&yours)),
        (vec![4.0, 5.0, 6.0], vec![0.5], vec![4.0, 5.0, 6.0])
    );

    let x = input("x", DType::Float64, &[None]);
    let phase = Phase::new("p")
        .data(&x, [1.0, 2.0])
        .batch(1)
        .update(&yours, &yours + x.sum(..));
    let job = Job::builder([phase]).build()?;
    let digest = second.run(&job)?.digest().to_owned();
    assert_eq!(cluster.json("get w")["value"], json!([7.0, 8.0, 9.0]));
    assert_eq!(Session::default().run(&job)?.digest(), digest);
    Ok(())
}

#[test]
fn no_other_client_writes_what_a_running_job_owns() -> Result<()> {
    let mut cluster = Cluster::start(0);
    let (first, second) = (cluster.connect()?, cluster.connect()?);
    let named = || Shared::builder().name("w").build(1.0);
    let (mine, yours, x) = (named()?, named()?, input("x", DType::Float64, &[None]));
    let adding = |w: &Shared, term: f64| {
        Job::builder([Phase::new("p")
            .data(&x, [term])
            .batch(1)
            .update(w, w + x.sum(..))])
        .build()
    };
    assert_eq!(
        (
            first.within(|| values(&mine)),
            second.within(|| values(&yours))
        ),
        (vec![1.0], vec![1.0])
    );

    // With no worker, the job cannot end.
    let running = first.submit(&adding(&mine, 2.0)?)?;
    cluster.restart();
    let refused = |result| assert_fails(result, ErrorKind::Conflict, &["running job", "`w`"]);
    refused(yours.set_value(5.0));
    refused(
        function(&[], &[])
            .update(&yours, &yours * 2)
            .build()?
            .run()
            .map(drop),
    );
    refused(second.submit(&adding(&yours, 4.0)?).map(drop));
    cluster.refuses("set w 5", "running job");
    assert_eq!(values(&yours), [1.0]);
    let worker = cluster.worker(0);
    running.wait()?;
    assert_eq!(values(&yours), [3.0]);
    yours.set_value(5.0)?;

    // Cancelling a job frees them, and so does closing its session.
    drop(worker);
    let cancelled = first.submit(&adding(&mine, 6.0)?)?;
    cluster.json(&format!(
        "cancel {}",
        cluster.json("status")["jobs"][1]["id"].as_str().unwrap()
    ));
    assert_fails(cancelled.wait(), ErrorKind::Cancelled, &["cancelled"]);
    let left = second.submit(&adding(&yours, 7.0)?)?;
    cluster.refuses("set w 8", "running job");
    second.close()?;
    cluster.json("set w 8");
    let _worker = cluster.worker(1);
    left.wait()?;
    assert_eq!(
        (values(&yours), cluster.json("get w")["value"].clone()),
        (vec![12.0], json!(8.0))
    );
    Ok(())
}

#[test]
fn sixteen_clients_count_exactly_through_kills() {
    const CLIENTS: usize = 16;
    const CALLS: usize = 1000;
    let mut cluster = Cluster::start(2);
    let sessions = Vec::from_iter((0..CLIENTS).map(|_| cluster.connect().unwrap()));
    let kills = Kills::every(700);
    let client = |session: &Session| -> Result<Vec<i64>> {
        let _entered = session.enter();
        let (n, seen) = (
            Shared::builder().name("n").build(0)?,
            accumulator("sum").name("seen").build()?,
        );
        let x = input("x", DType::Int64, &[]);
        let next = function(&[&x], &[&n])
            .update(&n, &n + 1)
            .accumulate(&seen, &[&x]);
        // The coordinator computes the first, and a worker the second.
        let next = [
            next.clone().build()?,
            next.linker(croton::Linker::Auto).build()?,
        ];
        (0..CALLS)
            .map(|call| {
                next[call % 2].call([call])?[0]
                    .item()
                    .inspect(|_| kills.note_call())
            })
            .collect()
    };
    let mut old_values = BTreeSet::new();
    thread::scope(|scope| {
        let clients: Vec<_> = sessions
            .iter()
            .map(|session| scope.spawn(|| client(session)))
            .collect();
        while !clients.iter().all(|client| client.is_finished()) {
            if let Some(nth) = kills.due() {
                match nth % 3 {
                    2 => cluster.restart(),
                    nth => cluster.workers[nth] = cluster.worker(nth),
                }
                kills.note_kill();
            }
            thread::sleep(Duration::from_millis(5));
        }
        old_values.extend(
            clients
                .into_iter()
                .flat_map(|client| client.join().unwrap().unwrap()),
        );
    });
    assert!(kills.count() >= 15, "{} kills", kills.count());
    assert!(old_values.into_iter().eq(0..(CLIENTS * CALLS) as i64));
    cluster.restart();
    assert_eq!(cluster.json("get n")["value"], CLIENTS * CALLS);
    assert_eq!(
        cluster.json("get seen")["value"],
        CLIENTS * CALLS * (CALLS - 1) / 2
    );
}
