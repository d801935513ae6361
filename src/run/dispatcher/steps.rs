//! Starts or skips each cell of a ready step, and runs the cells of `score`, `export` and `run` steps.

use tokio::sync::{Semaphore, mpsc};

use super::{Dispatcher, Done, ScoredRow};
use crate::cache::PlannedTrial;
use crate::export;
use crate::model::live::Phase;
use crate::model::run::{Outcome, Purpose, Row};
use crate::model::trial::Status;
use crate::plan::deferred::Deferred;
use crate::plan::{DEFAULT_CONCURRENCY, Export, Score, Work};
use crate::run::cell_id::CellId;
use crate::run::host_command::{HostCommand, OutputLine};
use crate::run::queue::TrialState;
use crate::run::state::NotRun;
use crate::score::{Room, Scoring};
use crate::util::text;

impl Dispatcher<'_> {
    pub(super) fn start_cell(&mut self, id: CellId, output: &mpsc::Sender<OutputLine>) {
        if let Err(not_run) = self.state.check_condition(id) {
            return self.skip_cell(id, not_run);
        }
        let step = &self.state.plan.graph[id.0];
        if let Some(problem) = &step.file_error {
            let reason = format!("`{}` cannot run, since {problem}", step.name);
            self.halt(&reason);
            return self.skip_cell(id, NotRun { outcome: Outcome::Incomplete, reason });
        }
        match &step.cells[id.1].work {
            // All the cell's trials belong to other shards.
            Work::Eval(_) if self.state.trials_of(id).is_empty() => self.state.end_cell(id, Outcome::Passed, None),
            Work::Eval(_) => self.start_trials(id),
            Work::Gate(_) => self.start_gate(id),
            Work::Score(score) => self.start_scoring(id, score),
            Work::Run(_) | Work::Export(_) if self.is_stopping() => {
                self.state.end_cell(id, Outcome::Incomplete, Some(self.stop_reason().into()))
            }
            Work::Export(export) => self.start_export(id, export),
            Work::Run(command) => self.start_command(id, command, output.clone()),
        }
    }

    fn skip_cell(&mut self, id: CellId, not_run: NotRun) {
        for trial in self.state.trials_of(id) {
            self.schedule.queue.set_state(trial, TrialState::Ended);
        }
        self.state.skip_cell(id, not_run);
    }

    fn start_scoring(&mut self, id: CellId, score: &Score) {
        for (position, (trial, row)) in self.state.begin_scoring(id, score).into_iter().enumerate() {
            self.spawn_scoring(id, trial, row, None, move |result| Done::Scored { cell: id, position, result });
        }
    }

    /// Scores one row for the cell `id`, which belongs to a `score` step or has a dataset with criteria. `index` is the
    /// trial's place in the queue, if the scoring is part of the trial.
    pub(super) fn spawn_scoring(
        &mut self,
        id: CellId,
        trial: &PlannedTrial,
        source: Row,
        index: Option<usize>,
        done: impl FnOnce(Box<ScoredRow>) -> Done + Send + 'static,
    ) {
        let cell = &self.state.plan.graph[id.0].cells[id.1];
        let Some(rubrics) = cell.rubrics() else { return };
        let (pool, concurrency) = match cell.score() {
            Some(score) => ((id.0, None), score.concurrency),
            None => {
                let trials_at_once = self.n_concurrent.or(trial.eval.sandbox.concurrency);
                ((id.0, Some(id.1)), trials_at_once.unwrap_or(DEFAULT_CONCURRENCY))
            }
        };
        let slots =
            self.scoring_slots.entry(pool).or_insert_with(|| Semaphore::new(concurrency as usize).into()).clone();
        // A running trial has its share of the machine already.
        let has_room =
            index.is_some_and(|index| matches!(self.schedule.queue.state(index), TrialState::Running { .. }));
        let room = Room { requests: self.room_sender.clone(), overcommit: trial.eval.overcommit };
        let scoring = Scoring {
            room: (!has_room).then_some(room),
            rubric: rubrics.of(&trial.spec.task.name).clone(),
            spec: trial.spec.clone(),
            context: self.shared.context.clone(),
            backend: rubrics.needs.sandbox.then(|| self.sandboxes.get(&trial.spec.sandbox)),
            may_spend: !self.is_stopping(),
        };
        let monitor = self.new_monitor(&self.state.plan.graph[id.0].name, trial);
        self.tasks.spawn(async move {
            let _slot = slots.acquire().await;
            if let Some(trial_id) = &source.id {
                monitor.begin(trial_id, scoring.context.secrets.redactor());
                monitor.enter(Phase::Scoring, None);
                monitor.set_cost(source.usage.cost_usd);
            }
            let scored = monitor.watch(Box::pin(scoring.run(&source))).await;
            done(Box::new(ScoredRow { source, scored }))
        });
    }

    /// Halts the run if the budget has cancelled a score that one of this run's verdicts may need.
    pub(super) fn after_scoring(&mut self, ScoredRow { source, scored }: &ScoredRow) {
        let only_fills_baseline = source.bought == [Purpose::Fill];
        if scored.status == Status::Cancelled
            && !only_fills_baseline
            && !self.is_stopping()
            && let Some(reason) = self.admission.over_budget()
        {
            self.halt(&format!("no more is spent: {reason}"));
        }
        self.report_remote_warnings();
    }

    fn start_export(&mut self, id: CellId, export: &Export) {
        let rows: Vec<_> =
            export.cells.iter().flat_map(|cell| self.state.rows_of((export.of, *cell))).cloned().collect();
        let context = self.shared.context.clone();
        let settings = export.settings.clone();
        let path = export.path.clone();
        self.tasks.spawn_blocking(move || {
            let source = export::Source { run_id: &context.run_id, rows: rows.iter().collect(), store: &context.store };
            let written = settings.to_file(&source, &path);
            let destination = format!("`{}`", text::path(&path));
            let (outcome, message) = match written {
                Ok(summary) => (Outcome::Passed, summary.lines(&destination).join("; ")),
                Err(error) => (Outcome::Incomplete, format!("cannot write {destination}: {error}")),
            };
            Done::CellEnded { cell: id, outcome, message: Some(message) }
        });
    }

    fn start_command(&mut self, id: CellId, command: &Deferred, output: mpsc::Sender<OutputLine>) {
        let plan = self.state.plan;
        let script = match command.render_command(plan, &|step| self.state.step_view(step)) {
            Ok(script) => script,
            Err(error) => {
                let message = format!("its command cannot be made: {error}");
                return self.state.end_cell(id, Outcome::Incomplete, Some(message));
            }
        };
        let context = self.shared.context.clone();
        let step = &plan.graph[id.0];
        let command = HostCommand {
            script,
            folder: plan.folder().to_owned(),
            log: context.store.root().join(self.state.add_log(id, &context.run_id)),
            label: text::step_and_cell(&step.name, &step.cells[id.1].label).into(),
        };
        let slots = self.command_slots.clone();
        self.tasks.spawn(async move {
            let _slot = slots.acquire().await;
            let (outcome, message) = command.run(context, output).await;
            Done::CellEnded { cell: id, outcome, message }
        });
    }
}
