//! The compiled pipeline as data: the plan, its steps, their cells, and the work that each cell does.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::SignedDuration;
use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed, Walker};

use super::deferred::{Condition, Deferred};
use super::part::Part;
use crate::export;
use crate::manifest::spec::RetryWait;
use crate::model::metadata;
use crate::model::rule::{HistoryRules, Threshold};
use crate::model::run::{CellValues, Overrides, Shard, StepKind, TaskGroup};
use crate::model::secret::Guessed;
use crate::score::Rubrics;
use crate::trial::spec::TrialSpec;
use crate::util::diagnostic::{Diagnostic, Span};
use crate::util::git::LazyCheckout;

/// How many trials run at once in a sandbox whose entry sets no `concurrency`.
pub const DEFAULT_CONCURRENCY: u32 = 4;

pub struct Plan {
    pub name: String,
    /// The canonical path of the pipeline file.
    pub path: PathBuf,
    pub checkout: LazyCheckout,
    /// The steps, in the file's order. An edge leads from a step to a step that needs it.
    pub graph: DiGraph<Step, ()>,
    /// The host variables to treat as secret.
    pub secrets: BTreeSet<String>,
    /// The values that look like secrets but were not declared as secrets.
    pub guessed: Guessed,
    /// The host folders that no sandbox may see.
    pub hidden: Vec<PathBuf>,
    /// Notes for the user on the chosen sandboxes, guessed secrets and unpinned images.
    pub notes: Vec<String>,
    pub budget_usd: Option<f64>,
    /// The shard that this invocation runs, and the steps whose trials are split among the shards.
    pub shard: Option<(Shard, HashSet<NodeIndex>)>,
    /// Set if the plan has been narrowed to some of the pipeline's trials.
    pub part: Option<Part>,
    /// The version that each agent's `version: latest` resolved to.
    pub latest: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Step {
    pub name: String,
    pub kind: StepKind,
    /// The name under which the step's history is kept, if that differs from the step's name.
    pub history: Option<String>,
    pub cells: Vec<Cell>,
    /// The `run` steps that must end before this step's files are final.
    pub waits_for: Vec<String>,
    /// The first error in this step's files, if the error was tolerated because a `run` step comes first.
    pub file_error: Option<String>,
    pub stage: Stage,
}

/// When a step runs, relative to the stage that this plan was compiled for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// The step ran in an earlier stage.
    Ended,
    Now,
    Later,
}

/// One combination of a matrix's values. A step with no matrix has one cell.
#[derive(Clone)]
pub struct Cell {
    pub values: CellValues,
    pub label: String,
    pub condition: Condition,
    pub work: Work,
}

#[derive(Clone)]
pub enum Work {
    Eval(Eval),
    Score(Score),
    Gate(Gate),
    Export(Export),
    Run(Deferred),
}

#[derive(Clone)]
pub struct Eval {
    /// The dataset's name.
    pub suite: String,
    pub agent: ConcurrencyPool,
    pub sandbox: ConcurrencyPool,
    /// A trial reserves its task's CPUs and memory divided by this factor.
    pub overcommit: f64,
    /// One spec for each task.
    pub specs: Vec<Arc<TrialSpec>>,
    pub attempts: u32,
    pub retries: u32,
    pub retry_wait: RetryWait,
    /// What the step changes of its tasks' limits and instructions.
    pub overrides: Arc<Overrides>,
    /// How old a reused trial may be at the start of the run. `None` allows any age.
    pub max_age: Option<SignedDuration>,
    /// The names of the variables that the step adds to its tasks' environments.
    pub added_env: Vec<String>,
    /// The literal values that the step gives to variables of its tasks and their tests.
    pub added_values: Vec<(String, String)>,
    pub reward: Option<String>,
    pub missing_reward_is_zero: bool,
    /// The dataset's criteria, if its tasks have no tests.
    pub criteria: Option<DatasetCriteria>,
}

#[derive(Clone)]
pub struct DatasetCriteria {
    pub rubrics: Arc<Rubrics>,
    /// Where the dataset names its judge, or else where the dataset is written.
    pub span: Span,
}

/// An agent or sandbox entry, seen as a concurrency limit. The limit holds across all steps.
#[derive(Clone)]
pub struct ConcurrencyPool {
    pub name: String,
    pub concurrency: Option<u32>,
    pub span: Span,
}

#[derive(Clone)]
pub struct Score {
    /// The `eval` step that is scored. `cell` is the index of the scored cell in that step.
    pub of: NodeIndex,
    pub cell: usize,
    pub rubrics: Arc<Rubrics>,
    /// The limit for the whole step, not for each cell.
    pub concurrency: u32,
    pub span: Span,
}

