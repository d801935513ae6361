//! Reads what an agent says that it used.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::usage::Usage;

/// The totals of an ATIF trajectory.
#[derive(Deserialize)]
struct Trajectory {
    final_metrics: Option<Totals>,
}

#[derive(Default, Deserialize)]
struct Totals {
    total_prompt_tokens: Option<u64>,
    total_cached_tokens: Option<u64>,
    total_completion_tokens: Option<u64>,
    total_cost_usd: Option<f64>,
}

#[derive(Debug, thiserror::Error)]
pub enum BadUsage {
    #[error("the agent's `{0}` cannot be read, so its usage is unknown: {1}")]
    Unreadable(&'static str, serde_json::Error),
    #[error("the agent reports a negative cost, so its usage is unknown")]
    NegativeCost,
}

/// From `usage.json` in the agent's collected logs, or else from its `trajectory.json`.
pub fn read_usage(logs: &Path) -> Result<Usage, BadUsage> {
    let usage = match read(logs, "usage.json")? {
        Some(usage) => usage,
        None => {
            let totals =
                read::<Trajectory>(logs, "trajectory.json")?.and_then(|read| read.final_metrics).unwrap_or_default();
            Usage {
                input_tokens: totals.total_prompt_tokens,
                cached_tokens: totals.total_cached_tokens,
                output_tokens: totals.total_completion_tokens,
                cost_usd: totals.total_cost_usd,
            }
        }
    };
    if usage.cost_usd.is_some_and(|cost| cost < 0.0) { Err(BadUsage::NegativeCost) } else { Ok(usage) }
}

fn read<T: DeserializeOwned>(logs: &Path, name: &'static str) -> Result<Option<T>, BadUsage> {
    let Ok(file) = File::open(logs.join(name)) else { return Ok(None) };
    serde_json::from_reader(BufReader::new(file)).map(Some).map_err(|error| BadUsage::Unreadable(name, error))
}
