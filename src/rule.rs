//! What a gate asks of a cell: `plan` reads it from the pipeline, and `gate` applies it.

use std::fmt;

#[derive(Clone, Debug)]
pub struct Threshold {
    pub metric: Metric,
    pub min: Option<f64>,
    pub max: Option<f64>,
    /// The share of trials that may lack the metric.
    pub max_missing: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Mean,
    PassAt(u32),
    /// US dollars a trial.
    Cost,
    /// The agent's seconds a trial.
    Duration,
}

impl Metric {
    pub fn parse(text: &str) -> Option<Self> {
        match text {
            "mean" => Some(Self::Mean),
            "cost" => Some(Self::Cost),
            "duration" => Some(Self::Duration),
            _ => text.strip_prefix("pass@")?.parse().ok().filter(|k| *k > 0).map(Self::PassAt),
        }
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mean => f.write_str("mean"),
            Self::PassAt(k) => write!(f, "pass@{k}"),
            Self::Cost => f.write_str("cost"),
            Self::Duration => f.write_str("duration"),
        }
    }
}