#[derive(Clone)]
pub struct Export {
    pub of: NodeIndex,
    pub cells: Vec<usize>,
    pub settings: export::Export,
    pub path: PathBuf,
    pub span: Span,
}

#[derive(Clone)]
pub struct Gate {
    pub of: NodeIndex,
    /// The indices of the cells of `of` that the gate is evaluated on.
    pub cells: Vec<usize>,
    /// `None` if the gate has neither `tasks` nor `per`, and so evaluates whole cells.
    pub tasks: Option<GatedTasks>,
    pub thresholds: Vec<Threshold>,
    pub history: Arc<HistoryRules>,
    /// The seed for shuffling the tasks, if the gate stops its cells early.
    pub stop_early: Option<u64>,
    /// Where the gate is written.
    pub span: Span,
}

/// The tasks that a gate with `tasks` or `per` evaluates.
#[derive(Clone, Default)]
pub struct GatedTasks {
    /// The groups of each gated cell, by the cell's index.
    pub groups: BTreeMap<usize, Arc<[TaskGroup]>>,
    /// The names of the tasks that are in any group.
    pub selected: HashSet<String>,
    /// The names of the tasks that `exclude` takes out of the gate.
    pub excluded: HashSet<String>,
}

impl Gate {
    /// Returns the groups of the gated cell with this index, or `None` if the gate evaluates whole cells.
    pub fn groups_of(&self, cell: usize) -> Option<Arc<[TaskGroup]>> {
        self.tasks.as_ref()?.groups.get(&cell).cloned()
    }

    /// Whether the gate evaluates the task in any of its cells.
    pub fn selects(&self, task: &str) -> bool {
        self.tasks.as_ref().is_none_or(|tasks| tasks.selected.contains(task))
    }

    /// Whether the gate evaluates the task in the cell with this index.
    pub fn selects_in(&self, cell: usize, task: &str) -> bool {
        self.groups_of(cell).is_none_or(|groups| groups.iter().any(|group| group.tasks.contains(task)))
    }

    /// Whether the gate decides what a missing score of the task means: it either evaluates the task, or excludes it by
    /// name, which puts the task in quarantine.
    pub fn answers_for(&self, task: &str) -> bool {
        self.selects(task) || self.tasks.as_ref().is_some_and(|tasks| tasks.excluded.contains(task))
    }
}

impl Plan {
    /// Returns the steps that `step` needs directly, in the file's order.
    pub fn needs(&self, step: NodeIndex) -> Vec<NodeIndex> {
        let mut needs: Vec<_> = self.graph.neighbors_directed(step, Direction::Incoming).collect();
        needs.sort();
        needs
    }

    pub fn gates(&self) -> impl Iterator<Item = &Gate> {
        all_cells(&self.graph).filter_map(Cell::gate)
    }

    /// Returns each gate that may run, with its step and the index of its cell.
    pub fn gates_that_may_run(&self) -> impl Iterator<Item = ((NodeIndex, usize), &Gate)> {
        let cells = self.graph.node_indices().flat_map(|step| {
            self.graph[step].cells.iter().enumerate().map(move |(number, cell)| ((step, number), cell))
        });
        cells.filter(|(_, cell)| cell.may_run()).filter_map(|(id, cell)| Some((id, cell.gate()?)))
    }

    /// Returns each cell that a gate with `stop_early` may cut short, with that gate.
    pub fn early_stopping_gates(&self) -> impl Iterator<Item = ((NodeIndex, usize), &Gate)> {
        // Only gates without an `if` count: a gate that is skipped would leave its cell cut short and without a
        // verdict.
        let unconditional = all_cells(&self.graph).filter(|cell| matches!(cell.condition, Condition::Always));
        let gates = unconditional.filter_map(Cell::gate).filter(|gate| gate.stop_early.is_some());
        let cells = gates.flat_map(|gate| gate.cells.iter().map(move |cell| ((gate.of, *cell), gate)));
        cells.filter(|(cell, _)| !self.is_exported(*cell))
    }

    /// Returns the `eval` cell whose trials this cell has rows for. For an `eval` cell, that is the cell itself.
    pub fn source_of(&self, (step, cell): (NodeIndex, usize)) -> (NodeIndex, usize) {
        self.graph[step].cells[cell].score().map_or((step, cell), |score| (score.of, score.cell))
    }

    /// Whether an `export` step reads this cell.
    pub fn is_exported(&self, cell: (NodeIndex, usize)) -> bool {
        exporter_of(&self.graph, cell).is_some()
    }

    fn cells_that_may_run(&self) -> impl Iterator<Item = &Cell> {
        all_cells(&self.graph).filter(|cell| cell.may_run())
    }

    /// Returns the `eval` cells that may run.
    pub fn evals(&self) -> impl Iterator<Item = &Eval> {
        self.cells_that_may_run().filter_map(Cell::eval)
    }

