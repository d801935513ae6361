//! `evalwright check`.

use std::path::PathBuf;

use clap::Args;

use super::{DEFAULT_PIPELINE, Exit, Format, Vars, output};
use crate::dataset::{Filter, Loader};
use crate::diagnostic::{Diagnostics, Severity};
use crate::plan::{self, Request};
use crate::store::FORMAT_VERSION;
use crate::text;
use crate::tree::Depth;

#[derive(Args)]
pub struct Check {
    /// Pipeline files, tasks or folders of tasks
    #[arg(value_name = "PATH", default_value = DEFAULT_PIPELINE)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    vars: Vars,
    /// How to print the result
    #[arg(long, value_enum, default_value_t = Format::Text)]
    format: Format,
}

impl Check {
    pub(super) fn run(&self) -> Exit {
        let mut diagnostics = Diagnostics::default();
        let mut loader = Loader::new(Depth::Names);
        let mut pipelines = 0;
        for path in &self.paths {
            // Apart, since one path's errors would cut short the checks of the next.
            let mut found = Diagnostics::default();
            if path.is_dir() {
                loader.load(path, &Filter::default(), &mut found);
            } else if path.ends_with("task.toml") && path.is_file() {
                loader.load(
                    &std::path::absolute(path).unwrap_or_default().with_file_name(""),
                    &Filter::default(),
                    &mut found,
                );
            } else {
                pipelines += 1;
                plan::compile(&Request { path, vars: &self.vars.vars, steps: &[] }, &mut loader, &mut found);
            }
            diagnostics.extend(found);
        }

        let tasks = loader.tasks_seen();
        if self.format == Format::Json {
            output::json(
                &serde_json::json!({"format_version": FORMAT_VERSION, "tasks": tasks, "diagnostics": diagnostics.sorted()}),
            );
        } else {
            output::diagnostics(&diagnostics);
            let pipelines =
                if pipelines > 0 { format!("{} and ", text::count(pipelines, "pipeline")) } else { String::new() };
            let [errors, warnings] = [(Severity::Error, "error"), (Severity::Warning, "warning")]
                .map(|(severity, noun)| text::count(diagnostics.count(severity), noun));
            output::result(&format!("Checked {pipelines}{}: {errors}, {warnings}\n", text::count(tasks, "task")));
        }
        if diagnostics.has_errors() { Exit::BadInput } else { Exit::Passed }
    }
}
