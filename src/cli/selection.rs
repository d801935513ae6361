//! The arguments that select what to run. `plan`, `run` and `lock` share them, so that all three see the same pipeline.

use std::path::{Path, PathBuf};

use clap::Args;

use super::exit::Refusal;
use super::harbor_refresh::JobTasks;
use super::invocation::{Invocation, default_pipeline, generated_path};
use super::output;
use super::verbosity;
use crate::dataset::remote::registry::Registry;
use crate::harbor::flags::{HarborFlags, SharedFlags, TaskPatterns};
use crate::harbor::job_file::Translated;
use crate::lockfile::Mode;
use crate::manifest;
use crate::model::compose::HostAccess;
use crate::model::run::{Run, Shard};
use crate::plan::resolve::task::Trust;
use crate::sandbox::platform;
use crate::store::Store;
use crate::util::diagnostic::{Diagnostic, Diagnostics};
use crate::util::flag_values::{amount, factor, name_and_value};

/// Returns the arguments of this process.
pub fn arguments() -> Vec<String> {
    std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned()).collect()
}

#[derive(Args)]
pub struct RegistryFlags {
    /// The URL of a registry.json, for datasets that name no registry [default: Harbor's registry]
    #[arg(long, value_name = "URL", conflicts_with = "registry_path")]
    pub registry_url: Option<String>,
    /// A registry.json on this machine, for datasets that name no registry
    #[arg(long, value_name = "FILE")]
    pub registry_path: Option<String>,
}

impl RegistryFlags {
    pub fn registry(&self) -> Registry {
        match (&self.registry_url, &self.registry_path) {
            (Some(url), _) => Registry::Url(url.clone()),
            (None, Some(path)) => {
                Registry::File { path: std::path::absolute(path).unwrap_or_default(), written: path.clone() }
            }
            (None, None) => Registry::Default,
        }
    }
}

// The flags that affect how a pipeline is read. `check` takes these flags too.
#[derive(Args)]
pub struct PipelineFlags {
    /// Set one of the pipeline's `vars`
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = name_and_value)]
    vars: Vec<(String, String)>,
    /// Start no more trials once this command has spent this many US dollars. Overrides the pipeline's `budget_usd`
    #[arg(long, value_name = "USD", value_parser = amount)]
    budget_usd: Option<f64>,
    /// Run every image as this platform, such as linux/amd64. Overrides each sandbox's `platform`
    #[arg(long, value_parser = platform::parse)]
    platform: Option<String>,
    /// Let the running trials ask for this many times the machine's CPUs and memory. Overrides each sandbox's
    /// `overcommit`
    #[arg(long, value_name = "FACTOR", env = "EVALWRIGHT_OVERCOMMIT", value_parser = factor)]
    overcommit: Option<f64>,
    /// Fail rather than add a pin to the lock file
    #[arg(long)]
    locked: bool,
    #[command(flatten)]
    pub registry: RegistryFlags,
    /// Let downloaded tasks read this host variable; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub allow_env: Vec<String>,
    /// Let downloaded tasks' Compose files ask for privileges
    #[arg(long)]
    pub allow_privileged: bool,
    /// Let downloaded tasks' Compose files mount this machine's files
    #[arg(long)]
    pub allow_host_mounts: bool,
}

impl PipelineFlags {
    fn shared_with_harbor<'a>(&'a self, tasks: &'a TaskPatterns) -> SharedFlags<'a> {
        SharedFlags {
            tasks,
            registry_url: self.registry.registry_url.as_deref(),
            registry_path: self.registry.registry_path.as_deref(),
            allow_env: &self.allow_env,
            allow_privileged: self.allow_privileged,
            allow_host_mounts: self.allow_host_mounts,
        }
    }

    pub fn open_file(&self, path: &Path) -> Result<Invocation, Diagnostic> {
        Ok(self.apply(Invocation::of_file(manifest::open(path)?)))
    }

    pub fn apply(&self, mut invocation: Invocation) -> Invocation {
        let powers =
            [(self.allow_privileged, HostAccess::Privileged), (self.allow_host_mounts, HostAccess::HostMounts)];
        let powers = powers.into_iter().filter_map(|(allowed, power)| allowed.then_some(power)).collect();
        invocation.trust = Trust { env: self.allow_env.iter().cloned().collect(), powers };
        invocation.registry = self.registry.registry();
        invocation.platform = self.platform.clone();
        invocation.overcommit = self.overcommit;
        invocation.mode = if self.locked { Mode::Locked } else { Mode::Add };
        invocation.command.vars = self.vars.clone();
        invocation.command.budget_usd = self.budget_usd;
        invocation
    }
}

