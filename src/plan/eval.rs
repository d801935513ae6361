//! Compiles a cell of an `eval` step into jobs.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, SpanRelativeTo};

use super::placement::{self, Choice};
use super::{Cell, Compiler, Draft, Eval, MAX_TRIALS, Pool, key};
use crate::agent::{Agent, Kind};
use crate::dataset::Task;
use crate::diagnostic::{Diagnostic, Severity};
use crate::digest::Digest;
use crate::job::Job;
use crate::manifest::node::{Field, Kind as NodeKind, Node, Scalar};
use crate::manifest::{self, spec, template};
use crate::secret::Env;
use crate::text;
use crate::tree::Depth;

impl Compiler<'_> {
    pub(super) fn eval(&mut self, draft: &Draft, body: &Node) -> Option<Eval> {
        let (spec, node) =
            manifest::read::<spec::Eval>(body, &["steps", &draft.step.key, "eval"], draft.scope, self.diagnostics);
        let spec = spec?;
        let [dataset, agent, model, sandbox] =
            ["dataset", "agent", "model", "sandbox"].map(|key| self.field_or_axis(key, body, &node, draft));
        for (key, name) in [("dataset", &dataset), ("agent", &agent)] {
            if name.is_none() && !node.has_errors() {
                let error =
                    Diagnostic::error(format!("step `{}` needs `{key}`", draft.step.key)).at(&draft.step.key_span);
                self.diagnostics.push(error.hint("set it under `eval`, or make it an axis of `matrix`"));
            }
        }
        let sandbox =
            sandbox.unwrap_or_else(|| Node::new(&draft.step.key_span, NodeKind::Scalar(Scalar::string("docker"))));
        let model = model.and_then(|model| model.text().map(str::to_owned));

        // All are read before any is missed, so that each reports its errors.
        let tasks = dataset.as_ref().and_then(|name| self.entries.dataset(name, draft.scope, self.diagnostics));
        let agent =
            agent.and_then(|name| Some((self.entries.agent(&name, model, draft.scope, self.diagnostics)?, name)));
        let sandbox = self.entries.sandbox(&sandbox, draft.scope, self.diagnostics);
        let max_age = self.diagnostics.keep(max_age(node.get("cache")));
        let (tasks, ((agent, agent_pool), agent_name), (choice, sandbox_pool)) = (tasks?, agent?, sandbox?);

        let attempts = spec.attempts.unwrap_or(1);
        self.trials += tasks.len() * attempts as usize;
        if self.trials > MAX_TRIALS {
            self.diagnostics.push(
                Diagnostic::error(format!("this pipeline has more than {MAX_TRIALS} trials")).at(&draft.step.key_span),
            );
            return None;
        }
        let agent = Arc::new(agent);
        let jobs = tasks
            .iter()
            .filter_map(|task| self.job(task, &agent, &agent_name, &choice, &sandbox_pool))
            .map(Arc::new)
            .collect();
        let eval = Eval {
            suite: dataset?.text()?.to_owned(),
            agent: agent_pool,
            sandbox: sandbox_pool,
            jobs,
            attempts,
            max_age: max_age?,
            reward: spec.reward,
            missing_reward_is_zero: spec.on_missing_reward == Some(spec::OnMissingReward::Zero),
        };
        (!node.has_errors()).then_some(eval)
    }

    /// A field of `eval`, which an axis of the same name fills.
    fn field_or_axis(&mut self, key: &str, written: &Node, rendered: &Node, draft: &Draft) -> Option<Node> {
        let axis = draft.axes.get(key);
        let error = match (rendered.get(key), axis) {
            (Some(field), Some(axis))
                if field.text() != axis.text() && written.get(key).and_then(template::source).is_none() =>
            {
                Diagnostic::error(format!("`{key}` is set both here and by the matrix"))
                    .at(&field.span)
                    .hint("remove one of the two")
            }
            (None, Some(axis)) if axis.scalar().is_none() => {
                Diagnostic::error(format!("each value of the axis `{key}` must be text")).at(&axis.span)
            }
            (field, axis) => {
                return field
                    .or(axis)
                    .filter(|node| node.scalar().is_none_or(|scalar| !scalar.value.is_null()))
                    .cloned();
            }
        };
        self.diagnostics.push(error);
        Some(Node::new(&rendered.span, NodeKind::Broken))
    }

    fn job(
        &mut self,
        task: &Arc<Task>,
        agent: &Arc<Agent>,
        agent_name: &Node,
        choice: &Choice,
        sandbox: &Pool,
    ) -> Option<Job> {
        let is_oracle = matches!(agent.kind, Kind::Oracle);
        if is_oracle && task.solution.is_none() {
            let message = format!("task `{}` has no `solution/solve.sh` for the oracle", text::path(&task.dir));
            self.diagnostics.push(Diagnostic::error(message).at(&agent_name.span));
        }
        if let Some(secret) = exposed_part(agent, task) {
            let error = Diagnostic::error(format!("this agent's `files` hold `{secret}`, which no agent may see"))
                .at(&agent_name.span);
            self.diagnostics.push(
                error.hint("move the agent to a folder of its own, or list the tasks in its `.evalwrightignore`"),
            );
            return None;
        }
        let needs = placement::needs(task)?;
        let sandbox = self.entries.placement.place(task, &needs, choice, &sandbox.span, self.diagnostics);
        // `check` is for machines that are not set up to run.
        let severity = if self.entries.depth == Depth::Names { Severity::Warning } else { Severity::Error };
        let mut resolve = |variables: &crate::dataset::Variables| {
            variables.resolve(&self.entries.declared_secrets, |mut unset| {
                unset.severity = severity;
                self.diagnostics.push(unset);
            })
        };
        Some(Job {
            environment_env: resolve(&task.config.environment.env),
            solution_env: if is_oracle { resolve(&task.config.solution_env) } else { Env::new() },
            verifier_env: resolve(&task.config.verifier.env),
            task: task.clone(),
            agent: agent.clone(),
            sandbox,
            needs,
        })
    }
}

