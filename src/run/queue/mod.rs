//! Holds the state of every trial, and decides which trial starts next.
//!
//! The queue does no I/O, and knows cells and trials only by their indices.

mod claims;
mod machine;
mod pool;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};

use crate::plan::DEFAULT_CONCURRENCY;
use crate::sandbox::Machine;
pub use machine::{Claim, Demand};
use machine::{MachinePool, Resources};
pub use pool::PaceChange;
use pool::Pool;

/// Where a trial stands in the scheduler. Every trial is in exactly one of these states.
///
/// ```text
/// Pending --> Queued --> Running --> Ended
///               ^           |
///               +-----------+  through AwaitingBudget, AwaitingLock or BackingOff
/// ```
///
/// A trial that is cached, skipped or cancelled goes from `Pending` straight to `Ended`. The queue's lists and the
/// pools' counts are views of these states, which [`Queue::set_state`] keeps up to date.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TrialState {
    /// The trial is not scheduled, because its cell has not started or because the run is stopping.
    Pending,
    /// The trial starts as soon as the run, its sandbox and its agent each have a free slot, and its machine has room.
    Queued,
    /// The trial holds a slot of the run, of its sandbox and of its agent, and its share of its machine. No other
    /// state holds any of these.
    Running {
        /// How many times the agent's pace had been cut when the trial started.
        cuts_at_start: u32,
    },
    /// The budget may not cover the trial beside the running trials, so the trial waits for one of them to end.
    AwaitingBudget,
    /// Another step or process is running a trial with the same key. The trial waits briefly and then looks again.
    AwaitingLock,
    /// The trial ended in a retryable error, and waits before its next try.
    BackingOff,
    /// The trial has its row.
    Ended,
}

impl TrialState {
    fn can_become(self, next: Self) -> bool {
        match self {
            Self::Pending => matches!(next, Self::Queued | Self::Ended),
            Self::Queued => matches!(next, Self::Running { .. } | Self::Pending),
            Self::Running { .. } => {
                // A trial goes straight back to the queue if it moves to its image's platform.
                matches!(
                    next,
                    Self::Queued | Self::AwaitingBudget | Self::AwaitingLock | Self::BackingOff | Self::Ended
                )
            }
            Self::AwaitingBudget | Self::AwaitingLock | Self::BackingOff => next == Self::Queued,
            Self::Ended => false,
        }
    }
}

/// The name of a sandbox entry or an agent entry, and the entry's `concurrency` if it sets one.
#[derive(Clone, Copy)]
pub struct Limit<'a> {
    pub name: &'a str,
    pub concurrency: Option<u32>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum PoolName {
    Sandbox(String),
    Agent(String),
}

/// The index in `Queue::pools` of the pool that all trials share.
const RUN_POOL: usize = 0;

#[derive(Clone)]
struct QueueCell {
    /// These two are indices into `Queue::pools`.
    sandbox_pool: usize,
    agent_pool: usize,
    /// The cell's `Queued` trials, in the order in which they start.
    queued: VecDeque<usize>,
}

impl QueueCell {
    fn pools(&self) -> [usize; 3] {
        [RUN_POOL, self.sandbox_pool, self.agent_pool]
    }
}

#[derive(Clone)]
struct QueueTrial {
    cell: usize,
    state: TrialState,
    /// An index into `Queue::machines`, and what the trial reserves there. It is `None` if the trial shares no machine.
    placement: Option<(usize, Resources)>,
}

#[derive(Clone)]
pub struct Queue {
    /// The value of `--n-concurrent`, which replaces the limit of every sandbox and caps their sum.
    n_concurrent: Option<u32>,
    trials: Vec<QueueTrial>,
    cells: Vec<QueueCell>,
    pools: Vec<Pool>,
    pools_by_name: HashMap<PoolName, usize>,
    machines: Vec<MachinePool>,
    claims: Vec<Claim>,
    /// The cells that have `Queued` trials. The cell that has waited longest is first, so cells are served round-robin.
    rotation: VecDeque<usize>,
    /// The `AwaitingBudget` trials, oldest first.
    awaiting_budget: Vec<usize>,
}

impl Queue {
    pub fn new(n_concurrent: Option<u32>) -> Self {
        let mut run_pool = Pool::unlimited();
        run_pool.limit = n_concurrent.unwrap_or(u32::MAX);
        Self {
            n_concurrent,
            trials: Vec::new(),
            cells: Vec::new(),
            pools: vec![run_pool],
            pools_by_name: HashMap::new(),
            machines: Vec::new(),
            claims: Vec::new(),
            rotation: VecDeque::new(),
            awaiting_budget: Vec::new(),
        }
    }

