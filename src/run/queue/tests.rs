//! Examples of the queue's order and pace, and properties that hold for any limits and any order of events.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::{collection, option};

use super::*;

fn limit(name: &str, concurrency: Option<u32>) -> Limit<'_> {
    Limit { name, concurrency }
}

fn push(queue: &mut Queue, cell: usize) -> usize {
    let trial = queue.add_trial(cell);
    queue.set_state(trial, TrialState::Queued);
    trial
}

fn start_all(queue: &mut Queue) -> Vec<usize> {
    std::iter::from_fn(|| queue.start_next()).collect()
}

#[test]
fn cells_alternate_and_a_full_agent_holds_up_no_other() {
    let mut queue = Queue::new(None);
    let slow_cell = queue.add_cell(limit("box", Some(5)), limit("slow", Some(2)));
    let fast_cell = queue.add_cell(limit("box", Some(5)), limit("fast", None));
    let slow = [(); 4].map(|()| push(&mut queue, slow_cell));
    let fast = [(); 5].map(|()| push(&mut queue, fast_cell));
    assert_eq!(start_all(&mut queue), [slow[0], fast[0], slow[1], fast[1], fast[2]]);
    queue.set_state(fast[0], TrialState::Ended);
    assert_eq!(start_all(&mut queue), [fast[3]]);
    queue.set_state(slow[0], TrialState::Ended);
    assert_eq!(start_all(&mut queue), [slow[2]]);
    assert_eq!(queue.drain(), [fast[4], slow[3]]);
}

#[test]
fn a_burst_of_rate_limits_halves_the_pace_once_and_the_pace_recovers() {
    let mut queue = Queue::new(Some(4));
    let cell = queue.add_cell(limit("box", None), limit("agent", None));
    for _ in 0..20 {
        push(&mut queue, cell);
    }
    assert_eq!(start_all(&mut queue).len(), 4);
    let mut end = |trial, was_throttled| {
        let change = queue.adjust_pace(trial, was_throttled);
        queue.set_state(trial, TrialState::Ended);
        (change, start_all(&mut queue).len())
    };
    assert_eq!(end(0, true), (PaceChange::CutTo(2), 0));
    assert_eq!([1, 2, 3].map(|trial| end(trial, true).1), [0, 1, 1]);
    assert_eq!(end(4, false), (PaceChange::Unchanged, 2));
    assert_eq!(end(5, false), (PaceChange::Restored, 2));
}

#[test]
fn n_concurrent_replaces_the_limit_of_each_sandbox_and_caps_their_sum() {
    let mut queue = Queue::new(Some(6));
    let cells =
        [queue.add_cell(limit("a", Some(1)), limit("x", None)), queue.add_cell(limit("b", None), limit("x", None))];
    for trial in 0..20 {
        push(&mut queue, cells[trial % 2]);
    }
    assert_eq!(start_all(&mut queue), [0, 1, 2, 3, 4, 5]);
}

const MACHINE: Machine = Machine { address: None, cpus: 4.0, memory_mb: 8000 };

/// Queues a trial that asks [`MACHINE`] for these CPUs and megabytes.
fn push_asking(queue: &mut Queue, cell: usize, (cpus, memory_mb): (f64, u64), overcommit: f64) -> usize {
    let trial = queue.add_trial(cell);
    queue.place(trial, &MACHINE, Demand { cpus, memory_mb }, overcommit);
    queue.set_state(trial, TrialState::Queued);
    trial
}

