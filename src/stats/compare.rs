//! Whether a candidate is worse than its baseline: a paired t-test over tasks.

use serde::Serialize;

use super::student::{chance_below, reach};
use super::{SLACK, Sample, Sense, flip_variance, mean};

#[derive(Clone, Copy)]
pub struct Settings {
    pub alpha: f64,
    /// The plain rule's limit.
    pub max_drop: f64,
    /// A smaller change is never reported.
    pub min_change: f64,
    /// The drop that `no_regression` rules out.
    pub margin: f64,
    /// How much a whole run's mean moves from day to day.
    pub run_sd: f64,
    pub sense: Sense,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Regressed,
    Improved,
    NoRegression,
    Inconclusive,
    /// Both sides are the same executions.
    Unchanged,
}

#[derive(Clone, Serialize)]
pub struct Comparison {
    pub baseline_mean: Option<f64>,
    pub candidate_mean: Option<f64>,
    pub delta: Option<f64>,
    pub se: Option<f64>,
    pub p_worse: Option<f64>,
    pub interval: Option<[f64; 2]>,
    pub detectable_drop: Option<f64>,
    pub test_verdict: Verdict,
    pub threshold_verdict: Verdict,
}

/// `pairs` are each task's baseline and candidate. `covers` tells whether at least half of the baseline's
/// tasks have a partner.
pub fn analyse(pairs: &[[Sample; 2]], covers: bool, settings: Settings) -> Comparison {
    let [baseline_mean, candidate_mean] = [0, 1].map(|side| mean(pairs.iter().map(|pair| pair[side].mean())));
    let changes = || pairs.iter().map(|[baseline, candidate]| candidate.mean() - baseline.mean());
    let (sign, scale, delta) = (settings.sense.sign(), settings.sense.scale(baseline_mean), mean(changes()));
    let mut result = Comparison {
        baseline_mean,
        candidate_mean,
        delta,
        se: None,
        p_worse: None,
        interval: None,
        detectable_drop: None,
        test_verdict: Verdict::Inconclusive,
        threshold_verdict: match delta {
            Some(delta) if -sign * delta > settings.max_drop * scale + SLACK => Verdict::Regressed,
            Some(_) if covers => Verdict::NoRegression,
            _ => Verdict::Inconclusive,
        },
    };
    let Some(delta) = delta.filter(|_| pairs.len() >= 2) else { return result };
    let (n, min_change, gain) = (pairs.len() as f64, settings.min_change * scale, sign * delta);
    let squares = flip_variance(pairs.iter().flatten(), settings.sense)
        + changes().map(|change| (change - delta).powi(2)).sum::<f64>();
    let se = (squares / (n * (n - 1.0)) + 2.0 * (settings.run_sd * scale).powi(2)).sqrt();
    let (p, (half, detectable)) = (chance_below(gain, se, n - 1.0), reach(se, n - 1.0, settings.alpha));
    result.test_verdict = match () {
        () if !covers => Verdict::Inconclusive,
        () if p <= settings.alpha && gain <= SLACK - min_change => Verdict::Regressed,
        () if 1.0 - p <= settings.alpha && gain >= min_change - SLACK => Verdict::Improved,
        () if gain - half > SLACK - settings.margin * scale => Verdict::NoRegression,
        () => Verdict::Inconclusive,
    };
    Comparison {
        se: Some(se),
        p_worse: Some(p),
        interval: Some([delta - half, delta + half]),
        detectable_drop: Some(detectable.max(min_change)),
        ..result
    }
}
