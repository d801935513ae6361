//! Tasks in Harbor's format, and the folders that hold them.

pub mod config;
mod filter;
mod table;
mod task;
mod variables;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use filter::{Filter, Pattern};
use task::Candidate;
pub use task::Task;
pub use variables::Variables;

use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::tree::Depth;
use crate::{parallel, text};

/// Reads tasks, each once however many datasets hold it.
pub struct Loader {
    pub depth: Depth,
    loaded: HashMap<PathBuf, Option<Arc<Task>>>,
}

impl Loader {
    pub fn new(depth: Depth) -> Self {
        Self { depth, loaded: HashMap::new() }
    }

    /// Sound or not.
    pub fn tasks_seen(&self) -> usize {
        self.loaded.len()
    }

    /// Reads a task, or a folder of tasks, and returns the sound ones that the filter chooses. Each
    /// broken one that it chooses has an error.
    pub fn load(&mut self, path: &Path, filter: &Filter, diagnostics: &mut Diagnostics) -> Vec<Arc<Task>> {
        let Some(folders) = diagnostics.keep(task_folders(path)) else { return Vec::new() };
        let chosen = filter.apply(parallel::map(folders, |folder| Candidate::read(&folder)), diagnostics);
        if chosen.is_empty() && !diagnostics.has_errors() {
            diagnostics.push(Diagnostic::error(format!("the filters leave no task of `{}`", text::path(path))));
        }
        check_names(&chosen, diagnostics);

        let paths: Vec<_> = chosen.iter().map(|task| task.path.clone()).collect();
        let new = chosen.into_iter().filter(|task| !self.loaded.contains_key(&task.path)).collect();
        for (path, (task, found)) in parallel::map(new, |task: Candidate| (task.path.clone(), task.load(self.depth))) {
            diagnostics.extend(found);
            self.loaded.insert(path, task.map(Arc::new));
        }
        paths.iter().filter_map(|path| self.loaded[path].clone()).collect()
    }
}

fn task_folders(path: &Path) -> Result<Vec<PathBuf>, Diagnostic> {
    let unreadable =
        |error| Diagnostic::error(format!("cannot read the tasks in `{}`: {error}", text::path(path))).in_file(path);
    let path = path.canonicalize().map_err(unreadable)?;
    // Any of these marks a task, so that one without its `task.toml` is named, not passed over.
    let is_task =
        |dir: &Path| ["task.toml", "instruction.md", "tests/test.sh"].iter().any(|file| dir.join(file).is_file());
    if is_task(&path) {
        return Ok(vec![path]);
    }
    let children: Result<Vec<_>, _> = path.read_dir().map_err(unreadable)?.map(|child| Ok(child?.path())).collect();
    let mut folders = children.map_err(unreadable)?;
    folders.retain(|child| is_task(child));
    folders.sort();
    if folders.is_empty() {
        let error = Diagnostic::error(format!("`{}` holds no task", text::path(&path))).in_file(&path);
        return Err(error.hint("a dataset is a folder with a `task.toml`, or a folder of such folders"));
    }
    Ok(folders)
}

fn check_names(tasks: &[Candidate], diagnostics: &mut Diagnostics) {
    let mut seen = HashMap::new();
    for task in tasks {
        if let Some(other) = seen.insert(task.name(), &task.path) {
            let message =
                format!("`{}` and `{}` are both named `{}`", text::path(other), text::path(&task.path), task.name());
            diagnostics.push(Diagnostic::error(message).in_file(&task.path));
        }
    }
}
