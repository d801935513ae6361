//! One trial, from an empty sandbox to its record. `lifecycle` is what happens inside the sandbox; this
//! file starts the sandbox, and makes sure that it is removed and the result stored however that ends.

mod collect;
mod guard;
mod health;
mod lifecycle;
mod reward;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use crate::digest::random_hex;
use crate::job::Job;
use crate::sandbox::{self, Backend, Image, Sandbox};
use crate::secret::Secrets;
use crate::store::trial::{AgentInfo, Inputs, Phases, Rewards, SandboxInfo, Status, Trial};
use crate::store::{self, FORMAT_VERSION, Scratch, Store};
use crate::usage::Usage;
use lifecycle::Lifecycle;

/// What all the trials of a run share.
pub struct Context {
    pub run_id: String,
    pub store: Store,
    pub scratch: Scratch,
    pub secrets: Secrets,
    pub cancel: CancellationToken,
}

pub enum Ended {
    /// It is in the store. `may_pass` tells of an infrastructure error whether to try again.
    Stored {
        trial: Box<Trial>,
        may_pass: bool,
    },
    Cancelled,
}

/// Why a trial stopped short.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Sandbox(#[from] sandbox::Error),
    /// Its logs cannot be written.
    #[error(transparent)]
    Disk(#[from] io::Error),
    #[error("cancelled")]
    Cancelled,
}

/// An error means that the store cannot be written.
pub async fn run(
    context: &Context,
    backend: &dyn Backend,
    job: &Arc<Job>,
    inputs: Inputs,
    attempt: u32,
) -> Result<Ended, store::Error> {
    let folder = context.scratch.fresh_path();
    let mut trial = blank(context, job, &inputs, attempt);
    let mut sandbox = None;
    let result = async {
        ["agent", "verifier", "artifacts"].iter().try_for_each(|part| std::fs::create_dir_all(folder.join(part)))?;
        let started = Instant::now();
        let image = unless_cancelled(context, prepare(backend, job)).await?;
        trial.sandbox.image_id = image.id.clone();
        let running = backend.start(&image, &job.needs, &context.secrets.expose(&job.environment_env)).await?;
        trial.warnings = running.warnings;
        let sandbox: &dyn Sandbox = &**sandbox.insert(running.sandbox);
        let lifecycle = Lifecycle { job, sandbox, secrets: &context.secrets, folder: &folder, trial: &mut trial };
        unless_cancelled(context, lifecycle.run(&image, started)).await
    }
    .await;

    let saved = async {
        let mut may_pass = false;
        match result {
            Ok(()) => {}
            Err(Failure::Cancelled) => return Ok(Ended::Cancelled),
            Err(Failure::Disk(source)) => return Err(store::Error::Io { action: "write", path: folder, source }),
            Err(Failure::Sandbox(error)) => {
                (trial.status, trial.message, may_pass) = (Status::InfraError, Some(error.message), error.may_pass);
            }
        }
        save(context, job.clone(), folder, trial, inputs)
            .await
            .map(|trial| Ended::Stored { trial: Box::new(trial), may_pass })
    };
    let stopped = async {
        // What cannot be removed now is swept when the run ends.
        if let Some(sandbox) = &sandbox {
            let _ = sandbox.stop().await;
        }
    };
    tokio::join!(saved, stopped).0
}

fn blank(context: &Context, job: &Job, inputs: &Inputs, attempt: u32) -> Trial {
    let (key, now, agent) = (inputs.key(), Timestamp::now(), &job.agent);
    Trial {
        format_version: FORMAT_VERSION,
        id: key.new_trial_id(),
        execution_id: random_hex(20),
        key: key.whole,
        status: Status::InfraError,
        rewards: Rewards::new(),
        message: None,
        warnings: Vec::new(),
        task: job.task.name.clone(),
        attempt,
        agent: AgentInfo {
            kind: agent.kind_name().into(),
            version: agent.version.clone(),
            model: agent.model.clone(),
            exit_code: None,
            timed_out: false,
        },
        sandbox: SandboxInfo { kind: job.sandbox.kind().into(), platform: job.sandbox.platform(), image_id: None },
        usage: Usage::default(),
        started_at: now,
        finished_at: now,
        phases: Phases::default(),
        run_id: context.run_id.clone(),
        evalwright_version: env!("CARGO_PKG_VERSION").into(),
    }
}

async fn prepare(backend: &dyn Backend, job: &Job) -> Result<Image, Failure> {
    let limit = job.task.config.environment.build_timeout_sec;
    let prepared = tokio::time::timeout(Duration::from_secs_f64(limit), backend.prepare(&job.needs.image)).await;
    Ok(prepared.map_err(|_| {
        sandbox::Error::passing(format!("the image was not ready within `build_timeout_sec`, {limit} s"))
    })??)
}

async fn unless_cancelled<T>(context: &Context, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    context.cancel.run_until_cancelled(work).await.unwrap_or(Err(Failure::Cancelled))
}

async fn save(
    context: &Context,
    job: Arc<Job>,
    folder: PathBuf,
    mut trial: Trial,
    inputs: Inputs,
) -> Result<Trial, store::Error> {
    // These quote the sandbox.
    let redact = |text: &str| context.secrets.redactor().text(text);
    trial.message = trial.message.as_deref().map(redact);
    trial.warnings = trial.warnings.iter().map(|warning| redact(warning)).collect();
    trial.rewards = trial.rewards.iter().map(|(name, reward)| (redact(name), *reward)).collect();
    trial.finished_at = Timestamp::now();
    let store = context.store.clone();
    let write = move || {
        store.save_trial(&folder, &trial, &inputs)?;
        // These only help `plan` to name a changed file, and are no reason to disown a stored trial.
        let _ = job.trees().try_for_each(|(_, tree)| store.save_tree(tree));
        Ok(trial)
    };
    tokio::task::spawn_blocking(write).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
