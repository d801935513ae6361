//! Scores one trial: checks each criterion, reusing stored answers where possible, and combines the values.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::content;
use super::finding::{CriterionError, Finding};
use super::room::{Reserved, Room};
use super::rubric::{Check, Rubric};
use super::subject::Subject;
use crate::model::run::{Criterion as CriterionResult, Row};
use crate::model::trial::Status;
use crate::sandbox::Backend;
use crate::store::FORMAT_VERSION;
use crate::store::scores::Answer;
use crate::trial::Context;
use crate::trial::spec::TrialSpec;
use crate::util::digest::Digest;
use crate::util::text;

/// A criterion's reasoning is shortened to this many characters, because it is stored in every row of the run.
const MAX_REASONING_CHARS: usize = 2000;
/// How often to check on an answer that another task or process is producing.
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Everything that is needed to score one trial.
pub struct Scoring {
    pub rubric: Arc<Rubric>,
    pub spec: Arc<TrialSpec>,
    pub context: Arc<Context>,
    /// The trial's sandbox backend, if the rubric has a command to run.
    pub backend: Option<Arc<dyn Backend>>,
    /// Where a command waits for its share of the machine. It is `None` if the trial still has its own share.
    pub room: Option<Room>,
    /// This is `false` in a run that has stopped, which may only report stored answers.
    pub may_spend: bool,
}

pub struct Scored {
    pub status: Status,
    pub score: Option<f64>,
    pub message: Option<String>,
    pub criteria: Vec<CriterionResult>,
    /// Whether a judge was asked or a command was run.
    pub is_new: bool,
}

impl Scoring {
    /// Scores the trial whose row in its `eval` step is `row`. A trial whose tests gave no score, or whose agent did not
    /// have its chance, gets none here either.
    pub async fn run(&self, row: &Row) -> Scored {
        let mut scored = Scored {
            status: row.status,
            score: None,
            message: row.message.clone(),
            criteria: Vec::new(),
            is_new: false,
        };
        let has_agent_ended = matches!(row.status, Status::Scored | Status::AgentFailed | Status::AgentTimeout);
        if row.status == Status::Tampered {
            // No criterion may reward cheating.
            scored.score = Some(self.rubric.lowest_score());
        } else if row.score.is_some() || (has_agent_ended && !self.spec.task.has_tests()) {
            match self.check_all(row, &mut scored).await {
                Ok(score) => scored.score = Some(score),
                Err(error) => {
                    scored.status = error.status;
                    scored.message = Some(self.redact_and_shorten(&error.message));
                }
            }
        }
        let position =
            |result: &CriterionResult| self.rubric.criteria.iter().position(|known| known.name == result.name);
        scored.criteria.sort_by_key(position);
        scored
    }

    fn redact_and_shorten(&self, message: &str) -> String {
        text::shorten(&self.context.secrets.redactor().text(message), MAX_REASONING_CHARS)
    }

    /// Checks the criteria until one has an error, adds each result to `scored`, and returns the score.
    async fn check_all(&self, row: &Row, scored: &mut Scored) -> Result<f64, CriterionError> {
        let subject = Subject::open(row, &self.spec, &self.context.store, &self.context.secrets)?;
        let mut order: Vec<_> = self.rubric.criteria.iter().enumerate().collect();
        // Free criteria go first. An error leaves the trial without a score, so anything paid before it would be
        // wasted.
        order.sort_by_key(|(_, criterion)| match criterion.check {
            Check::Expression(_) | Check::Answer { .. } | Check::File { .. } | Check::Tool(_) => 0,
            Check::Command(..) => 1,
            Check::Question(..) => 2,
        });
        let mut values = vec![0.0; order.len()];
        for (index, criterion) in order {
            let mut result = CriterionResult {
                name: criterion.name.clone(),
                value: None,
                weight: criterion.weight,
                reasoning: String::new(),
                key: None,
                cost_usd: None,
            };
            match self.check(&criterion.check, &subject, &mut result.key, &mut scored.is_new).await {
                Ok(Finding { value, reasoning, cost_usd }) => {
                    values[index] = if criterion.negate { 1.0 - value } else { value };
                    let reasoning = self.redact_and_shorten(&reasoning);
                    scored.criteria.push(CriterionResult { value: Some(values[index]), reasoning, cost_usd, ..result });
                }
                Err(CriterionError { status, message }) => {
                    scored.criteria.push(CriterionResult { reasoning: self.redact_and_shorten(&message), ..result });
                    return Err(CriterionError {
                        status,
                        message: format!("criterion `{}`: {message}", criterion.name),
                    });
                }
            }
        }
        let score = self.rubric.aggregate(&values);
        if !score.is_finite() {
            return Err(CriterionError::permanent("the criteria add up to no finite number"));
        }
        Ok(score)
    }