#[test]
fn the_scarcer_of_cpus_and_memory_decides_how_many_trials_share_a_machine() {
    for (asked, overcommit, at_once) in [
        ((1.0, 1000), 1.0, 4),
        ((0.1, 3000), 1.0, 2),
        ((0.4, 0), 1.0, 10),
        ((0.0, 0), 1.0, 20),
        ((64.0, 0), 1.0, 1),
        ((0.0, 8000), 1.0, 1),
        ((1.0, 1000), 3.0, 12),
        ((64.0, 0), 3.0, 3),
    ] {
        let mut queue = Queue::new(Some(20));
        let cell = queue.add_cell(limit("box", None), limit("agent", None));
        for _ in 0..30 {
            push_asking(&mut queue, cell, asked, overcommit);
        }
        assert_eq!(start_all(&mut queue).len(), at_once, "{asked:?}, {overcommit}");
        assert_eq!(queue.waiting_for_machine().is_some(), at_once < 20, "{asked:?}, {overcommit}");
    }
}

#[test]
fn a_trial_that_needs_the_whole_machine_is_not_overtaken_and_holds_up_no_other_machine() {
    let mut queue = Queue::new(None);
    let [small, large, remote] = ["a", "b", "c"].map(|name| queue.add_cell(limit(name, None), limit("agent", None)));
    let unstated = [(); 3].map(|()| push_asking(&mut queue, small, (0.0, 0), 1.0));
    let whole = push_asking(&mut queue, large, (8.0, 0), 1.0);
    let elsewhere = [(); 2].map(|()| push(&mut queue, remote));
    assert_eq!(start_all(&mut queue), [unstated[0], elsewhere[0], elsewhere[1]]);
    queue.set_state(unstated[0], TrialState::Ended);
    assert_eq!(start_all(&mut queue), [whole]);
    assert!(queue.is_machine_taken_whole(unstated[1]));
    queue.set_state(whole, TrialState::Ended);
    assert_eq!(start_all(&mut queue), [unstated[1], unstated[2]]);
}

#[test]
fn a_machine_is_not_held_for_a_trial_that_has_left_the_queue() {
    let mut queue = Queue::new(None);
    let [small, large] = ["a", "b"].map(|name| queue.add_cell(limit(name, None), limit("agent", None)));
    let trials = [(); 2].map(|()| push_asking(&mut queue, small, (1.0, 0), 1.0));
    let whole = push_asking(&mut queue, large, (4.0, 0), 1.0);
    assert_eq!(start_all(&mut queue), [trials[0]]);
    assert_eq!(queue.upcoming(5), [whole, trials[1]]);
    assert_eq!(queue.take_queued(large, |_| true), [whole]);
    assert_eq!(start_all(&mut queue), [trials[1]]);
}

#[test]
fn a_claim_and_a_trial_wait_for_each_other() {
    let mut queue = Queue::new(None);
    let cell = queue.add_cell(limit("box", None), limit("agent", None));
    let trial = push_asking(&mut queue, cell, (3.0, 0), 1.0);
    let demand = Demand { cpus: 2.0, memory_mb: 0 };
    let claim = queue.claim(&MACHINE, demand, 1.0).unwrap();
    assert!(start_all(&mut queue).is_empty());
    assert_eq!(start_all(&mut queue.without_claims()), [trial]);
    queue.release_claim(claim);
    assert_eq!(start_all(&mut queue), [trial]);
    assert!(queue.claim(&MACHINE, demand, 1.0).is_none());
}

#[test]
fn a_retry_goes_ahead_of_its_cells_other_trials() {
    let mut queue = Queue::new(Some(1));
    let cell = queue.add_cell(limit("box", None), limit("agent", None));
    let [retried, second, third] = [(); 3].map(|()| push(&mut queue, cell));
    assert_eq!(start_all(&mut queue), [retried]);
    queue.set_state(retried, TrialState::BackingOff);
    queue.requeue_first(retried);
    assert_eq!(queue.upcoming(3), [retried, second, third]);
}

#[derive(Clone, Debug)]
struct Limits {
    n_concurrent: Option<u32>,
    sandboxes: [Option<u32>; 2],
    agents: [Option<u32>; 3],
    /// The sandbox and the agent of each cell.
    cells: Vec<(usize, usize)>,
}

