//! `evalwright run`: runs a pipeline, and prints and writes its results.

use std::path::PathBuf;

use clap::Args;

use super::exit::{Exit, Refusal};
use super::output::{self, Format};
use super::report_format::ReportFormat;
use super::selection::{ReuseFlags, Selection};
use super::{export, harbor_job, plan, report};
use crate::gate::breakdown::Breakdown;
use crate::harbor::job_folder;
use crate::report::run::{Document, summary};
use crate::run::Finished;
use crate::store::Store;
use crate::util::diagnostic::Diagnostic;
use crate::util::text;

#[derive(Args)]
pub struct Run {
    /// The most trials that run at once. Overrides each sandbox's `concurrency`
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    n_concurrent: Option<u32>,
    /// The total size to keep of the snapshots that no step asks for. The oldest are removed first [default: 5GB]
    #[arg(long, value_name = "SIZE", env = "EVALWRIGHT_MAX_SNAPSHOTS", value_parser = text::size)]
    max_snapshots: Option<u64>,
    /// Leave the sandboxes of the trials that do not pass, and say how to enter and remove them
    #[arg(long)]
    keep_sandbox: bool,
    #[command(flatten)]
    reuse: ReuseFlags,
    /// How to print the result
    #[arg(long, value_enum, default_value_t = Format::Text)]
    pub(super) format: Format,
    /// Also write a report, whatever the outcome: KIND=FILE, or a file that ends in .md, .html, .xml, .csv or .json;
    /// may be repeated
    #[arg(long, value_name = "FILE", value_parser = report::parse_destination)]
    report: Vec<(ReportFormat, PathBuf)>,
    /// Break the scores down by this key of the tasks' metadata, or by `task`, in the result and in the reports
    #[arg(long, value_name = "KEY")]
    by: Option<String>,
    /// Do not show progress, except for errors
    #[arg(short, long, alias = "silent")]
    quiet: bool,
    /// Print the plan, and run nothing
    #[arg(long, conflicts_with = "report")]
    dry_run: bool,
    /// Check and print the pipeline that Harbor's flags translate to, and run nothing
    #[arg(long, alias = "print-config", conflicts_with = "report")]
    emit: bool,
    /// Accepted for compatibility with Harbor, where it skips questions. evalwright asks none, and the flag has no
    /// effect
    #[arg(short, long, hide = true)]
    yes: bool,
    #[command(flatten)]
    pub(super) selection: Selection,
}

impl Run {
    pub(super) fn run(&self, store: Result<Store, Refusal>) -> Result<Exit, Refusal> {
        // Empty each report file first. This finds an unwritable path before anything is spent, and leaves no earlier
        // report that could be mistaken for this run's.
        self.report.iter().try_for_each(|(_, path)| report::write(path, ""))?;
        let result = store.and_then(|store| self.execute(&store));
        if let Err(Refusal(diagnostics)) = &result {
            self.write_reports(|kind| kind.of_refusal(diagnostics));
        }
        result
    }

    /// Writes each `--report` file and prints any errors. Returns whether all the files were written.
    fn write_reports(&self, render: impl Fn(ReportFormat) -> String) -> bool {
        let mut all_written = true;
        for (kind, path) in &self.report {
            if let Err(error) = report::write(path, &render(*kind)) {
                output::stderr(&error.render());
                all_written = false;
            }
        }
        all_written
    }

    fn execute(&self, store: &Store) -> Result<Exit, Refusal> {
        let (mut invocation, harbor_job) = self.selection.invocation(store)?;
        self.reuse.apply(&mut invocation)?;
        invocation.command.max_snapshots = self.max_snapshots;
        invocation.command.keeps_sandboxes =
            self.keep_sandbox || harbor_job.as_ref().is_some_and(|harbor_job| harbor_job.keeps_sandboxes);
        invocation.by.clone_from(&self.by);
        let n_concurrent = self.n_concurrent.or(harbor_job.as_ref().and_then(|harbor_job| harbor_job.n_concurrent));
        if self.emit {
            let harbor_job = harbor_job.ok_or_else(|| {
                Diagnostic::error("`--emit` prints the pipeline that Harbor's flags make, and none is given")
            })?;
            return harbor_job::emit(invocation, &harbor_job, n_concurrent);
        }
        if self.dry_run {
            let format = if self.format == Format::Json { plan::Format::Json } else { plan::Format::Text };
            return plan::print(&invocation, store, n_concurrent, format);
        }
        let mut jobs_dir = harbor_job.as_ref().and_then(|harbor_job| harbor_job.jobs_dir.as_ref());
        if invocation.command.is_partial() && jobs_dir.take().is_some() {
            output::note("a diagnosis writes no job folder, so that the job's own results stay as they are");
        }
        if let Some((folder, Some(name))) = jobs_dir {
            job_folder::check_destination(&folder.join(name))?;
        }

        let quiet = self.quiet || harbor_job.as_ref().is_some_and(|harbor_job| harbor_job.quiet);
        let (Finished { run, rows }, exit) = invocation.run(store, n_concurrent, quiet)?;
        let metrics = harbor_job.as_ref().map_or(&[][..], |harbor_job| &harbor_job.metrics);
        let mut all_written = harbor_job::print_metrics(metrics, &rows);
        if let Some((folder, name)) = jobs_dir {
            let folder = folder.join(name.as_ref().unwrap_or(&run.run_id));
            if let Err(error) = export::write_harbor_job(&run, &rows, metrics, store, &folder) {
                output::stderr(&error.render());
                all_written = false;
            }
        }
        // The key was checked before the run, unless a step had yet to build the tasks. The run has been paid for, so an
        // unknown key must not hide its result.
        let breakdown = self
            .by
            .as_deref()
            .and_then(|key| Breakdown::of(&rows, key).map_err(|error| output::warning(error.message)).ok());
        let document = Document::new(&run, &rows, breakdown.as_ref());
        let mut renderer = report::Renderer::new(&document, store);
        if exit == Exit::Interrupted {
            renderer = renderer.without_history();
        }
        all_written &= self.write_reports(|kind| renderer.render(kind));
        match self.format {
            Format::Json => output::json(&document),
            Format::Text => {
                output::stderr("");
                output::result(&summary(&run, &rows, document.breakdown));
            }
        }
        if invocation.command.keeps_sandboxes {
            output::stderr(&crate::report::kept::text(&run, &rows, store));
        }
        // The process is about to end, which frees a large run's rows much faster than dropping each of them.
        std::mem::forget(rows);
        Ok(if exit == Exit::Passed && !all_written { Exit::Incomplete } else { exit })
    }
}
