//! `evalwright plan`.

use clap::{Args, ValueEnum};

use super::{Exit, Refusal, Selection, output};
use crate::plan::{cache, explain};
use crate::report::plan::Preview;
use crate::run::{self, Session};
use crate::secret::Secrets;
use crate::store::Store;
use crate::text;

#[derive(Args)]
pub struct Plan {
    #[command(flatten)]
    selection: Selection,
    /// How to print the plan
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
    Mermaid,
    Dot,
}

impl Plan {
    pub(super) fn is_json(&self) -> bool {
        self.format == Format::Json
    }

    pub(super) fn run(&self, store: &Store) -> Result<Exit, Refusal> {
        let plan = self.selection.compile()?;
        let session = Session::preview(&plan, &self.selection.command(), store)?;
        let survey = cache::survey(&plan, store, session.freshness)?;
        let fates = explain::explain(&plan, &survey.trials, store)?;
        survey.warnings.iter().for_each(output::warning);
        for missing in run::missing_secrets(&survey.trials, &Secrets::from_host(&plan.secrets)) {
            output::warning(missing.message);
        }
        for note in &plan.notes {
            output::aside(&format!("note: {}", text::printable(note)));
        }
        let continues = session.run.resumed_at.map(|_| session.run.run_id.as_str());
        let preview = Preview { plan: &plan, trials: &survey.trials, fates: &fates, continues };
        match self.format {
            Format::Text => output::result(&preview.text()),
            Format::Json => output::json(&preview.json()),
            Format::Mermaid => output::result(&preview.mermaid()),
            Format::Dot => output::result(&preview.dot()),
        }
        Ok(Exit::Passed)
    }
}
