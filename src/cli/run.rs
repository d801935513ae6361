//! `evalwright run`.

use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{Exit, Format, Refusal, Selection, output};
use crate::diagnostic::Diagnostic;
use crate::report::progress::Progress;
use crate::report::run::{Document, summary};
use crate::run::{self, Finished};
use crate::store::Store;
use crate::store::run::Outcome;

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    selection: Selection,
    /// How many trials run at once, in place of each sandbox's `concurrency`
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    n_concurrent: Option<u32>,
    /// How to print the result
    #[arg(long, value_enum, default_value_t = Format::Text)]
    pub(super) format: Format,
}

impl Run {
    pub(super) fn run(&self, store: &Store) -> Result<Exit, Refusal> {
        let cannot_start = |error| Diagnostic::error(format!("cannot start: {error}"));
        let runtime = tokio::runtime::Runtime::new().map_err(cannot_start)?;
        let (interrupt, working) = (CancellationToken::new(), CancellationToken::new());
        runtime.block_on(async { watch_signals(interrupt.clone(), working.clone()) }).map_err(cannot_start)?;

        let plan = self.selection.compile()?;
        working.cancel();
        let command = self.selection.command();
        let finished =
            runtime.block_on(run::execute(&plan, &command, self.n_concurrent, store, &interrupt, &mut Progress::new()));
        // A cancelled trial may have left a thread that waits on a daemon.
        runtime.shutdown_background();
        let Finished { run, rows } = finished.map_err(|error| match error {
            run::Error::MissingSecrets(diagnostics) => Refusal(diagnostics),
            run::Error::Store(error) => error.into(),
        })?;

        match self.format {
            Format::Json => output::json(&Document { run: &run, trials: &rows }),
            Format::Text => {
                output::aside("");
                output::result(&summary(&run, &rows));
            }
        }
        Ok(match run.status {
            _ if interrupt.is_cancelled() && run.unfinished => Exit::Interrupted,
            Outcome::Failed => Exit::Failed,
            Outcome::Incomplete => Exit::Incomplete,
            Outcome::Passed | Outcome::Skipped => Exit::Passed,
        })
    }
}

/// The first signal asks the run to clean up. A second ends the process, and leaves that to the next
/// run; so does the first, before `working` says that there is anything to clean up.
fn watch_signals(interrupt: CancellationToken, working: CancellationToken) -> std::io::Result<()> {
    let (mut ctrl_c, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = ctrl_c.recv() => {}
                _ = terminate.recv() => {}
            }
            if interrupt.is_cancelled() || !working.is_cancelled() {
                std::process::exit(Exit::Interrupted as i32);
            }
            interrupt.cancel();
        }
    });
    Ok(())
}
