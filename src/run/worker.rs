//! One turn of one trial, on a task of its own.

use std::sync::Arc;

use jiff::SignedDuration;

use crate::job::Job;
use crate::plan::cache::{Found, Freshness};
use crate::plan::key;
use crate::sandbox::Backend;
use crate::store;
use crate::store::trial::Trial;
use crate::trial::{self, Context, Ended};

/// What every turn needs.
#[derive(Clone)]
pub struct Shared {
    pub context: Arc<Context>,
    pub freshness: Freshness,
}

pub enum Turn {
    Ended(Ended),
    /// Another step or process has made it since the run began.
    Reused(Box<Trial>),
    /// Another step or process is making it now.
    Busy,
}

/// Equal keys execute once: the key is locked, and looked up again, before anything is spent.
pub async fn take_turn(
    shared: Shared,
    backend: Arc<dyn Backend>,
    job: Arc<Job>,
    attempt: u32,
    max_age: Option<SignedDuration>,
) -> Result<Turn, store::Error> {
    let Shared { context, freshness } = shared;
    let inputs = key::inputs(&job, attempt);
    let key = inputs.key();
    let Some(_lock) = context.store.try_lock(&format!("trial-{}", key.whole))? else { return Ok(Turn::Busy) };
    // Damaged records were reported when the run began.
    match freshness.look_up(&context.store, &key, max_age, drop)? {
        Found::Hit(trial) => Ok(Turn::Reused(trial)),
        Found::Miss(_) => trial::run(&context, &*backend, &job, inputs, attempt).await.map(Turn::Ended),
    }
}