#[derive(Clone, Debug)]
enum Action {
    Push { cell: Index },
    Start,
    Stop { trial: Index, next: TrialState, was_throttled: bool },
    Wake { trial: Index },
    FreeBudget,
}

fn limits() -> impl Strategy<Value = Limits> {
    let limit = || option::of(1..6u32);
    let cells = collection::vec((0..2usize, 0..3usize), 1..7);
    (limit(), [limit(), limit()], [limit(), limit(), limit()], cells)
        .prop_map(|(n_concurrent, sandboxes, agents, cells)| Limits { n_concurrent, sandboxes, agents, cells })
}

/// Generates pushes, starts and ends. With `setbacks`, trials are also throttled and sent back to wait.
fn actions(setbacks: bool) -> impl Strategy<Value = Vec<Action>> {
    let mut next_states = vec![TrialState::Ended];
    if setbacks {
        next_states.extend([TrialState::AwaitingBudget, TrialState::AwaitingLock, TrialState::BackingOff]);
    }
    let stop = (any::<Index>(), proptest::sample::select(next_states), any::<bool>())
        .prop_map(move |(trial, next, throttled)| Action::Stop { trial, next, was_throttled: setbacks && throttled });
    let action = prop_oneof![
        4 => any::<Index>().prop_map(|cell| Action::Push { cell }),
        4 => Just(Action::Start),
        2 => stop,
        1 => any::<Index>().prop_map(|trial| Action::Wake { trial }),
        1 => Just(Action::FreeBudget),
    ];
    collection::vec(action, 0..150)
}

/// Drives a queue, and keeps separate books against which each of the queue's choices is checked.
struct Simulation {
    limits: Limits,
    queue: Queue,
    cell_of: Vec<usize>,
    /// How many times each trial was queued, and how many times it was started.
    times_queued: Vec<usize>,
    times_started: Vec<usize>,
    /// Each of these lists is in the order of arrival.
    queued: Vec<usize>,
    running: Vec<usize>,
    sleeping: Vec<usize>,
    awaiting_budget: Vec<usize>,
    /// The books do not follow an agent's pace, so after a rate limit they only give an upper bound on free slots.
    was_throttled: bool,
    /// For each cell: the cells that have started a trial while this one had room and waited.
    overtaken_by: Vec<Vec<usize>>,
}

impl Simulation {
    fn new(limits: Limits) -> Self {
        let mut queue = Queue::new(limits.n_concurrent);
        for &(sandbox, agent) in &limits.cells {
            queue.add_cell(
                limit(&sandbox.to_string(), limits.sandboxes[sandbox]),
                limit(&agent.to_string(), limits.agents[agent]),
            );
        }
        Self {
            overtaken_by: vec![Vec::new(); limits.cells.len()],
            limits,
            queue,
            cell_of: Vec::new(),
            times_queued: Vec::new(),
            times_started: Vec::new(),
            queued: Vec::new(),
            running: Vec::new(),
            sleeping: Vec::new(),
            awaiting_budget: Vec::new(),
            was_throttled: false,
        }
    }

    fn has_room(&self, cell: usize) -> bool {
        let Limits { n_concurrent, sandboxes, agents, cells } = &self.limits;
        let (sandbox, agent) = cells[cell];
        let running = || self.running.iter().map(|trial| cells[self.cell_of[*trial]]);
        let in_sandbox = running().filter(|other| other.0 == sandbox).count() as u32;
        let of_agent = running().filter(|other| other.1 == agent).count() as u32;
        (self.running.len() as u32) < n_concurrent.unwrap_or(u32::MAX)
            && in_sandbox < n_concurrent.or(sandboxes[sandbox]).unwrap_or(DEFAULT_CONCURRENCY)
            && of_agent < agents[agent].unwrap_or(u32::MAX)
    }

    fn first_queued(&self, cell: usize) -> Option<usize> {
        self.queued.iter().copied().find(|trial| self.cell_of[*trial] == cell)
    }

