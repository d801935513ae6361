//! Moves each trial through its states: queues it, launches it, retries it, and records its row.

use std::time::Duration;

use tokio::time::Instant;

use super::{Dispatcher, Done, RunningTry};
use crate::agent::fault::FaultKind;
use crate::cache::{CacheResult, PlannedTrial};
use crate::model::event::Event;
use crate::model::live::Phase;
use crate::model::trial::{Status, Trial};
use crate::model::trial_summary::TrialSummary;
use crate::run::cell_id::CellId;
use crate::run::queue::{PaceChange, TrialState};
use crate::run::rows::Origin;
use crate::run::worker::{self, TrialRequest, TryOutcome};
use crate::store;
use crate::trial::{Monitor, SchedulerFeedback, TrialEnd};
use crate::util::text;

/// How often to check on a trial that another step or process is running.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// After this many checks on one trial, a note explains what the run is waiting for.
const LOCK_POLLS_BEFORE_NOTE: usize = 50;

impl Dispatcher<'_> {
    /// Records the cached trials of an `eval` cell, and queues the others.
    pub(super) fn start_trials(&mut self, id: CellId) {
        let trials = self.state.planned;
        let mut to_run = Vec::new();
        for index in self.state.begin_trials(id) {
            match &trials[index].found {
                CacheResult::Hit(trial) => self.end_stored(index, trial, Origin::Cached),
                CacheResult::Regrade(..) | CacheResult::Miss(_) => to_run.push(index),
            }
        }
        if self.schedule.sort(id, &mut to_run) {
            self.reordered_cells.insert(id);
        }
        for index in to_run {
            self.schedule.queue.set_state(index, TrialState::Queued);
        }
    }

    /// Hands a trial that has just got its slots to a worker, unless the trial is no longer needed or not admitted.
    pub(super) fn launch(&mut self, index: usize) {
        let trial = self.state.trials[index];
        if self.state.is_settled(index) {
            return self.skip_settled(index);
        }
        if trial.may_run_agent() {
            if let Some(reason) = self.admission.over_budget() {
                return self.refuse(index, &format!("no more trials are started: {reason}"));
            }
            if let Some(cause) = self.admission.rejection(trial).cloned() {
                return self.end_unstored(index, Status::InfraError, &cause);
            }
            if !self.admission.reserve(index, trial) {
                tracing::info!("`{}` waits until running trials show what is left of the budget", trial.spec.task.name);
                return self.schedule.queue.set_state(index, TrialState::AwaitingBudget);
            }
        }
        let mut request = self.trial_request(trial, trial.attempt);
        if let Some(moved) = self.tries.get(&index).and_then(|tries| tries.moved.clone()) {
            request.spec = moved;
        }
        let monitor = self.new_monitor(&self.state.plan.graph[trial.step].name, trial);
        tracing::debug!("starting `{}`, attempt {}, in [{}]", trial.spec.task.name, trial.attempt, trial.cell.label);
        self.running.insert(index, RunningTry { started: Instant::now(), monitor: monitor.clone() });
        let work = worker::try_trial(self.shared.clone(), request, trial.may_run_agent(), monitor.clone());
        let work = monitor.watch(Box::pin(work));
        self.tasks.spawn(async move { Done::Tried { trial: index, result: work.await } });
    }

    /// Skips a trial whose gate has its verdict, and the like of it in its cell, so that none of them waits for room.
    fn skip_settled(&mut self, index: usize) {
        let cell = self.schedule.queue.cell_of(index);
        let others = self.schedule.queue.take_queued(cell, |other| self.state.is_settled(other));
        for trial in [index].into_iter().chain(others) {
            self.end_unstored(trial, Status::Skipped, "its gate's verdict was settled early");
        }
    }

    /// Returns a request for the given attempt at the cell and task of `trial`.
    pub(super) fn trial_request(&self, trial: &PlannedTrial, attempt: u32) -> TrialRequest {
        TrialRequest {
            spec: trial.spec.clone(),
            attempt,
            max_age: trial.eval.max_age,
            backend: self.sandboxes.get(&trial.spec.sandbox),
        }
    }

    /// Handles a worker's result. Every path takes the trial out of `Running`, which frees its slots.
    pub(super) fn handle_try(&mut self, index: usize, result: Result<TryOutcome, store::Error>) {
        if let Some(RunningTry { started, .. }) = self.running.remove(&index)
            && matches!(&result, Ok(TryOutcome::Ended(TrialEnd::Stored { trial, .. })) if trial.status.is_final())
        {
            self.schedule.observe(index, started.elapsed().as_secs_f64());
        }
        if self.admission.release(index) {
            self.schedule.queue.requeue_awaiting_budget();
        }
        self.group_by_image(index);
        match result {
            Ok(TryOutcome::Ended(TrialEnd::Stored { trial, feedback })) => self.end_or_retry(index, &trial, feedback),
            Ok(TryOutcome::Ended(TrialEnd::Cancelled)) => match self.admission.over_budget() {
                Some(reason) => self.refuse(index, &format!("trials are stopped at their next model call: {reason}")),
                None => self.abandon(index),
            },
            Ok(TryOutcome::Ended(TrialEnd::OtherPlatform(platform))) => self.move_to_platform(index, &platform),
            Ok(TryOutcome::NotInstalled(error)) => self.end_unstored(index, Status::InfraError, &error),
            Ok(TryOutcome::Reused(trial)) => self.end_stored(index, &trial, Origin::Cached),
            Ok(TryOutcome::Locked) => self.wait_for_lock(index),
            Ok(TryOutcome::SnapshotGone) => {
                self.end_unstored(index, Status::InfraError, "its snapshot is gone, so the next run starts the agent")
            }
            Err(error) => {
                // While the store fails, further trials would be paid for and then lost.
                if !self.has_halted {
                    self.halt(&format!("no more trials are started: {error}"));
                }
                self.end_unstored(index, Status::InfraError, &error.to_string());
            }
        }
        self.report_remote_warnings();
    }

    fn wait_for_lock(&mut self, index: usize) {
        let tries = self.tries.entry(index).or_default();
        tries.lock_waits += 1;
        if tries.lock_waits == 1 {
            let task = &self.state.trials[index].spec.task.name;
            tracing::info!("`{task}` waits for another step or run that is making the same trial");
        }
        if tries.lock_waits == LOCK_POLLS_BEFORE_NOTE && !self.has_reported_lock_wait {
            self.has_reported_lock_wait = true;
            self.state.emit(Event::Note("waiting for trials that another step or run is making, to reuse them"));
        }
        self.requeue_after(index, TrialState::AwaitingLock, LOCK_POLL_INTERVAL, Monitor::default(), false);
    }

    fn end_or_retry(&mut self, index: usize, trial: &Trial, feedback: SchedulerFeedback) {
        let planned = self.state.trials[index];
        if let Some(warning) = self.admission.observe(planned, trial, feedback) {
            self.state.warn(&warning);
        }
        let pace_change = self.adjust_pace(index, trial, feedback);
        if trial.regraded.is_none() {
            self.tries.entry(index).or_default().has_run_agent = true;
            self.observe_reply_model(index, trial);
        }

        let is_stopping = self.is_stopping();
        let tries = self.tries.entry(index).or_default();
        let max_retries = planned.eval.retries as usize;
        // A try that failed because the scheduler ran too many trials at once does not use up a retry.
        let is_free_retry =
            feedback.fault == Some(FaultKind::RateLimit) && pace_change != PaceChange::Unchanged && max_retries > 0;
        let may_retry = feedback.retryable && !is_stopping && (tries.retries < max_retries || is_free_retry);
        if !may_retry {
            let origin = if tries.has_run_agent { Origin::Executed } else { Origin::Regraded };
            return self.end_stored(index, &trial.summary(), origin);
        }
        let wait = planned.eval.retry_wait.after(tries.retries);
        if !is_free_retry {
            tries.retries += 1;
        }
        // A retry keeps its place, or a long trial would start last. But the last try goes behind the other trials,
        // which gives an outage the most time to pass.
        let goes_first = tries.retries < max_retries;
        self.state.announce_retry(index, trial, wait);
        let monitor = self.new_monitor(&self.state.plan.graph[planned.step].name, planned);
        let cause = trial.message.as_deref().and_then(|message| message.lines().next()).unwrap_or_default();
        tracing::info!("`{}` is tried again in {wait:.1?}, after the trial {}: {cause}", trial.task, trial.id);
        monitor.begin(&trial.id, self.shared.context.secrets.redactor());
        monitor.enter(Phase::Waiting, Some(wait));
        monitor.set_action(&format!("to try again, since {cause}"));
        self.requeue_after(index, TrialState::BackingOff, wait, monitor, goes_first);
    }

    /// Adjusts the agent's pace to a finished try, and reports any change.
    fn adjust_pace(&mut self, index: usize, trial: &Trial, feedback: SchedulerFeedback) -> PaceChange {
        // A try that broke off for another reason does not show whether the provider can keep up.
        if !feedback.throttled && !trial.status.is_final() {
            return PaceChange::Unchanged;
        }
        let change = self.schedule.queue.adjust_pace(index, feedback.throttled);
        let agent = &self.state.trials[index].eval.agent.name;
        let note = match change {
            PaceChange::CutTo(pace) => {
                format!("`{agent}` met a rate limit, and now runs {} at a time", text::count(pace as usize, "trial"))
            }
            PaceChange::Restored => format!("`{agent}` is back at its full pace"),
            PaceChange::Unchanged | PaceChange::AlreadyCut => return change,
        };
        self.state.emit(Event::Note(&note));
        change
    }

    /// Puts a trial in the state `waiting`, and queues it again after `wait` or when the run is interrupted.
    fn requeue_after(&mut self, trial: usize, waiting: TrialState, wait: Duration, monitor: Monitor, goes_first: bool) {
        self.schedule.queue.set_state(trial, waiting);
        let cancel = self.shared.context.cancel.clone();
        self.tasks.spawn(async move {
            monitor.watch(Box::pin(cancel.run_until_cancelled(tokio::time::sleep(wait)))).await;
            Done::Waited { trial, goes_first }
        });
    }

    /// Ends a trial that has a stored result. The trial gets no score if its model's alias has moved since it ran.
    pub(super) fn end_stored(&mut self, index: usize, trial: &TrialSummary, origin: Origin) {
        if let Err(message) = self.track_reply_model(index, trial) {
            return self.end_unstored(index, Status::Cancelled, &message);
        }
        let planned = self.state.trials[index];
        if planned.eval.criteria.is_some() {
            // The trial keeps its slots until it is scored. Otherwise the agents could use up the budget, or run past a
            // gate's early verdict, while the judge falls behind.
            let source = self.state.stored_row(index, trial, origin);
            let done = move |result| Done::TrialScored { trial: index, result };
            return self.spawn_scoring(self.state.cell_of(index), planned, source, Some(index), done);
        }
        self.schedule.queue.set_state(index, TrialState::Ended);
        self.state.record_stored(index, trial, origin);
    }

    pub(super) fn end_unstored(&mut self, index: usize, status: Status, message: &str) {
        self.schedule.queue.set_state(index, TrialState::Ended);
        self.state.record_unstored(index, status, message);
    }

    /// Ends a trial that cannot run, and halts the run unless none of this run's verdicts needs the trial.
    pub(super) fn refuse(&mut self, index: usize, reason: &str) {
        if self.is_stopping() {
            self.abandon(index);
        } else if self.state.only_fills_baseline(index) {
            self.state.warn(&format!("the baseline was not filled for later runs: {reason}"));
            self.end_unstored(index, Status::Cancelled, reason);
        } else {
            self.halt(reason);
            self.abandon(index);
        }
    }

    /// Ends a trial because the run is stopping. If the trial's sandbox is down, its row reports that outage.
    pub(super) fn abandon(&mut self, index: usize) {
        let outage = self.outages.get(&self.state.trials[index].spec.sandbox).map(|error| error.message.clone());
        match outage {
            Some(message) => self.end_unstored(index, Status::InfraError, &message),
            None => self.end_unstored(index, Status::Cancelled, self.stop_reason()),
        }
    }
}