/// The task's tests or solution, if they lie among the agent's files.
fn exposed_part(agent: &Agent, task: &Task) -> Option<String> {
    let Kind::Command { files: Some(files), .. } = &agent.kind else { return None };
    let is_listed = |path: &std::path::PathBuf| {
        path.strip_prefix(&files.root).is_ok_and(|below| files.listing.contains_key(&*below.to_string_lossy()))
    };
    ["tests/test.sh", "solution/solve.sh"]
        .into_iter()
        .map(|part| task.dir.join(part))
        .find(is_listed)
        .map(|path| text::path(&path))
}

fn max_age(cache: Option<&Node>) -> Result<Option<SignedDuration>, Diagnostic> {
    if let Some(enabled) = cache.and_then(Node::scalar) {
        return Ok((enabled.lenient() == false).then_some(SignedDuration::ZERO));
    }
    let Some((text, span)) =
        cache.and_then(|cache| cache.get("max_age")).and_then(|age| Some((age.text()?, &age.span)))
    else {
        return Ok(None);
    };
    let age = text.parse::<jiff::Span>().and_then(|age| age.to_duration(SpanRelativeTo::days_are_24_hours()));
    let invalid = || {
        Diagnostic::error(format!("`{text}` is no length of time"))
            .at(span)
            .hint("write it like `90m`, `12h`, `6d` or `2w`")
    };
    age.ok().filter(|age| !age.is_negative()).map(Some).ok_or_else(invalid)
}

/// The error for the first two cells of a step that would be the same trials, scored the same way.
pub(super) fn equal_cells(step: &Field, cells: &[Cell]) -> Option<Diagnostic> {
    let matrix = step.value.field("matrix").filter(|_| cells.len() > 1)?;
    let mut seen = HashMap::new();
    let (first, second) = cells.iter().find_map(|cell| {
        let eval = cell.eval().filter(|eval| !eval.jobs.is_empty())?;
        let keys: Vec<_> = eval.jobs.iter().map(|job| key::inputs(job, 1).key().whole).collect();
        let identity = Digest::of_json(&(keys, eval.attempts, &eval.reward, eval.missing_reward_is_zero));
        Some((seen.insert(identity, cell)?, cell))
    })?;
    let axes: Vec<_> = second
        .values
        .iter()
        .filter(|(axis, value)| first.values.get(*axis) != Some(value))
        .map(|(axis, _)| axis)
        .collect();
    let span = axes.first().and_then(|axis| matrix.value.field(axis)).map_or(&matrix.key_span, |axis| &axis.key_span);
    let error = Diagnostic::error(format!(
        "the cells `{}` and `{}` are the same trials: {} changes nothing",
        first.label,
        second.label,
        text::names(&axes)
    ));
    Some(error.at(span).hint("read the axis as `matrix.NAME` in the step or its agent, or `exclude` one of the cells"))
}
