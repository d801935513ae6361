//! The scheduler's event loop, and the only owner of a run's state.
//!
//! The dispatcher starts each step when its dependencies have ended, runs trials and commands on Tokio tasks of their
//! own, and handles their results one at a time.

mod aliases;
mod gates;
mod image_order;
mod machines;
mod monitors;
mod platform;
mod prefetch;
mod scoring_room;
mod steps;
mod trials;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexSet;
use petgraph::graph::NodeIndex;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::admission::Admission;
use super::cell_id::CellId;
use super::evaluator::GateEvaluator;
use super::extra::{ExtraAttempt, Prepared};
use super::host_command::OutputLine;
use super::open_files;
use super::prefetch::{ImageKey, Prefetch};
use super::queue::{Claim, TrialState};
use super::sandboxes::Sandboxes;
use super::schedule::Schedule;
use super::state::{Results, RunState};
use super::worker::{Shared, TryOutcome};
use crate::cache::durations::expected_durations;
use crate::gate::evaluate::Evaluation;
use crate::model::event::Event;
use crate::model::run::{Outcome, Row};
use crate::model::trial::Status;
use crate::sandbox::{self, Settings};
use crate::score::{RoomRequest, Scored};
use crate::store;
use crate::store::aliases::Alias;
use crate::trial::Monitor;
use crate::trial::spec::TrialSpec;

/// How many commands of `run` steps may run at once.
const MAX_COMMANDS: usize = 16;
/// How often the running trials are reported.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// What a finished Tokio task reports to the dispatcher.
enum Done {
    Tried {
        trial: usize,
        result: Result<TryOutcome, store::Error>,
    },
    /// A trial that was `BackingOff` or `AwaitingLock` may be queued again.
    Waited {
        trial: usize,
        /// Whether the trial goes ahead of its cell's queued trials, rather than behind them.
        goes_first: bool,
    },
    /// `position` is the trial's position among those that the cell scores.
    Scored {
        cell: CellId,
        position: usize,
        result: Box<ScoredRow>,
    },
    /// A dataset's criteria have scored a trial of an `eval` step.
    TrialScored {
        trial: usize,
        result: Box<ScoredRow>,
    },
    ExtraScored {
        extra: ExtraAttempt,
        result: Box<ScoredRow>,
    },
    /// A criterion's sandbox has ended.
    Released(Claim),
    /// `evaluation` is `None` if the run was interrupted first.
    Evaluated {
        gate: CellId,
        evaluation: Option<Evaluation>,
    },
    /// `result` is `None` if the run was interrupted first.
    Prepared {
        gate: CellId,
        extras: Vec<ExtraAttempt>,
        result: Option<Result<Prepared, store::Error>>,
    },
    Predicted {
        warnings: Vec<String>,
    },
    /// A cell of a `run` step or an `export` step has ended.
    CellEnded {
        cell: CellId,
        outcome: Outcome,
        message: Option<String>,
    },
}

/// A trial's row in its `eval` step, and the score that criteria gave the trial.
struct ScoredRow {
    source: Row,
    scored: Scored,
}

/// What the dispatcher remembers about a trial from one try to the next.
#[derive(Default)]
struct TryCounts {
    retries: usize,
    /// How many times another step or process held the trial's lock.
    lock_waits: usize,
    /// Whether any try has run the agent. The last try may have only graded that execution.
    has_run_agent: bool,
    /// The trial as it runs, if its image has turned out to be for another platform than the planned one.
    moved: Option<Arc<TrialSpec>>,
}

struct RunningTry {
    started: Instant,
    monitor: Monitor,
}

/// A gate that has started and has not reached its verdict.
#[derive(Default)]
struct OpenGate {
    /// Every extra attempt that the gate has requested.
    requested: IndexSet<ExtraAttempt>,
    /// The attempts of the current round that may not have a row yet.
    awaited: Vec<ExtraAttempt>,
    /// The gate's latest evaluation, which becomes the verdict if the run is interrupted.
    latest: Option<Evaluation>,
}