    /// Adds a cell and returns its index. If cells give different limits for one name, the lowest limit applies.
    pub fn add_cell(&mut self, sandbox: Limit, agent: Limit) -> usize {
        let sandbox_limit = self.n_concurrent.or(sandbox.concurrency).unwrap_or(DEFAULT_CONCURRENCY);
        let sandbox_pool = self.limit_pool(PoolName::Sandbox(sandbox.name.to_owned()), sandbox_limit);
        let agent_pool = self.limit_pool(PoolName::Agent(agent.name.to_owned()), agent.concurrency.unwrap_or(u32::MAX));
        self.cells.push(QueueCell { sandbox_pool, agent_pool, queued: VecDeque::new() });
        self.cells.len() - 1
    }

    /// Finds or creates the named pool, lowers its limit to at most `limit`, and returns its index.
    fn limit_pool(&mut self, name: PoolName, limit: u32) -> usize {
        let index = *self.pools_by_name.entry(name).or_insert_with(|| {
            self.pools.push(Pool::unlimited());
            self.pools.len() - 1
        });
        self.pools[index].limit = self.pools[index].limit.min(limit);
        index
    }

    /// Adds a `Pending` trial to a cell and returns its index. Trials are numbered in the order in which they are
    /// added.
    pub fn add_trial(&mut self, cell: usize) -> usize {
        self.trials.push(QueueTrial { cell, state: TrialState::Pending, placement: None });
        self.trials.len() - 1
    }

    /// Makes a `Pending` trial wait for room on `machine`, where it reserves its demand divided by `overcommit`.
    pub fn place(&mut self, trial: usize, machine: &Machine, demand: Demand, overcommit: f64) {
        let index = self.machine_index(machine);
        self.trials[trial].placement = Some((index, self.machines[index].reservation(demand, overcommit)));
    }

    /// Finds or creates the machine's pool, and returns its index.
    fn machine_index(&mut self, machine: &Machine) -> usize {
        self.machines.iter().position(|pool| pool.machine == *machine).unwrap_or_else(|| {
            self.machines.push(MachinePool::new(machine.clone()));
            self.machines.len() - 1
        })
    }

    pub fn state(&self, trial: usize) -> TrialState {
        self.trials[trial].state
    }

    pub fn cell_of(&self, trial: usize) -> usize {
        self.trials[trial].cell
    }

    pub fn machine_of(&self, trial: usize) -> Option<&Machine> {
        self.trials[trial].placement.map(|(machine, _)| &self.machines[machine].machine)
    }

    pub fn needs_whole_machine(&self, trial: usize) -> bool {
        self.trials[trial].placement.is_some_and(|(machine, resources)| self.machines[machine].is_whole(resources))
    }

    /// Returns whether a trial that needs all of this trial's machine is running.
    pub fn is_machine_taken_whole(&self, trial: usize) -> bool {
        self.trials[trial].placement.is_some_and(|(machine, _)| self.machines[machine].is_taken_whole())
    }

    /// Returns a trial that has had its slots and waits for room on its machine, and that machine.
    pub fn waiting_for_machine(&self) -> Option<(usize, &Machine)> {
        self.machines.iter().find_map(|pool| Some((*self.cells[pool.held_for?].queued.front()?, &pool.machine)))
    }

    /// Returns how many trials the limits of the run and of the sandboxes allow at once.
    pub fn max_concurrency(&self) -> u32 {
        let sandboxes = self.pools_by_name.iter().filter(|(name, _)| matches!(name, PoolName::Sandbox(_)));
        let total = sandboxes.map(|(_, index)| self.pools[*index].limit).fold(0, u32::saturating_add);
        total.min(self.n_concurrent.unwrap_or(u32::MAX))
    }

    /// Sets how many trials may run at once in the whole run.
    pub fn set_run_limit(&mut self, limit: u32) {
        self.pools[RUN_POOL].limit = limit;
    }

    /// Moves a trial to another state, and updates the views.
    ///
    /// A trial leaves `Queued` only through [`Queue::start_next`], [`Queue::take_queued`] and [`Queue::drain`], and
    /// leaves `AwaitingBudget` only through [`Queue::requeue_awaiting_budget`]. Those methods take the trial off its
    /// list themselves.
    pub fn set_state(&mut self, trial: usize, next: TrialState) {
        let previous = std::mem::replace(&mut self.trials[trial].state, next);
        debug_assert!(previous.can_become(next), "trial {trial} cannot go from {previous:?} to {next:?}");
        let QueueTrial { cell: cell_index, placement, .. } = self.trials[trial];
        let cell = &mut self.cells[cell_index];
        if matches!(previous, TrialState::Running { .. }) {
            for pool in cell.pools() {
                self.pools[pool].running -= 1;
            }
            if let Some((machine, resources)) = placement {
                self.machines[machine].release(resources);
            }
        }
        match next {
            TrialState::Queued => {
                if cell.queued.is_empty() {
                    self.rotation.push_back(cell_index);
                }
                cell.queued.push_back(trial);
            }
            TrialState::Running { .. } => {
                for pool in cell.pools() {
                    self.pools[pool].running += 1;
                }
                if let Some((machine, resources)) = placement {
                    self.machines[machine].reserve(resources);
                }
            }
            TrialState::AwaitingBudget => self.awaiting_budget.push(trial),
            TrialState::Pending | TrialState::AwaitingLock | TrialState::BackingOff | TrialState::Ended => {}
        }
    }

