//! Estimates when a run will end, by playing a copy of its queue forward with the expected durations.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use petgraph::graph::NodeIndex;
use petgraph::visit::{Dfs, Reversed, Walker};

use super::pace::Pace;
use super::{Schedule, demand};
use crate::cache::PlannedTrial;
use crate::cache::durations::expected_durations;
use crate::gateway::Budget;
use crate::plan::Plan;
use crate::run::admission::Admission;
use crate::run::cell_id::CellId;
use crate::run::queue::{Queue, TrialState};
use crate::sandbox::{Machine, Owner, Settings};
use crate::store::Store;

/// How long `plan` waits for a daemon to say how large its machine is.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(3);
/// A running trial is expected to need at least this share of the time that it has taken so far.
const LEAST_SHARE_LEFT: f64 = 0.1;

/// Returns how long a run of `trials` should take, or `None` if an agent has no earlier trials. `costs` holds each
/// trial's expected cost.
pub async fn expected_duration_sec(
    plan: &Plan,
    trials: &[PlannedTrial<'_>],
    costs: &[Option<f64>],
    n_concurrent: Option<u32>,
    store: &Store,
) -> Option<f64> {
    let expected = expected_durations(trials, store);
    if expected.iter().flatten().any(|expected| !expected.is_measured) {
        return None;
    }
    let is_affordable = Admission::new(Arc::new(Budget::new(plan.budget_usd)), costs.to_vec()).covers(trials);
    let mut schedule = Schedule::new(plan, trials, expected, n_concurrent, is_affordable);
    let in_sandboxes: Vec<_> = (0..trials.len())
        .filter(|index| schedule.expected[*index].is_some() && trials[*index].spec.uses_sandbox())
        .collect();
    // A machine's size makes no difference unless a task asks for some of it, so no daemon is contacted otherwise.
    if in_sandboxes.iter().map(|index| demand(trials[*index].spec)).any(|asked| asked.cpus > 0.0 || asked.memory_mb > 0)
    {
        let mut machines = HashMap::new();
        for index in in_sandboxes {
            let settings = &trials[index].spec.sandbox;
            if !machines.contains_key(settings) {
                machines.insert(settings, machine_of(settings).await);
            }
            if let Some(machine) = &machines[settings] {
                schedule.place(index, &trials[index], machine);
            }
        }
    }
    schedule.seconds_left(plan, &HashMap::new())
}

async fn machine_of(settings: &Settings) -> Option<Machine> {
    if matches!(settings, Settings::Remote(_)) {
        return None;
    }
    let backend = settings.backend(&Owner::default());
    if backend.machine().is_none() {
        tokio::time::timeout(DAEMON_TIMEOUT, backend.check()).await.ok()?.ok()?;
    }
    backend.machine()
}

impl Schedule {
    /// Returns the time until the last trial ends, or `None` if some trial's duration cannot be predicted yet.
    /// `elapsed` holds the seconds for which each running trial has run.
    pub fn seconds_left(&self, plan: &Plan, elapsed: &HashMap<usize, f64>) -> Option<f64> {
        let pace = self.pace_with_overdue(elapsed);
        let seconds = |trial: usize| match self.expected[trial] {
            Some(expected) => pace.seconds(self.queue.cell_of(trial), expected),
            None => Some(0.0),
        };
        let mut simulation = Simulation::new(self);
        for trial in 0..self.expected.len() {
            match self.queue.state(trial) {
                TrialState::Ended => continue,
                TrialState::Pending if self.expected[trial].is_none() => continue,
                TrialState::Pending => simulation.pending.entry(simulation.cell_id(trial)).or_default().push(trial),
                TrialState::Running { .. } => match elapsed.get(&trial) {
                    Some(elapsed) => {
                        simulation.end_in(trial, (seconds(trial)? - elapsed).max(elapsed * LEAST_SHARE_LEFT))
                    }
                    // The trial is being scored.
                    None => simulation.end_in(trial, 0.0),
                },
                TrialState::AwaitingLock | TrialState::BackingOff => {
                    simulation.queue.set_state(trial, TrialState::Queued)
                }
                TrialState::Queued | TrialState::AwaitingBudget => {}
            }
            *simulation.trials_left.entry(simulation.cell_id(trial).0).or_default() += 1;
        }
        simulation.queue.requeue_awaiting_budget();
        simulation.run(plan, seconds)
    }

    /// Returns the pace with each overdue trial counted as if it ended now. The trials that have ended are otherwise
    /// too hopeful a sample, since the quick ones end first.
    fn pace_with_overdue(&self, elapsed: &HashMap<usize, f64>) -> Pace {
        let mut pace = self.pace.clone();
        for (trial, elapsed) in elapsed {
            let cell = self.queue.cell_of(*trial);
            if let Some(expected) = self.expected[*trial]
                && self.pace.seconds(cell, expected).is_some_and(|seconds| *elapsed > seconds)
            {
                pace.observe(cell, expected, *elapsed);
            }
        }
        pace
    }
}

struct Simulation<'a> {
    schedule: &'a Schedule,
    queue: Queue,
    /// The id of each of the queue's cells, by its index.
    cell_ids: Vec<CellId>,
    now: Duration,
    /// The running trials, with the one that ends first on top.
    ends: BinaryHeap<Reverse<(Duration, usize)>>,
    /// The trials of each cell whose step has not started.
    pending: BTreeMap<CellId, Vec<usize>>,
    /// How many trials each step has left. A step that has none left has no entry.
    trials_left: HashMap<NodeIndex, usize>,
}