#[derive(Args)]
pub struct Selection {
    /// The pipeline file [default: evalwright.yaml or evalwright.yml, unless Harbor's flags name the tasks]
    #[arg(conflicts_with = "HarborFlags")]
    pipeline: Option<PathBuf>,
    /// Select only this step and the steps that it needs; may be repeated
    #[arg(long = "step", value_name = "NAME")]
    steps: Vec<String>,
    #[command(flatten)]
    tasks: TaskPatterns,
    #[command(flatten)]
    pipeline_flags: PipelineFlags,
    /// Read variables from a file of NAME=VALUE lines
    #[arg(long, value_name = "FILE")]
    pub(super) env_file: Option<PathBuf>,
    #[command(flatten)]
    harbor: HarborFlags,
}

impl Selection {
    /// Returns the invocation, and the translation of Harbor's flags if any were given. This may set environment
    /// variables, so it must be called before any other thread starts.
    pub(super) fn invocation(&self, store: &Store) -> Result<(Invocation, Option<Translated>), Refusal> {
        let mut diagnostics = Diagnostics::default();
        let translated =
            self.harbor.translate(&self.pipeline_flags.shared_with_harbor(&self.tasks), &arguments(), &mut diagnostics);
        if diagnostics.has_errors() {
            return Err(Refusal(diagnostics));
        }
        output::diagnostics(&diagnostics);
        for (name, value) in translated.iter().flat_map(|translated| &translated.secrets) {
            // SAFETY: this process has a single thread so far.
            unsafe { std::env::set_var(name, value) };
        }
        if translated.as_ref().is_some_and(|translated| translated.debug) {
            verbosity::start_log(1);
        }
        let mut invocation = match &translated {
            Some(translated) => {
                self.pipeline_flags.apply(Invocation::of_generated(translated.source(&generated_path(), None), store))
            }
            None => self
                .pipeline_flags
                .open_file(&self.pipeline.clone().unwrap_or_else(|| default_pipeline(Path::new(""))))?,
        };
        invocation.command.steps = self.steps.clone();
        invocation.job_tasks = translated.as_ref().map(JobTasks::of);
        // Among Harbor's flags, the patterns define the dataset, and are already in the translated pipeline.
        if translated.is_none() {
            invocation.command.include = self.tasks.include_task_name.clone();
            invocation.command.exclude = self.tasks.exclude_task_name.clone();
        }
        Ok((invocation, translated))
    }
}

// The flags that decide which stored trials are reused, and which run is continued.
#[derive(Args)]
pub struct ReuseFlags {
    /// Do not reuse trials from earlier runs
    #[arg(long)]
    refresh: bool,
    /// Start a new run, even if this command has an unfinished one
    #[arg(long)]
    restart: bool,
    /// Rerun the trials whose tests left no usable reward
    #[arg(long)]
    retry_errors: bool,
    /// Try the latest run's failed trials again, as a diagnosis that replaces no stored score and has no verdict
    #[arg(long)]
    rerun_failed: bool,
    /// Run only the Ith of N even parts of the trials, and leave the verdict to a final run without --shard. Implies
    /// --locked
    #[arg(long, value_name = "I/N", value_parser = parse_shard)]
    shard: Option<Shard>,
    /// The run's id. An existing run with this id is continued. Give shards and their final run the same id
    #[arg(long, value_name = "ID", value_parser = parse_run_id, conflicts_with = "restart")]
    run_id: Option<String>,
}

fn parse_shard(text: &str) -> Result<Shard, &'static str> {
    let shard = text
        .split_once('/')
        .and_then(|(index, count)| Some(Shard { index: index.parse().ok()?, count: count.parse().ok()? }));
    shard.filter(|shard| (1..=shard.count).contains(&shard.index)).ok_or("write it like 2/3, counting from 1")
}

fn parse_run_id(text: &str) -> Result<String, &'static str> {
    let is_valid = Run::is_id(text) && text.len() <= 100 && text != "latest" && !text.contains(".shard-");
    is_valid.then(|| text.to_owned()).ok_or("it has up to 100 letters, digits, `-`, `_` and `.`, and is not `latest`")
}

impl ReuseFlags {
    pub fn apply(&self, invocation: &mut Invocation) -> Result<(), Diagnostic> {
        let command = &mut invocation.command;
        command.reruns_failures = self.rerun_failed;
        if self.shard.is_some() && command.is_partial() {
            let error = Diagnostic::error("a partial run cannot be split into shards");
            return Err(error.hint("leave out `--shard`, or else `-i`, `-x` and `--rerun-failed`"));
        }
        command.refresh = self.refresh;
        command.restart = self.restart;
        command.retry_errors = self.retry_errors;
        command.shard = self.shard;
        command.run_id = self.run_id.clone();
        if self.shard.is_some() {
            invocation.mode = Mode::Locked;
        }
        Ok(())
    }
}
