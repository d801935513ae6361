//! The command line: one file for each command, and here what they share.

mod check;
mod output;
mod plan;
mod run;
mod runs;
mod schema;
mod show;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::dataset::Loader;
use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::plan::{Plan, Request};
use crate::store::{self, Store};
use crate::tree::Depth;

const DEFAULT_PIPELINE: &str = "evalwright.yaml";

/// A build system for AI agent evaluations.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit codes: 0 passed; 1 a gate or a run step failed; 2 bad input, nothing was run; 3 incomplete; 130 interrupted."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Where trials and runs are kept [default: .evalwright at the git root, or in the working directory]
    #[arg(long, global = true, env = "EVALWRIGHT_STORE", value_name = "DIR", display_order = 100)]
    store: Option<std::ffi::OsString>,
}

#[derive(Subcommand)]
enum Command {
    /// Validate pipelines, tasks or folders of tasks. Needs no sandbox and no secret
    Check(check::Check),
    /// Show what would run and why, and what is cached. Starts nothing
    Plan(plan::Plan),
    /// Run what has not been run yet, and judge it
    Run(run::Run),
    /// List runs, newest first
    Runs(runs::Runs),
    /// Show one run or trial
    Show(show::Show),
    /// Print the JSON Schema of pipeline files
    Schema(schema::Schema),
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy)]
enum Exit {
    Passed = 0,
    Failed = 1,
    BadInput = 2,
    Incomplete = 3,
    Interrupted = 130,
}

/// Why a command did nothing.
struct Refusal(Diagnostics);

impl From<Diagnostic> for Refusal {
    fn from(diagnostic: Diagnostic) -> Self {
        let mut diagnostics = Diagnostics::default();
        diagnostics.push(diagnostic);
        Self(diagnostics)
    }
}

impl From<store::Error> for Refusal {
    fn from(error: store::Error) -> Self {
        Diagnostic::error(error.to_string()).into()
    }
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let store = || Store::open(cli.store.as_deref().filter(|path| !path.is_empty()).map(std::path::Path::new));
    let (result, is_json) = match &cli.command {
        Command::Check(check) => (Ok(check.run()), false),
        Command::Plan(plan) => (store().map_err(Refusal::from).and_then(|store| plan.run(&store)), plan.is_json()),
        Command::Run(run) => {
            (store().map_err(Refusal::from).and_then(|store| run.run(&store)), run.format == Format::Json)
        }
        Command::Runs(runs) => {
            (store().map_err(Refusal::from).and_then(|store| runs.run(&store)), runs.format == Format::Json)
        }
        Command::Show(show) => {
            (store().map_err(Refusal::from).and_then(|store| show.run(&store)), show.format == Format::Json)
        }
        Command::Schema(schema) => (Ok(schema.run()), false),
    };
    let exit = result.unwrap_or_else(|Refusal(diagnostics)| {
        output::diagnostics(&diagnostics);
        if is_json {
            output::json(
                &serde_json::json!({"format_version": store::FORMAT_VERSION, "diagnostics": diagnostics.sorted()}),
            );
        }
        Exit::BadInput
    });
    ExitCode::from(exit as u8)
}

#[derive(Args)]
struct Vars {
    /// Replace the value of an entry of `vars`
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = name_and_value)]
    vars: Vec<(String, String)>,
}

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write it as NAME=VALUE")
}

/// What `plan` and `run` share, so that one tells the truth about the other.
#[derive(Args)]
struct Selection {
    /// The pipeline file
    #[arg(default_value = DEFAULT_PIPELINE)]
    pipeline: PathBuf,
    #[command(flatten)]
    vars: Vars,
    /// Only this step and those it needs; may be repeated
    #[arg(long = "step", value_name = "NAME")]
    steps: Vec<String>,
    /// Reuse no trial of an earlier run
    #[arg(long)]
    refresh: bool,
    /// Start a new run, even if this command has an unfinished one
    #[arg(long)]
    restart: bool,
    /// Run again the trials whose tests left no usable reward
    #[arg(long)]
    retry_errors: bool,
}

impl Selection {
    /// Prints the warnings of a pipeline that has no error.
    fn compile(&self) -> Result<Plan, Refusal> {
        let mut diagnostics = Diagnostics::default();
        let request = Request { path: &self.pipeline, vars: &self.vars.vars, steps: &self.steps };
        match crate::plan::compile(&request, &mut Loader::new(Depth::Content), &mut diagnostics) {
            Some(plan) => {
                output::diagnostics(&diagnostics);
                Ok(plan)
            }
            None => Err(Refusal(diagnostics)),
        }
    }

    fn command(&self) -> crate::run::Command {
        let Self { refresh, restart, retry_errors, .. } = *self;
        crate::run::Command { vars: self.vars.vars.clone(), steps: self.steps.clone(), refresh, restart, retry_errors }
    }
}