impl<'a> Simulation<'a> {
    fn new(schedule: &'a Schedule) -> Self {
        let mut cell_ids: Vec<_> = schedule.cells.keys().copied().collect();
        cell_ids.sort_by_key(|id| schedule.cells[id]);
        Self {
            schedule,
            queue: schedule.queue.without_claims(),
            cell_ids,
            now: Duration::ZERO,
            ends: BinaryHeap::new(),
            pending: BTreeMap::new(),
            trials_left: HashMap::new(),
        }
    }

    fn cell_id(&self, trial: usize) -> CellId {
        self.cell_ids[self.queue.cell_of(trial)]
    }

    fn end_in(&mut self, trial: usize, seconds: f64) {
        let duration = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        self.ends.push(Reverse((self.now.saturating_add(duration), trial)));
    }

    /// Queues the trials of each step that no longer waits for other trials. Steps without trials take no time.
    fn start_ready_steps(&mut self, plan: &Plan) {
        let graph = Reversed(&plan.graph);
        let trials_left = &self.trials_left;
        let is_ready = |step| Dfs::new(graph, step).iter(graph).skip(1).all(|need| !trials_left.contains_key(&need));
        for (cell, mut trials) in self.pending.extract_if(.., |(step, _), _| is_ready(*step)) {
            self.schedule.sort(cell, &mut trials);
            for trial in trials {
                self.queue.set_state(trial, TrialState::Queued);
            }
        }
    }

    fn run(mut self, plan: &Plan, seconds: impl Fn(usize) -> Option<f64>) -> Option<f64> {
        self.start_ready_steps(plan);
        loop {
            while let Some(trial) = self.queue.start_next() {
                self.end_in(trial, seconds(trial)?);
            }
            let Some(Reverse((now, trial))) = self.ends.pop() else { return Some(self.now.as_secs_f64()) };
            self.now = now;
            self.queue.set_state(trial, TrialState::Ended);
            let (step, _) = self.cell_id(trial);
            let left = self.trials_left.get_mut(&step).expect("a running trial is counted");
            *left -= 1;
            if *left == 0 {
                self.trials_left.remove(&step);
                self.start_ready_steps(plan);
            }
        }
    }
}