    /// Returns the `score` cells that may run.
    pub fn scores(&self) -> impl Iterator<Item = &Score> {
        self.cells_that_may_run().filter_map(Cell::score)
    }

    pub fn specs(&self) -> impl Iterator<Item = &Arc<TrialSpec>> {
        self.evals().flat_map(|eval| &eval.specs)
    }

    /// Returns the trial specs of the cells that may run in the current stage.
    pub fn specs_of_stage(&self) -> impl Iterator<Item = &Arc<TrialSpec>> {
        let cells = self.graph.node_weights().filter(|step| step.stage == Stage::Now).flat_map(|step| &step.cells);
        cells.filter(|cell| cell.may_run()).filter_map(Cell::eval).flat_map(|eval| &eval.specs)
    }

    /// Changes the specs of the steps that have not ended. `change` also gets the name of the reward that scores them.
    pub fn change_specs(&mut self, change: impl Fn(&mut TrialSpec, Option<&str>)) {
        let steps = self.graph.node_weights_mut().filter(|step| step.stage != Stage::Ended);
        for cell in steps.flat_map(|step| &mut step.cells) {
            let Work::Eval(eval) = &mut cell.work else { continue };
            for spec in &mut eval.specs {
                change(Arc::make_mut(spec), eval.reward.as_deref());
            }
        }
    }

    /// If the plan is a diagnosis, gives its trials keys that only the run `run_id` looks up.
    pub fn key_diagnosis(&mut self, run_id: &str) {
        if self.part.as_ref().is_some_and(|part| part.record.diagnosis) {
            self.change_specs(|spec, _| spec.diagnosis = Some(run_id.to_owned()));
        }
    }

    /// Checks that some task has this key in its metadata. Any key passes while a `run` step may yet add tasks.
    pub fn check_metadata_key(&self, key: &str) -> Result<(), Diagnostic> {
        if self.graph.node_weights().any(|step| step.kind == StepKind::Eval && !step.waits_for.is_empty()) {
            return Ok(());
        }
        metadata::check_key(key, self.specs().flat_map(|spec| spec.task.config.metadata.keys()).map(String::as_str))
    }

    /// Returns the folder that `run` steps start in.
    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }
}

impl Step {
    /// Whether any of the step's cells may run.
    pub(super) fn may_run(&self) -> bool {
        self.cells.iter().any(Cell::may_run)
    }
}

impl Cell {
    /// Returns `false` if the cell is already known to be skipped.
    pub(super) fn may_run(&self) -> bool {
        !matches!(self.condition, Condition::Never(_))
    }

    pub fn score(&self) -> Option<&Score> {
        match &self.work {
            Work::Score(score) => Some(score),
            _ => None,
        }
    }

    /// Returns the `eval` work whose trials this cell has rows for, or `None` if the cell has no rows.
    pub fn source_eval<'a>(&'a self, graph: &'a DiGraph<Step, ()>) -> Option<&'a Eval> {
        self.score().map_or(self, |score| &graph[score.of].cells[score.cell]).eval()
    }

    /// Returns the rubrics that give this cell's rows their scores, if criteria do.
    pub fn rubrics(&self) -> Option<&Rubrics> {
        match &self.work {
            Work::Score(score) => Some(&score.rubrics),
            Work::Eval(eval) => Some(&eval.criteria.as_ref()?.rubrics),
            Work::Gate(_) | Work::Export(_) | Work::Run(_) => None,
        }
    }

    pub fn gate(&self) -> Option<&Gate> {
        match &self.work {
            Work::Gate(gate) => Some(gate),
            _ => None,
        }
    }

    pub fn eval(&self) -> Option<&Eval> {
        match &self.work {
            Work::Eval(eval) => Some(eval),
            _ => None,
        }
    }
}

pub(super) fn all_cells(graph: &DiGraph<Step, ()>) -> impl Iterator<Item = &Cell> {
    graph.node_weights().flat_map(|step| &step.cells)
}

/// Returns every step that `step` needs, directly or through other steps.
pub(super) fn ancestors<N>(graph: &DiGraph<N, ()>, step: NodeIndex) -> Vec<NodeIndex> {
    Dfs::new(Reversed(graph), step).iter(Reversed(graph)).skip(1).collect()
}

/// Returns the name of the first `export` step that may read this cell.
pub(super) fn exporter_of(graph: &DiGraph<Step, ()>, (step, cell): (NodeIndex, usize)) -> Option<&str> {
    let exports_cell = |candidate: &Cell| match &candidate.work {
        Work::Export(export) => export.of == step && export.cells.contains(&cell) && candidate.may_run(),
        _ => false,
    };
    graph.node_weights().find(|other| other.cells.iter().any(exports_cell)).map(|other| other.name.as_str())
}
