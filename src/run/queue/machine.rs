//! Shares out one machine's CPUs and memory among the trials that run on it.

use crate::sandbox::Machine;

/// The CPUs and memory that a trial's task asks for. A figure that the task does not state is 0.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    pub cpus: f64,
    pub memory_mb: u64,
}

/// An amount of CPUs and memory, in whole numbers so that adding and taking away leaves no remainder.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Resources {
    millicpus: u64,
    memory_mb: u64,
}

/// The share of a machine that is held by a sandbox which belongs to no running trial.
#[derive(Clone, Copy, PartialEq)]
pub struct Claim {
    /// The machine's index in the queue.
    pub(super) machine: usize,
    pub(super) resources: Resources,
}

#[derive(Clone)]
pub struct MachinePool {
    pub machine: Machine,
    capacity: Resources,
    reserved: Resources,
    running: u32,
    /// The cell whose next trial waits for room. No other cell's trial starts on the machine before that one, or small
    /// trials could keep a large one waiting for ever.
    pub held_for: Option<usize>,
}

impl MachinePool {
    pub fn new(machine: Machine) -> Self {
        let capacity = Resources { millicpus: (machine.cpus * 1000.0) as u64, memory_mb: machine.memory_mb };
        Self { machine, capacity, reserved: Resources::default(), running: 0, held_for: None }
    }

    /// Returns what a trial reserves: its demand, cut down to the whole machine, and divided by `overcommit`.
    pub fn reservation(&self, demand: Demand, overcommit: f64) -> Resources {
        let share = |asked: u64, capacity: u64| (asked.min(capacity) as f64 / overcommit) as u64;
        Resources {
            millicpus: share((demand.cpus * 1000.0).round() as u64, self.capacity.millicpus),
            memory_mb: share(demand.memory_mb, self.capacity.memory_mb),
        }
    }

    /// Returns whether `resources` include all the CPUs or all the memory.
    pub fn is_whole(&self, resources: Resources) -> bool {
        resources.millicpus >= self.capacity.millicpus || resources.memory_mb >= self.capacity.memory_mb
    }

    /// Returns whether one trial has the machine to itself, and needs it all.
    pub fn is_taken_whole(&self) -> bool {
        self.running == 1 && self.is_whole(self.reserved)
    }

    /// Returns whether a trial may start. One that reserves nothing still needs some CPU and some memory to be free.
    pub fn has_room(&self, wanted: Resources) -> bool {
        let Self { capacity, reserved, .. } = self;
        let fits = wanted.millicpus.max(1) <= capacity.millicpus - reserved.millicpus
            && wanted.memory_mb.max(1) <= capacity.memory_mb - reserved.memory_mb;
        self.running == 0 || (fits && !self.is_whole(wanted))
    }

    pub fn reserve(&mut self, resources: Resources) {
        self.running += 1;
        self.reserved.millicpus += resources.millicpus;
        self.reserved.memory_mb += resources.memory_mb;
    }

    pub fn release(&mut self, resources: Resources) {
        self.running -= 1;
        self.reserved.millicpus -= resources.millicpus;
        self.reserved.memory_mb -= resources.memory_mb;
    }
}
