//! What the simulator's coordinator never does: calls, strangers and floods.

use super::*;

fn core() -> Core {
    let mut core = Core::default();
    connect(&mut core);
    core
}

fn connect(core: &mut Core) {
    handle(core, Event::Connected(Hello::default()));
}

fn handle(core: &mut Core, event: Event) -> Vec<Effect> {
    core.handle(Time::ZERO, event);
    core.take_effects()
}

fn call(id: u64) -> Event {
    let (starts_over, forget, function, definition, values, arguments) = Default::default();
    let call = WorkerCall {
        id,
        starts_over,
        forget,
        function,
        definition,
        values,
        arguments,
    };
    Event::Command(Command::Call(call))
}

fn returned(id: u64) -> Event {
    Event::Done(Done::Returned(Returned {
        id,
        outputs: Ok(Vec::new()),
    }))
}

fn next_call(core: &mut Core) -> Option<u64> {
    match core.next(Time::ZERO, false) {
        Next::Work(Work::Call(call)) => Some(call.id),
        _ => None,
    }
}

#[test]
fn a_call_counts_only_on_the_link_that_it_came_on() {
    let mut core = core();
    handle(&mut core, call(1));
    handle(&mut core, call(2));
    assert_eq!(
        [next_call(&mut core), next_call(&mut core)],
        [Some(1), None]
    );
    handle(&mut core, Event::Disconnected);
    connect(&mut core);
    handle(&mut core, call(3));
    assert!(handle(&mut core, returned(1)).is_empty());
    assert_eq!(next_call(&mut core), Some(3));
    let effects = handle(&mut core, returned(3));
    assert!(matches!(
        effects[..],
        [Effect::Report(Report::Returned(Returned { id: 3, .. }))]
    ));
}

#[test]
fn a_coordinator_with_an_earlier_fence_is_a_stranger() {
    let welcome = |term| {
        let fence = Fence {
            term,
            generation: 0,
        };
        Event::Command(Command::Welcome(Welcome {
            worker: 0,
            fence,
            pulse_seconds: 1.0,
        }))
    };
    let mut core = core();
    assert!(matches!(
        handle(&mut core, welcome(2))[..],
        [Effect::Joined(_)]
    ));
    handle(&mut core, Event::Disconnected);
    connect(&mut core);
    assert!(matches!(
        handle(&mut core, welcome(1))[..],
        [Effect::Part(Parting::Stranger)]
    ));
}

#[test]
fn a_drained_worker_leaves_even_if_its_coordinator_is_lost() {
    let mut core = core();
    handle(&mut core, Event::Command(Command::Drain));
    assert!(matches!(
        handle(&mut core, Event::Disconnected)[..],
        [Effect::Part(Parting::ForGood)]
    ));
}

#[test]
fn the_queue_of_tasks_is_bounded() {
    let mut core = core();
    assert!((0..MOST_TASKS).all(|_| handle(&mut core, call(0)).is_empty()));
    assert!(matches!(
        handle(&mut core, call(0))[..],
        [Effect::Part(Parting::Lost)]
    ));
    assert_eq!(next_call(&mut core), None);
}