pub struct Dispatcher<'a> {
    state: RunState<'a>,
    schedule: Schedule,
    /// The tries that a worker is making, by their trial.
    running: HashMap<usize, RunningTry>,
    prefetches: HashMap<ImageKey<'a>, Prefetch>,
    /// The cells whose long trials have been moved to the front.
    reordered_cells: HashSet<CellId>,
    /// The cells whose queued trials have been grouped by image.
    grouped_cells: HashSet<CellId>,
    tries: HashMap<usize, TryCounts>,
    admission: Admission,
    shared: Shared,
    sandboxes: &'a Sandboxes,
    /// The error of each sandbox backend that cannot be used.
    outages: HashMap<Settings, sandbox::Error>,
    evaluator: Arc<GateEvaluator>,
    open_gates: HashMap<CellId, OpenGate>,
    tasks: JoinSet<Done>,
    /// The monitors of the work on trials that has not been seen to end, oldest first.
    monitors: Vec<Monitor>,
    command_slots: Arc<Semaphore>,
    /// The limit on how many trials are scored at once, for each `score` step and for each cell of an `eval` step.
    scoring_slots: HashMap<(NodeIndex, Option<usize>), Arc<Semaphore>>,
    /// The channel on which criteria ask for a share of a machine.
    room_sender: mpsc::UnboundedSender<RoomRequest>,
    room_requests: mpsc::UnboundedReceiver<RoomRequest>,
    /// The requests for which there has been no room yet, oldest first.
    awaiting_room: Vec<RoomRequest>,
    /// The value of `--n-concurrent`.
    n_concurrent: Option<u32>,
    /// The trials that have a row, by their model's alias and the model that replied under that alias.
    trials_by_reply_model: HashMap<(Alias, String), Vec<usize>>,
    /// Whether any trial has lost its score because its model's alias moved.
    has_stale_trials: bool,
    has_reported_lock_wait: bool,
    has_reported_platform: bool,
    has_reported_full_machine: bool,
    /// When the time left is next estimated.
    next_estimate: Instant,
    /// Whether the run has stopped itself, as opposed to being interrupted.
    has_halted: bool,
}

impl<'a> Dispatcher<'a> {
    pub fn new(
        state: RunState<'a>,
        admission: Admission,
        evaluator: Arc<GateEvaluator>,
        shared: Shared,
        sandboxes: &'a Sandboxes,
        n_concurrent: Option<u32>,
    ) -> Self {
        let expected = expected_durations(state.planned, &shared.context.store);
        let schedule =
            Schedule::new(state.plan, state.planned, expected, n_concurrent, admission.covers(state.planned));
        let (room_sender, room_requests) = mpsc::unbounded_channel();
        Self {
            state,
            schedule,
            running: HashMap::new(),
            prefetches: HashMap::new(),
            reordered_cells: HashSet::new(),
            grouped_cells: HashSet::new(),
            tries: HashMap::new(),
            admission,
            shared,
            sandboxes,
            outages: HashMap::new(),
            evaluator,
            open_gates: HashMap::new(),
            tasks: JoinSet::new(),
            monitors: Vec::new(),
            command_slots: Semaphore::new(MAX_COMMANDS).into(),
            scoring_slots: HashMap::new(),
            room_sender,
            room_requests,
            awaiting_room: Vec::new(),
            n_concurrent,
            trials_by_reply_model: HashMap::new(),
            has_stale_trials: false,
            has_reported_lock_wait: false,
            has_reported_platform: false,
            has_reported_full_machine: false,
            next_estimate: Instant::now(),
            has_halted: false,
        }
    }

    /// Runs the stage to its end.
    ///
    /// If a sandbox is down or an agent could not be installed, nothing is spent and only cached results are reported.
    pub async fn run(mut self, outages: HashMap<Settings, sandbox::Error>, install_error: Option<String>) -> Results {
        let obstacles: HashSet<_> = outages.values().map(|error| &error.message).chain(&install_error).collect();
        for obstacle in obstacles {
            self.halt(&format!("nothing was started: {obstacle}"));
        }
        self.outages = outages;
        let to_run = self.state.trials.iter().filter(|trial| trial.may_run()).count();
        if to_run > 0 {
            self.start_prediction();
        }
        self.fit_open_file_limit(to_run);
        for trial in 0..self.state.trials.len() {
            self.place(trial);
        }

        let (output_sender, mut output) = mpsc::channel::<OutputLine>(64);
        let mut reports = tokio::time::interval_at(Instant::now() + REPORT_INTERVAL, REPORT_INTERVAL);
        loop {
            self.advance(&output_sender);
            self.state.flush_rows();
            tokio::select! {
                biased;
                _ = reports.tick() => {
                    self.report_running();
                    self.report_time_left();
                    self.prefetch_images();
                    // The next report is timed from here, so that slow reports cannot starve the other branches.
                    reports.reset();
                }
                Some(line) = output.recv() => self.state.emit(Event::Output { step: &line.label, line: &line.text }),
                Some(notice) = self.sandboxes.next_notice() => self.state.emit(Event::Note(&notice)),
                Some(request) = self.room_requests.recv() => self.awaiting_room.push(request),
                joined = self.tasks.join_next() => match joined {
                    Some(Ok(done)) => self.handle(done),
                    Some(Err(error)) => std::panic::resume_unwind(error.into_panic()),
                    None => break,
                },
            }
        }
        self.stop_prefetching().await;
        self.report_running();
        self.warn_of_biased_sample();
        let stopped = self.is_stopping() || self.has_stale_trials;
        self.state.into_results(stopped, self.admission.budget.spent_usd())
    }

