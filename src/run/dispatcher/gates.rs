//! Takes a gate through its rounds. Each round evaluates the gate and runs the extra attempts that it requests, until
//! the gate requests no more.

use std::collections::BTreeMap;

use super::{Dispatcher, Done, OpenGate};
use crate::cache::{CacheResult, Miss};
use crate::gate::evaluate::Evaluation;
use crate::model::event::Event;
use crate::plan::Gate;
use crate::run::cell_id::CellId;
use crate::run::evaluator::GateInput;
use crate::run::extra::{self, ExtraAttempt, Prepared};
use crate::run::queue::TrialState;
use crate::run::rows::Origin;
use crate::store;
use crate::util::text;

impl<'a> Dispatcher<'a> {
    fn gate(&self, (step, cell): CellId) -> &'a Gate {
        self.state.plan.graph[step].cells[cell].gate().expect("only a gate's cell is evaluated")
    }

    /// Warns, before the trials have run, about verdicts that will be `incomplete` whatever the trials score.
    pub(super) fn start_prediction(&mut self) {
        let inputs = self.evaluator.planned_inputs(self.state.plan, self.state.planned);
        if inputs.is_empty() {
            return;
        }
        let evaluator = self.evaluator.clone();
        let predict = move || inputs.iter().flat_map(|(_, input)| evaluator.predict(input).0).collect();
        self.spawn_blocking(predict, |warnings| Done::Predicted { warnings: warnings.unwrap_or_default() });
    }

    /// Runs `work` on a blocking thread. An interrupt does not wait for the thread, and `done` then receives `None`.
    fn spawn_blocking<T: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> T + Send + 'static,
        done: impl FnOnce(Option<T>) -> Done + Send + 'static,
    ) {
        let cancel = self.shared.context.cancel.clone();
        self.tasks.spawn(async move {
            let joined = cancel.run_until_cancelled(async { tokio::task::spawn_blocking(work).await }).await;
            done(joined.map(|joined| joined.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))))
        });
    }

    fn gate_input(&self, id: CellId) -> GateInput {
        let gate = self.gate(id);
        let state = &self.state;
        let mut rows = Vec::new();
        // Thresholds are evaluated in `subjects`, so only the rules that read history need the rows.
        if !gate.history.is_empty() {
            let cell_count = state.plan.graph[gate.of].cells.len();
            rows.extend((0..cell_count).flat_map(|cell| state.rows_of((gate.of, cell))));
        }
        if let Some(open) = self.open_gates.get(&id) {
            rows.extend(open.requested.iter().filter_map(|extra| state.extra_row(extra)));
        }
        self.evaluator.input(state.plan, id.0, gate, rows, state.subjects(id.0, gate))
    }

    pub(super) fn start_gate(&mut self, id: CellId) {
        let gate = self.gate(id);
        if gate.history.is_empty() {
            let evaluation = self.evaluator.evaluate(&self.gate_input(id));
            return self.state.end_gate(id, gate, evaluation.results);
        }
        // All the rounds of a gate must see the same history, so the listing is refreshed only while no gate is open.
        if self.open_gates.is_empty() {
            self.evaluator.history.forget_listing();
        }
        self.open_gates.insert(id, OpenGate::default());
        self.start_evaluation(id);
    }

    fn start_evaluation(&mut self, id: CellId) {
        let input = self.gate_input(id);
        let evaluator = self.evaluator.clone();
        self.spawn_blocking(
            move || evaluator.evaluate(&input),
            move |evaluation| Done::Evaluated { gate: id, evaluation },
        );
    }

    /// Ends the gate, or starts another round if the evaluation requests attempts that the gate has not had yet.
    pub(super) fn handle_evaluation(&mut self, id: CellId, evaluation: Option<Evaluation>) {
        let gate = self.gate(id);
        self.report_remote_warnings();
        let mut open = self.open_gates.remove(&id).unwrap_or_default();
        let Some(evaluation) = evaluation else {
            let fallback = || self.evaluator.evaluate_without_history(&self.gate_input(id), "the run was interrupted");
            let results = open.latest.unwrap_or_else(fallback).results;
            return self.state.end_gate(id, gate, results);
        };
        let mut new_extras = Vec::new();
        let mut count_by_purpose = BTreeMap::<_, usize>::new();
        for (extra, request) in extra::requested_attempts(self.state.plan, gate.of, &evaluation.requests) {
            self.state.request_extra(extra, request.purpose);
            if open.requested.insert(extra) {
                new_extras.push(extra);
                *count_by_purpose.entry(request.purpose).or_default() += 1;
            }
        }
        if new_extras.is_empty() {
            return self.state.end_gate(id, gate, evaluation.results);
        }
        let requests: Vec<_> = count_by_purpose
            .iter()
            .map(|(purpose, count)| format!("{} {}", text::count(*count, "extra attempt"), purpose.phrase()))
            .collect();
        let name = &self.state.plan.graph[id.0].name;
        self.state.emit(Event::Note(&format!("`{name}` needs {}", requests.join(", and "))));
        open.latest = Some(evaluation);
        self.open_gates.insert(id, open);
        self.start_preparing(id, new_extras);
    }

    fn start_preparing(&mut self, id: CellId, extras: Vec<ExtraAttempt>) {
        let requests = extras.iter().map(|extra| self.trial_request(self.state.first_attempt(extra), extra.attempt));
        let preparing = extra::prepare(self.shared.clone(), requests.collect());
        let cancel = self.shared.context.cancel.clone();
        self.tasks.spawn(async move {
            let result = cancel.run_until_cancelled(preparing).await;
            Done::Prepared { gate: id, extras, result }
        });
    }

    /// Adds a round's trials to the run and queues them, except for trials that another gate has already added.
    pub(super) fn start_extra_trials(
        &mut self,
        id: CellId,
        extras: Vec<ExtraAttempt>,
        prepared: Option<Result<Prepared, store::Error>>,
    ) {
        let all_blocked = |obstacle| Prepared {
            found: extras.iter().map(|_| CacheResult::Miss(Miss::Absent)).collect(),
            obstacle: Some(obstacle),
        };
        let Prepared { found, obstacle } = match prepared {
            Some(Ok(prepared)) => prepared,
            Some(Err(error)) => all_blocked(error.to_string()),
            None => all_blocked(self.stop_reason().to_owned()),
        };
        let mut added = Vec::new();
        for (extra, found) in extras.iter().zip(found) {
            // The state, the schedule and admission each append the trial, so all three give it the same index.
            let Some(index) = self.state.add_extra_trial(extra, found) else { continue };
            self.schedule.add_attempt(self.state.first_attempt_index(extra), self.state.first_attempt(extra));
            self.place(index);
            self.admission.add_trial_like(self.state.first_attempt_index(extra));
            added.push(index);
        }
        let to_run = added.iter().filter(|index| self.state.trials[**index].may_run()).count();
        self.state.emit(Event::TrialsAdded { to_run });
        // Under a budget, the attempts keep the order in which the gate asked for them.
        if self.admission.budget.budget_usd.is_none() {
            self.schedule.sort_longest_first(&mut added);
        }
        for index in added {
            let trial = self.state.trials[index];
            if let CacheResult::Hit(stored) = &trial.found {
                self.end_stored(index, stored, Origin::Cached);
            } else if let Some(obstacle) = &obstacle {
                self.refuse(index, &format!("the trials that a gate asked for cannot be made: {obstacle}"));
            } else {
                self.schedule.queue.set_state(index, TrialState::Queued);
            }
        }
        if let Some(open) = self.open_gates.get_mut(&id) {
            open.awaited = extras;
        }
    }

    /// Scores the extra attempts that have ended, and evaluates each gate whose round is over.
    pub(super) fn advance_gates(&mut self) {
        for (extra, row) in self.state.begin_scoring_extras() {
            let trial = self.state.first_attempt(&extra);
            self.spawn_scoring(extra.cell, trial, row, None, move |result| Done::ExtraScored { extra, result });
        }
        let mut ready = Vec::new();
        for (id, open) in self.open_gates.iter_mut().filter(|(_, open)| !open.awaited.is_empty()) {
            // This runs after every event, so it stops at the first attempt without a row instead of checking them all.
            while open.awaited.last().is_some_and(|extra| self.state.extra_row(extra).is_some()) {
                open.awaited.pop();
            }
            if open.awaited.is_empty() {
                ready.push(*id);
            }
        }
        for id in ready {
            self.start_evaluation(id);
        }
    }
}
