//! Parses the command line and calls the chosen command. Each command has its own file.

mod agents;
mod cache;
mod cache_machine;
mod check;
mod compare;
mod datasets;
mod doctor;
mod doctor_network;
mod env_file;
mod exit;
mod export;
mod forget;
mod harbor_job;
mod harbor_refresh;
mod history;
mod init;
mod invocation;
mod live_state;
mod lock;
mod log_search;
mod logs;
mod origin;
mod output;
mod plan;
mod render;
mod report;
mod report_format;
mod run;
mod runs;
mod sandboxes;
mod schema;
mod selection;
mod shell;
mod show;
mod signals;
mod trend;
mod verbosity;
mod view;

use std::cell::OnceCell;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use serde_json::json;

use self::exit::{Exit, Refusal};
use self::output::Format;
use crate::harbor::unsupported::explain_usage_error;
use crate::model::tree;
use crate::store::{FORMAT_VERSION, Remote, Store};
use crate::util::diagnostic::Diagnostic;

/// A build system for AI agent evaluations.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 passed; 1 a gate or a run step failed; 2 bad input, nothing was run; \
        3 incomplete; 130 interrupted."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The folder in which trials and runs are saved [default: .evalwright at the git root, or in the working
    /// directory]
    #[arg(long, global = true, env = "EVALWRIGHT_STORE", value_name = "DIR", display_order = 100)]
    store: Option<OsString>,
    /// A remote store to share with other machines: s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or a folder
    #[arg(
        long,
        global = true,
        env = "EVALWRIGHT_REMOTE",
        hide_env_values = true,
        value_name = "URL",
        display_order = 101
    )]
    remote: Option<String>,
    /// Read from the remote store, but never write to it
    #[arg(
        long,
        global = true,
        env = "EVALWRIGHT_REMOTE_READ_ONLY",
        value_parser = clap::builder::FalseyValueParser::new(),
        display_order = 102
    )]
    remote_read_only: bool,
    /// Log what the engine is doing, with every wait and retry. Give it twice for each call into a sandbox too
    #[arg(short, long, global = true, alias = "debug", action = clap::ArgAction::Count, display_order = 103)]
    verbose: u8,
}

impl Cli {
    fn env_file(&self) -> Option<&Path> {
        match &self.command {
            Command::Plan(plan) => plan.selection.env_file.as_deref(),
            Command::Run(run) => run.selection.env_file.as_deref(),
            Command::Lock(lock) => lock.selection.env_file.as_deref(),
            Command::Shell(shell) => shell.env_file.as_deref(),
            _ => None,
        }
    }

    fn open_store(&self) -> Result<Store, Refusal> {
        let address = self.remote.as_deref().filter(|address| !address.is_empty());
        let remote = address.map(|address| Remote::open(address, self.remote_read_only)).transpose();
        let remote = remote.map_err(|error| Diagnostic::error(error.to_string()))?;
        let root = self.store.as_deref().filter(|path| !path.is_empty()).map(Path::new);
        Ok(Store::open(root, remote)?)
    }
}

// With `defer`, clap builds only the chosen command's flags, which shortens every start. A struct of flags must then have
// no doc comment, because that comment would replace the command's description.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Validate pipelines, tasks or folders of tasks, without needing a sandbox or any secret
    Check(check::Check),
    /// Show which trials would run and why, and which are cached, without running anything
    Plan(plan::Plan),
    /// Run the trials that are not cached, and evaluate the gates
    Run(run::Run),
    /// Pin remote datasets and images in the lock file, or update the pins
    Lock(lock::Lock),
    /// List runs, newest first
    Runs(runs::Runs),
    /// Show one run or trial
    Show(show::Show),
    /// Print the logs of a trial's build, agent and tests, while it runs or afterwards
    Logs(logs::Logs),
    /// Open a shell in a task's fresh sandbox, or in what a trial left
    Shell(shell::Shell),
    /// Check whether scores are drifting over many runs
    Trend(trend::Trend),
    /// Compare two runs or cells, paired by task
    Compare(compare::Compare),
    /// Browse runs, transcripts, comparisons and trends in a web page
    View(view::View),
    /// Write a run as Markdown, HTML, JUnit, CSV or JSON
    Report(report::Report),
    /// Write a run as training data, or as a Harbor job
    Export(export::Export),
    /// Browse, download and publish datasets
    #[command(subcommand)]
    Datasets(datasets::Datasets),
    /// Browse and install agents
    Agents(agents::Agents),
    /// Test a sandbox, or remove the sandboxes that killed runs left behind
    Sandboxes(sandboxes::Sandboxes),
    /// Inspect, verify, prune and share the store, or withdraw trials
    Cache(cache::Cache),
    /// Create a starter pipeline, task or GitHub workflow
    Init(init::Init),
    /// Check what this machine can run, and list what is missing
    Doctor(doctor::Doctor),
    /// Print the JSON Schema for pipelines or for agent definitions
    Schema(schema::Schema),
    /// Print a shell script that completes commands and flags
    Completions(schema::Completions),
    /// Print a reference page of the manual
    #[command(hide = true)]
    Reference(schema::Reference),
}

