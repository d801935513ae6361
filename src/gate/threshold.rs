//! The threshold rule.

use super::early::Watch;
use super::figures::figure;
use crate::rule::{Metric, Threshold};
use crate::stats::{self, SLACK};
use crate::store::run::{GateResult, Outcome, Row};
use crate::store::trial::Status;
use crate::text;

/// The verdict of the step `gate` on the rows of one cell; `None` if there is no row.
pub fn judge(gate: &str, rule: &Threshold, rows: &[&Row]) -> Option<GateResult> {
    let first = rows.first()?;
    let figure = figure(rows, rule.metric);
    let (total, missing) = (rows.len(), rows.len() - figure.trials);
    let cached = rows.iter().filter(|row| row.cached).count();
    let metric = rule.metric;

    let complete = figure.value.filter(|_| missing as f64 / total as f64 <= rule.max_missing + SLACK);
    let (status, verdict, message) = match complete {
        None => {
            let lacking = match metric {
                Metric::Cost => "no score or no known cost",
                Metric::PassAt(2..) => "too few scores of the task",
                _ => "no score",
            };
            let allowed = if figure.value.is_some() {
                format!(", and `max_missing` is {}", rule.max_missing)
            } else {
                String::new()
            };
            (
                Outcome::Incomplete,
                "incomplete",
                format!("{metric}: {lacking} for {missing} of {}{allowed}", text::count(total, "trial")),
            )
        }
        Some(value) => {
            let (status, verdict, comparison) = compare(value, rule);
            let shown = distinct(value, rule);
            let grounds = format!("{} of {}, {cached} cached", figure.trials, text::count(total, "trial"));
            (status, verdict, format!("{metric} {shown} is {comparison} ({grounds})"))
        }
    };
    Some(GateResult {
        step: gate.to_owned(),
        rule: "threshold".into(),
        of: first.step.clone(),
        cell: first.cell.clone(),
        target: first.target.clone(),
        verdict: verdict.into(),
        status,
        message,
        metric: metric.to_string(),
        value: figure.value,
        min: rule.min,
        max: rule.max,
        total,
        missing,
        cached,
        details: serde_json::Value::Null,
    })
}

fn compare(value: f64, rule: &Threshold) -> (Outcome, &'static str, String) {
    match (rule.min, rule.max) {
        (Some(min), _) if value < min - SLACK => (Outcome::Failed, "too_low", format!("below the minimum, {min}")),
        (_, Some(max)) if value > max + SLACK => (Outcome::Failed, "too_high", format!("above the maximum, {max}")),
        (min, max) => {
            let limits = [min.map(|min| format!("at least {min}")), max.map(|max| format!("at most {max}"))];
            (Outcome::Passed, "within", limits.into_iter().flatten().collect::<Vec<_>>().join(" and "))
        }
    }
}

/// With enough digits that the number shown gets the verdict that the value got.
fn distinct(value: f64, rule: &Threshold) -> String {
    let verdict = |value| compare(value, rule).1;
    let mut forms = (3..12).map(|digits| format!("{value:.digits$}"));
    forms.find(|shown| shown.parse().map(verdict) == Ok(verdict(value))).unwrap_or_else(|| value.to_string())
}

/// Replaces the verdict on the trials that ran by the one that was settled for all. `rows` include the skipped.
pub fn settle_early(result: &mut GateResult, watch: &Watch, seed: u64, rows: &[&Row]) {
    let skipped = rows.iter().filter(|row| row.status == Status::Skipped).count();
    let Some(verdict) = watch.verdict().filter(|_| skipped > 0 && result.status != Outcome::Incomplete) else { return };
    let saved = |read: fn(&Row) -> Option<f64>| {
        stats::mean(rows.iter().filter_map(|row| read(row))).map(|each| each * skipped as f64)
    };
    let (seconds, dollars) = (saved(|row| row.duration_sec), saved(|row| row.usage.cost_usd));
    let about = [seconds.map(text::seconds), dollars.map(|dollars| format!("${dollars:.2}"))]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(" and ");
    let (status, side) = match verdict {
        "too_low" => (Outcome::Failed, "below the minimum"),
        "too_high" => (Outcome::Failed, "above the maximum"),
        _ => (Outcome::Passed, "within its limits"),
    };
    let (tasks, trials) = (text::count(watch.order.len(), "task"), text::count(skipped, "trial"));
    result.message = format!(
        "the mean is {side}, as was settled after {} of {tasks}; that saved {trials}, about {about}",
        watch.seen
    );
    (result.status, result.verdict) = (status, verdict.to_owned());
    result.details = serde_json::json!({"stopped_early": true, "seed": seed, "settled_after_tasks": watch.seen, "saved_trials": skipped, "saved_sec": seconds, "saved_usd": dollars});
}
