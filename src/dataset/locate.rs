//! Finds the folders that hold tasks.

use std::fs::DirEntry;
use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::util::diagnostic::Diagnostic;
use crate::util::text;

/// A folder that should hold a task.
pub struct TaskFolder {
    /// The folder's name within its dataset.
    pub name: String,
    /// The folder's path, which may be a link.
    pub path: PathBuf,
    /// Whether `path` is known to be canonical. Resolving a path takes a call for each of its parts.
    pub is_canonical: bool,
    pub origin: Option<Origin>,
}

/// Where a downloaded task came from.
#[derive(Clone, Debug)]
pub struct Origin {
    /// The canonical path of the download that holds the task.
    pub root: PathBuf,
    pub id: TaskId,
    /// Whether the task is more than one level below its dataset's folder.
    pub is_nested: bool,
}

/// Identifies a downloaded task, in the form that Harbor serialises.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum TaskId {
    Git { git_url: String, git_commit_id: String, path: String },
    Package { org: String, name: String, r#ref: String },
}

/// Finds the task at `path`, or the tasks below it. Fails if there are none.
pub fn locate(path: &Path) -> Result<Vec<TaskFolder>, Diagnostic> {
    let unreadable =
        |error| Diagnostic::error(format!("cannot read the tasks in `{}`: {error}", text::path(path))).in_file(path);
    let path = path.canonicalize().map_err(|error| unreadable(error).of_missing_file())?;
    if path.is_file() {
        let error = Diagnostic::error(format!("`{}` is a file, not a folder of tasks", text::path(&path)));
        return Err(error.in_file(&path).hint("to make tasks from a table, give it to a pipeline's dataset as `rows`"));
    }
    let folders = search(&path).map_err(unreadable)?;
    if folders.is_empty() {
        let error = Diagnostic::error(format!("`{}` holds no task", text::path(&path))).in_file(&path);
        return Err(error
            .of_missing_file()
            .hint("a dataset is a folder with a `task.toml`, or a folder of such folders"));
    }
    let located = |Found { folder, is_through_link }| TaskFolder {
        name: name_in(&path, &folder),
        path: folder,
        is_canonical: !is_through_link,
        origin: None,
    };
    Ok(folders.into_iter().map(located).collect())
}

pub fn folder_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns a task's path below its dataset's folder, or the folder's own name if the dataset is a single task.
pub fn name_in(dataset: &Path, task: &Path) -> String {
    match task.strip_prefix(dataset) {
        Ok(below) if below != Path::new("") => below.to_string_lossy().into_owned(),
        _ => folder_name(task),
    }
}

/// Returns `path` if it is a task, and otherwise all the task folders below it, at any depth.
pub fn task_folders(path: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(search(path)?.into_iter().map(|found| found.folder).collect())
}

struct Found {
    folder: PathBuf,
    /// Whether the search followed a link on its way to the folder.
    is_through_link: bool,
}

fn search(path: &Path) -> io::Result<Vec<Found>> {
    // Fail with the system's own error if the path is not a readable folder.
    path.read_dir()?;
    let mut found = Vec::new();
    find_tasks(path, false, &mut Vec::new(), &mut found)?;
    Ok(found)
}

fn has(folder: &Path, file: &str) -> bool {
    folder.join(file).symlink_metadata().is_ok()
}

/// Near the top, an instruction or a test script is enough to mark a task, so that a task that lacks its `task.toml` is
/// reported instead of skipped.
fn is_task(folder: &Path, depth: usize) -> bool {
    if has(folder, "task.toml") {
        return true;
    }
    match depth {
        0 | 1 => has(folder, "instruction.md") || has(folder, "tests/test.sh"),
        _ => has(folder, "instruction.md") && has(folder, "tests/test.sh"),
    }
}

/// Adds the tasks at or below `folder` to `found`, in order of name. A task's own folder is never listed, which saves
/// time in a large dataset. `ancestors` holds the canonical paths of the folders being searched.
fn find_tasks(
    folder: &Path,
    is_through_link: bool,
    ancestors: &mut Vec<PathBuf>,
    found: &mut Vec<Found>,
) -> io::Result<()> {
    if is_task(folder, ancestors.len()) {
        found.push(Found { folder: folder.to_owned(), is_through_link });
        return Ok(());
    }
    let name = folder_name(folder);
    let is_foreign = name.starts_with('.') || name == "node_modules" || has(folder, "store.json");
    if is_foreign && !ancestors.is_empty() {
        return Ok(());
    }
    let naming_folder = |error: io::Error| io::Error::other(format!("`{}`: {error}", text::path(folder)));
    let canonical = folder.canonicalize().map_err(naming_folder)?;
    // A link back to a folder above holds no new task.
    if ancestors.contains(&canonical) {
        return Ok(());
    }
    let mut children = folder.read_dir().and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(naming_folder)?;
    children.sort_by_cached_key(DirEntry::file_name);
    ancestors.push(canonical);
    for child in children {
        let kind = child.file_type()?;
        if kind.is_dir() || (kind.is_symlink() && child.path().is_dir()) {
            find_tasks(&child.path(), is_through_link || kind.is_symlink(), ancestors, found)?;
        }
    }
    ancestors.pop();
    Ok(())
}