    fn note_queued(&mut self, trial: usize) {
        self.queued.push(trial);
        self.times_queued[trial] += 1;
    }

    fn apply(&mut self, action: Action) {
        match action {
            Action::Push { cell } => {
                let cell = cell.index(self.limits.cells.len());
                let trial = push(&mut self.queue, cell);
                self.cell_of.push(cell);
                self.times_queued.push(0);
                self.times_started.push(0);
                self.note_queued(trial);
            }
            Action::Start => self.start(),
            Action::Stop { trial, next, was_throttled } if !self.running.is_empty() => {
                self.stop(trial.index(self.running.len()), next, was_throttled);
            }
            Action::Wake { trial } if !self.sleeping.is_empty() => self.wake(trial.index(self.sleeping.len())),
            Action::Stop { .. } | Action::Wake { .. } => {}
            Action::FreeBudget => {
                self.queue.requeue_awaiting_budget();
                let returned = self.awaiting_budget.len();
                for trial in std::mem::take(&mut self.awaiting_budget) {
                    self.note_queued(trial);
                }
                self.queued.rotate_right(returned);
            }
        }
        self.check_views();
    }

    fn start(&mut self) {
        let cells = 0..self.limits.cells.len();
        let eligible: Vec<_> =
            cells.filter(|cell| self.first_queued(*cell).is_some() && self.has_room(*cell)).collect();
        let Some(trial) = self.queue.start_next() else {
            // A throttle may keep slots empty, but never all of them.
            let may_be_idle = self.was_throttled && !self.running.is_empty();
            assert!(eligible.is_empty() || may_be_idle, "a slot is idle while a trial waits for it");
            return;
        };
        let cell = self.cell_of[trial];
        assert!(self.has_room(cell), "a limit is exceeded");
        assert_eq!(self.first_queued(cell), Some(trial), "a cell's trials start out of order");
        if !self.was_throttled {
            for other in eligible.into_iter().filter(|other| *other != cell) {
                assert!(!self.overtaken_by[other].contains(&cell), "cell {cell} starves cell {other}");
                self.overtaken_by[other].push(cell);
            }
        }
        self.overtaken_by[cell].clear();
        self.queued.retain(|other| *other != trial);
        self.running.push(trial);
        self.times_started[trial] += 1;
    }

    fn stop(&mut self, position: usize, next: TrialState, was_throttled: bool) {
        let trial = self.running.remove(position);
        self.was_throttled |= was_throttled;
        self.queue.adjust_pace(trial, was_throttled);
        self.queue.set_state(trial, next);
        match next {
            TrialState::AwaitingBudget => self.awaiting_budget.push(trial),
            TrialState::AwaitingLock | TrialState::BackingOff => self.sleeping.push(trial),
            _ => {}
        }
    }

    fn wake(&mut self, position: usize) {
        let trial = self.sleeping.remove(position);
        self.queue.set_state(trial, TrialState::Queued);
        self.note_queued(trial);
    }

    /// Checks that the queue's lists and counts agree with the states of its trials.
    fn check_views(&self) {
        let Queue { trials, cells, pools, rotation, awaiting_budget, .. } = &self.queue;
        let mut running = vec![0; pools.len()];
        for (index, trial) in trials.iter().enumerate() {
            assert_eq!(cells[trial.cell].queued.contains(&index), trial.state == TrialState::Queued);
            assert_eq!(awaiting_budget.contains(&index), trial.state == TrialState::AwaitingBudget);
            if matches!(trial.state, TrialState::Running { .. }) {
                for pool in cells[trial.cell].pools() {
                    running[pool] += 1;
                }
            }
        }
        assert_eq!(pools.iter().map(|pool| pool.running).collect::<Vec<_>>(), running);
        for (index, cell) in cells.iter().enumerate() {
            assert_eq!(rotation.iter().filter(|other| **other == index).count(), usize::from(!cell.queued.is_empty()));
        }
    }