    /// Moves a trial back to `Queued`, ahead of its cell's other trials.
    pub fn requeue_first(&mut self, trial: usize) {
        self.set_state(trial, TrialState::Queued);
        let cell = self.trials[trial].cell;
        self.cells[cell].queued.rotate_right(1);
        self.release_hold(cell);
    }

    /// Stops holding a machine for a cell. This must follow every change of the cell's next trial, which may need
    /// another machine.
    fn release_hold(&mut self, cell: usize) {
        for machine in &mut self.machines {
            machine.held_for.take_if(|holder| *holder == cell);
        }
    }

    /// Returns whether a cell's next trial can start. If it lacks only room on its machine, the machine is held for it.
    fn has_room_or_holds(&mut self, cell_index: usize) -> bool {
        let cell = &self.cells[cell_index];
        if !cell.pools().iter().all(|pool| self.pools[*pool].has_room()) {
            return false;
        }
        let Some((machine, resources)) = self.trials[cell.queued[0]].placement else { return true };
        let machine = &mut self.machines[machine];
        if machine.held_for.is_some_and(|holder| holder != cell_index) {
            return false;
        }
        let has_room = machine.has_room(resources);
        machine.held_for = (!has_room).then_some(cell_index);
        has_room
    }

    /// Moves the next `Queued` trial for which there is room to `Running`, and returns it.
    pub fn start_next(&mut self) -> Option<usize> {
        let position = (0..self.rotation.len()).find(|position| self.has_room_or_holds(self.rotation[*position]))?;
        let cell_index = self.rotation.remove(position)?;
        let cell = &mut self.cells[cell_index];
        let trial = cell.queued.pop_front()?;
        if !cell.queued.is_empty() {
            self.rotation.push_back(cell_index);
        }
        let cuts_at_start = self.pools[cell.agent_pool].cuts;
        self.set_state(trial, TrialState::Running { cuts_at_start });
        Some(trial)
    }

    /// Returns the first `count` of the `Queued` trials, in the order in which they start if every cell has room.
    pub fn upcoming(&self, count: usize) -> Vec<usize> {
        let round = |depth| self.rotation.iter().filter_map(move |cell| self.cells[*cell].queued.get(depth).copied());
        (0..count).flat_map(round).take(count).collect()
    }

    pub fn has_queued(&self, cell: usize) -> bool {
        !self.cells[cell].queued.is_empty()
    }

    /// Reorders a cell's `Queued` trials. Trials with equal keys keep their order.
    pub fn sort_queued<K: Ord>(&mut self, cell: usize, key: impl Fn(usize) -> K) {
        self.cells[cell].queued.make_contiguous().sort_by_cached_key(|trial| key(*trial));
        self.release_hold(cell);
    }

    /// Moves every `AwaitingBudget` trial back to `Queued`, in the place that it had in its cell.
    pub fn requeue_awaiting_budget(&mut self) {
        let mut counts = HashMap::<usize, usize>::new();
        for trial in std::mem::take(&mut self.awaiting_budget) {
            self.set_state(trial, TrialState::Queued);
            *counts.entry(self.trials[trial].cell).or_default() += 1;
        }
        for (cell, count) in counts {
            self.cells[cell].queued.rotate_right(count);
            self.release_hold(cell);
        }
    }

    /// Moves those of a cell's `Queued` trials that `is_chosen` accepts back to `Pending`, and returns them.
    pub fn take_queued(&mut self, cell: usize, is_chosen: impl Fn(usize) -> bool) -> Vec<usize> {
        let (taken, kept): (Vec<_>, Vec<_>) = self.cells[cell].queued.drain(..).partition(|trial| is_chosen(*trial));
        if kept.is_empty() {
            self.rotation.retain(|other| *other != cell);
        }
        self.cells[cell].queued = kept.into();
        self.release_hold(cell);
        for trial in &taken {
            self.set_state(*trial, TrialState::Pending);
        }
        taken
    }

    /// Moves every `Queued` trial back to `Pending`, and returns the trials that were moved.
    pub fn drain(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.rotation).into_iter().flat_map(|cell| self.take_queued(cell, |_| true)).collect()
    }

    /// Adjusts an agent's pace to the result of one of its trials, which must still be `Running`.
    ///
    /// A throttled trial halves the pace, and any other trial gives one slot back. Only trials that started after the
    /// last cut count, so a burst of rate limits cuts the pace once.
    pub fn adjust_pace(&mut self, trial: usize, was_throttled: bool) -> PaceChange {
        let QueueTrial { cell, state, .. } = self.trials[trial];
        let TrialState::Running { cuts_at_start } = state else { return PaceChange::Unchanged };
        let agent = &mut self.pools[self.cells[cell].agent_pool];
        if cuts_at_start != agent.cuts {
            PaceChange::AlreadyCut
        } else if was_throttled {
            agent.slow_down()
        } else {
            agent.speed_up()
        }
    }
}