    /// Raises the limit on open files, and lowers the run's concurrency if the limit cannot be raised far enough.
    fn fit_open_file_limit(&mut self, to_run: usize) {
        let plan = self.state.plan;
        let extras = self.state.planned.iter().filter(|trial| trial.may_get_extra_attempts(plan)).count();
        let wanted = self.schedule.queue.max_concurrency().min((to_run + extras) as u32);
        let has_proxies = plan.specs().any(|spec| {
            let requirements = &spec.agent_sandbox.requirements;
            requirements.egress.is_some() || requirements.may_use_gateway || spec.agent.harbor().is_some()
        });
        let allowed = open_files::raise_limit(wanted, has_proxies);
        if allowed < wanted {
            self.schedule.queue.set_run_limit(allowed);
            self.state.warn(&format!(
                "the hard limit on open files (`ulimit -Hn`) lets only {allowed} of {wanted} trials run at once"
            ));
        }
    }

    /// Warns if the run has ended with scores for only the first trials of a cell that started its long trials first.
    fn warn_of_biased_sample(&mut self) {
        let is_cut_short = |cell: &CellId| {
            let rows = self.state.rows_of(*cell);
            rows.iter().any(|row| row.status == Status::Cancelled) && rows.iter().any(|row| row.score.is_some())
        };
        if self.is_stopping() && self.reordered_cells.iter().any(is_cut_short) {
            self.state.warn("long trials started first, so the scores so far are not a fair sample of the tasks");
        }
    }

    fn is_stopping(&self) -> bool {
        self.has_halted || self.shared.context.cancel.is_cancelled()
    }

    /// Stops starting new work. Running work continues, because it has already been paid for.
    fn halt(&mut self, reason: &str) {
        self.state.warn(reason);
        self.has_halted = true;
    }

    fn stop_reason(&self) -> &'static str {
        if self.has_halted { "the run was stopped" } else { "the run was interrupted" }
    }

    fn report_remote_warnings(&mut self) {
        for warning in self.shared.context.store.remote_warnings() {
            self.state.warn(&warning);
        }
    }

    /// Starts everything that can start.
    fn advance(&mut self, output: &mpsc::Sender<OutputLine>) {
        self.grant_room();
        loop {
            if self.is_stopping() {
                for trial in self.schedule.queue.drain() {
                    self.abandon(trial);
                }
            }
            if let Some(step) = self.state.next_ready_step() {
                let plan = self.state.plan;
                self.state.emit(Event::StepStarted(&plan.graph[step].name));
                for cell in 0..self.state.plan.graph[step].cells.len() {
                    self.start_cell((step, cell), output);
                }
            } else if let Some(trial) = self.schedule.queue.start_next() {
                self.launch(trial);
            } else {
                break;
            }
        }
        self.report_full_machine();
        self.advance_gates();
    }

    fn handle(&mut self, done: Done) {
        match done {
            Done::Tried { trial, result } => self.handle_try(trial, result),
            Done::Waited { trial, goes_first: true } => self.schedule.queue.requeue_first(trial),
            Done::Waited { trial, goes_first: false } => self.schedule.queue.set_state(trial, TrialState::Queued),
            Done::Scored { cell, position, result } => {
                self.after_scoring(&result);
                self.state.record_score(cell, position, result.source, result.scored);
            }
            Done::TrialScored { trial, result } => {
                self.after_scoring(&result);
                self.schedule.queue.set_state(trial, TrialState::Ended);
                self.state.record_scored_trial(trial, result.source, result.scored);
            }
            Done::ExtraScored { extra, result } => {
                self.after_scoring(&result);
                self.state.record_extra_score(extra, result.source, result.scored);
            }
            Done::Released(claim) => self.schedule.queue.release_claim(claim),
            Done::Evaluated { gate, evaluation } => self.handle_evaluation(gate, evaluation),
            Done::Prepared { gate, extras, result } => self.start_extra_trials(gate, extras, result),
            Done::Predicted { warnings } => {
                for warning in &warnings {
                    self.state.emit(Event::Warning(warning));
                }
            }
            Done::CellEnded { cell, outcome, message } => self.state.end_cell(cell, outcome, message),
        }
    }
}