impl Command {
    /// Returns whether the command was asked for JSON, in which case a refusal is printed as JSON too.
    fn prints_json(&self) -> bool {
        match self {
            Self::Check(check) => check.format == Format::Json,
            Self::Plan(plan) => plan.is_json(),
            Self::Run(run) => run.format == Format::Json,
            Self::Runs(runs) => runs.format == Format::Json,
            Self::Show(show) => show.format == Format::Json,
            Self::Trend(trend) => trend.rule_flags.format == Format::Json,
            Self::Compare(compare) => compare.rule_flags.format == Format::Json,
            Self::Export(export) => export.format == Format::Json,
            Self::Datasets(datasets) => datasets.is_json(),
            Self::Agents(agents) => agents.format == Format::Json,
            Self::Sandboxes(sandboxes) => sandboxes.format == Format::Json,
            Self::Cache(cache) => cache.format == Format::Json,
            Self::Doctor(doctor) => doctor.format == Format::Json,
            Self::Lock(_)
            | Self::Logs(_)
            | Self::Shell(_)
            | Self::View(_)
            | Self::Report(_)
            | Self::Init(_)
            | Self::Schema(_)
            | Self::Completions(_)
            | Self::Reference(_) => false,
        }
    }

    /// Runs the command. `open_store` is called only by the commands that need a store.
    fn run(&self, open_store: impl Fn() -> Result<Store, Refusal>) -> Result<Exit, Refusal> {
        match self {
            Self::Check(check) => check.run(open_store),
            Self::Plan(plan) => plan.run(&open_store()?),
            Self::Run(run) => run.run(open_store()),
            Self::Lock(lock) => lock.run(&open_store()?),
            Self::Runs(runs) => runs.run(&open_store()?),
            Self::Show(show) => show.run(&open_store()?),
            Self::Logs(logs) => logs.run(&open_store()?),
            Self::Shell(shell) => shell.run(&open_store()?),
            Self::Trend(trend) => trend.run(&open_store()?),
            Self::Compare(compare) => compare.run(&open_store()?),
            Self::View(view) => view.run(open_store()?),
            Self::Report(report) => report.run(&open_store()?),
            Self::Export(export) => export.run(&open_store()?),
            Self::Datasets(datasets) => datasets.run(),
            Self::Agents(agents) => agents.run(),
            Self::Sandboxes(sandboxes) => sandboxes.run(&open_store()?),
            Self::Cache(cache) => cache.run(&open_store()?),
            Self::Init(init) => init.run(),
            Self::Doctor(doctor) => doctor.run(open_store()),
            Self::Schema(schema) => Ok(schema.run()),
            Self::Completions(completions) => Ok(completions.run(Cli::command())),
            Self::Reference(reference) => Ok(reference.run(Cli::command())),
        }
    }
}

pub fn main() -> ExitCode {
    let parse = || Cli::try_parse().unwrap_or_else(|error| explain_usage_error(error, &selection::arguments()).exit());
    let mut cli = parse();
    let env_file_result = cli.env_file().map(env_file::load);
    if env_file_result.is_some() {
        // Parse again, because the file may have set the variables that name the store and the remote.
        cli = parse();
    }
    verbosity::start_log(cli.verbose);
    let opened_store = OnceCell::new();
    let result = cli.command.run(|| {
        env_file_result.clone().transpose()?;
        let store = cli.open_store()?;
        opened_store.get_or_init(|| store.clone());
        Ok(store)
    });
    tree::remember_hashes();
    if let Some(store) = opened_store.get() {
        store.remote_warnings().into_iter().for_each(output::warning);
    }
    let exit = match result {
        Ok(Exit::Passed) if output::write_failed() => Exit::Incomplete,
        Ok(exit) => exit,
        Err(Refusal(diagnostics)) => {
            output::diagnostics(&diagnostics);
            if cli.command.prints_json() {
                output::json(&json!({"format_version": FORMAT_VERSION, "diagnostics": diagnostics.sorted()}));
            }
            Exit::BadInput
        }
    };
    ExitCode::from(exit.code())
}