    /// Applies the actions, and then lets every remaining trial run to its end.
    fn run(limits: Limits, actions: Vec<Action>) -> Self {
        let mut simulation = Self::new(limits);
        for action in actions {
            simulation.apply(action);
        }
        simulation.apply(Action::FreeBudget);
        while !simulation.sleeping.is_empty() {
            simulation.wake(0);
        }
        loop {
            simulation.apply(Action::Start);
            if simulation.running.is_empty() {
                return simulation;
            }
            simulation.stop(0, TrialState::Ended, false);
        }
    }

    fn has_ended(&self) -> bool {
        self.queue.trials.iter().all(|trial| trial.state == TrialState::Ended)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_limit_is_exceeded_no_cell_starves_and_each_trial_starts_once(limits in limits(), actions in actions(false)) {
        let simulation = Simulation::run(limits, actions);
        prop_assert!(simulation.has_ended());
        prop_assert!(simulation.times_started.iter().all(|times| *times == 1));
    }

    #[test]
    fn waits_and_rate_limits_lose_no_trial_and_leak_no_slot(limits in limits(), actions in actions(true)) {
        let simulation = Simulation::run(limits, actions);
        prop_assert!(simulation.has_ended());
        prop_assert!(simulation.queue.pools.iter().all(|pool| pool.running == 0));
        prop_assert_eq!(simulation.times_started, simulation.times_queued);
    }

    #[test]
    fn no_machine_is_overloaded_and_every_trial_gets_to_run(
        asked in collection::vec((0..3usize, 0..2usize, 0..6u32, 0..10u64), 0..40),
        endings in collection::vec((any::<Index>(), any::<bool>()), 40),
    ) {
        let machines = [MACHINE, Machine { address: Some("other".into()), ..MACHINE }];
        let mut queue = Queue::new(Some(5));
        for (sandbox, agent, concurrency) in [("a", "x", Some(2)), ("b", "x", Some(2)), ("b", "y", None)] {
            queue.add_cell(limit(sandbox, None), limit(agent, concurrency));
        }
        for &(cell, machine, cpus, gigabytes) in &asked {
            let trial = queue.add_trial(cell);
            queue.place(trial, &machines[machine], Demand { cpus: cpus.into(), memory_mb: gigabytes * 1000 }, 1.0);
            queue.set_state(trial, TrialState::Queued);
        }
        let mut endings = endings.into_iter();
        let mut running = start_all(&mut queue);
        while !running.is_empty() {
            for machine in 0..2 {
                let sharers: Vec<_> = running.iter().map(|trial| asked[*trial]).filter(|one| one.1 == machine).collect();
                let fits = sharers.iter().map(|one| one.2).sum::<u32>() <= 4
                    && sharers.iter().map(|one| one.3).sum::<u64>() <= 8
                    && sharers.iter().all(|one| one.2 < 4 && one.3 < 8);
                prop_assert!(fits || sharers.len() == 1, "{:?}", sharers);
            }
            match endings.next().map(|(position, is_retried)| (position.index(running.len()), is_retried)) {
                Some((position, true)) => queue.requeue_first(running.remove(position)),
                Some((position, false)) => queue.set_state(running.remove(position), TrialState::Ended),
                None => queue.set_state(running.remove(0), TrialState::Ended),
            }
            running.extend(start_all(&mut queue));
        }
        prop_assert!(queue.trials.iter().all(|trial| trial.state == TrialState::Ended));
    }

    #[test]
    fn draining_removes_exactly_the_queued_trials(limits in limits(), actions in actions(true)) {
        let mut simulation = Simulation::new(limits);
        for action in actions {
            simulation.apply(action);
        }
        let mut drained = simulation.queue.drain();
        simulation.check_views();
        drained.sort();
        simulation.queued.sort();
        prop_assert_eq!(drained, simulation.queued);
        prop_assert_eq!(simulation.queue.start_next(), None);
    }
}