    /// Checks one criterion. For a command or a question, sets `key` to the answer's key, and sets `is_new` if the
    /// answer was not stored. Both are set even if the check then fails.
    async fn check(
        &self,
        check: &Check,
        subject: &Subject<'_>,
        key: &mut Option<Digest>,
        is_new: &mut bool,
    ) -> Result<Finding, CriterionError> {
        let (answer, scale) = match check {
            Check::Expression(expression) => return expression.evaluate(subject, &self.rubric.cells),
            Check::Answer { part, patterns } => {
                return Ok(content::check(&subject.answer()?, part, patterns, subject.secrets));
            }
            Check::File { path, part, patterns } => {
                return Ok(match subject.file(path)? {
                    Some(stored) => content::check(&stored, part, patterns, subject.secrets),
                    None => Finding::binary(false, "there is no such file".into()),
                });
            }
            Check::Tool(wanted) => return Ok(wanted.check(subject.reported_trajectories()?, subject.secrets)),
            Check::Command(command, scale) => {
                let key = *key.insert(command.key(*scale, subject));
                // A trial of `chat` may be shared, but a command's result on `local` still depends on this machine.
                let ran_on_host = self.spec.agent.is_chat() && self.spec.sandbox.kind() == "local";
                let answer = match self.context.store.answer(&key)? {
                    Some(stored) => stored,
                    None => {
                        // The machine is reserved before the answer is locked. Otherwise a trial that holds the machine
                        // could wait for that lock for ever.
                        let _reserved = self.reserve_machine().await;
                        let run = command.run(*scale, subject, self.backend.as_deref(), &self.context);
                        self.cached_answer(key, self.spec.is_private || ran_on_host, is_new, run).await?
                    }
                };
                (answer, scale)
            }
            Check::Question(question, scale) => {
                let request = question.request(*scale, subject)?;
                let key = *key.insert(question.judge.key(&request));
                let ask = question.judge.ask(&request, *scale, question.timeout, &self.context);
                (self.cached_answer(key, self.spec.is_private, is_new, ask).await?, scale)
            }
        };
        let Some(value) = scale.normalise(answer.value) else {
            let (low, high) = scale.bounds();
            return Err(CriterionError::permanent(format!(
                "{} is not on the scale from {low} to {high}",
                answer.value
            )));
        };
        Ok(Finding { value, reasoning: answer.reasoning, cost_usd: answer.cost_usd })
    }

    /// Waits for a share of the machine, unless the trial still has one or the run may start no command.
    async fn reserve_machine(&self) -> Option<Reserved> {
        let room = self.room.as_ref().filter(|_| self.may_spend)?;
        room.reserve(self.backend.as_deref()?, &self.spec).await
    }

    /// Returns the stored answer for `key`, or else awaits `produce` and stores its result. The key is locked in the
    /// meantime, so each answer is paid for only once.
    async fn cached_answer(
        &self,
        key: Digest,
        is_private: bool,
        is_new: &mut bool,
        produce: impl Future<Output = Result<Finding, CriterionError>>,
    ) -> Result<Answer, CriterionError> {
        let store = &self.context.store;
        let mut has_waited = false;
        let _lock = loop {
            if let Some(answer) = store.answer(&key)? {
                return Ok(answer);
            }
            if self.context.cancel.is_cancelled() {
                return Err(CriterionError::cancelled("the run was interrupted"));
            }
            if let Some(lock) = store.try_lock(&format!("score-{key}"))? {
                break lock;
            }
            if !has_waited {
                tracing::info!("waiting for another step or run that is scoring the same answer");
                has_waited = true;
            }
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
        };
        self.context.with_remote_store(move |store| store.or_warn(store.pull_answers(Some(&key)))).await;
        if let Some(answer) = store.answer(&key)? {
            return Ok(answer);
        }
        if !self.may_spend {
            return Err(CriterionError::cancelled("the run was stopped"));
        }
        *is_new = true;
        let Finding { value, reasoning, cost_usd } = Box::pin(produce).await?;
        let answer = Answer {
            format_version: FORMAT_VERSION,
            key,
            value,
            reasoning: self.redact_and_shorten(&reasoning),
            cost_usd,
            made_at: Timestamp::now(),
            private: is_private,
        };
        store.save_answer(&answer)?;
        self.context.with_remote_store(move |store| store.or_warn(store.push_answer(&key))).await;
        Ok(answer)
    }
}
