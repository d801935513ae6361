//! Downloads datasets from git repositories and registries.
//!
//! A [`Source`] is what the user wrote, and may point to different files over time. A [`Pin`] is what a source resolved
//! to, and always gives the same files. Once a pin has been fetched, only [`Fetcher::resolve`] needs the network.

mod fetcher;
mod git;
mod package;
mod package_settings;
mod pin;
mod reference;
pub mod registry;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::harbor::{Digests, dataset_digest};
use super::locate::{folder_name, name_in, task_folders};
use super::{Origin, TaskFolder, TaskId};
use crate::util::diagnostic::Diagnostic;
use crate::util::digest::Digest;
use crate::util::http::public_url;
use crate::util::input::{self, Limit};
use crate::util::parallel;
pub use fetcher::Fetcher;
pub use git::inner_path;
pub use pin::{GitPin, Pin};
pub use reference::repository;
use reference::split_version;
use registry::Registry;

#[derive(Clone, Debug)]
pub enum Source {
    Git {
        url: String,
        rev: Option<String>,
        subdir: Option<String>,
    },
    /// A dataset in a `registry.json`, referred to as `name` or `name@version`.
    Listed {
        reference: String,
        registry: Registry,
    },
    /// A dataset or a single task in the package registry, referred to as `org/name` or `org/name@ref`.
    Package {
        reference: String,
    },
}

impl Source {
    /// Returns the source that a reference names. A name that contains a slash is a package.
    pub fn named(reference: &str, registry: Registry) -> Self {
        let reference = reference.to_owned();
        if split_version(&reference).0.contains('/') {
            Self::Package { reference }
        } else {
            Self::Listed { reference, registry }
        }
    }

    /// Returns the source's name in a lock file, which is the same on every machine.
    pub fn id(&self) -> String {
        match self {
            Self::Git { url, rev, subdir } => {
                let parts = [("rev", rev), ("subdir", subdir)];
                let parts: String =
                    parts.iter().filter_map(|(name, value)| Some(format!(" {name}={}", value.as_ref()?))).collect();
                format!("git {}{parts}", public_url(url))
            }
            Self::Listed { reference, registry: Registry::Default } | Self::Package { reference } => reference.clone(),
            // The name includes a hash of the user's registry file, so that a pin is not used after an edit, or for
            // another file with the same name.
            Self::Listed { reference, registry: registry @ Registry::File { path, .. } } => {
                let text = input::text(path, Limit::RECORD).unwrap_or_default();
                let hash = Digest::of(text.split_whitespace().collect::<String>());
                format!("{reference} in {registry} content={}", hash.short(8))
            }
            Self::Listed { reference, registry } => format!("{reference} in {registry}"),
        }
    }
}

impl Fetcher {
    /// Returns a pin of what the source points to now. The pin has no digest until it has been fetched.
    pub fn resolve(&self, source: &Source) -> Result<Pin, Diagnostic> {
        match source {
            Source::Git { url, rev, subdir } => {
                let paths = vec![git::inner_path(subdir.as_deref().unwrap_or_default())?];
                Ok(Pin {
                    git: vec![GitPin { url: public_url(url), commit: self.commit(url, rev.as_deref())?, paths }],
                    ..Pin::default()
                })
            }
            Source::Listed { reference, registry } => self.resolve_listed(reference, registry),
            Source::Package { reference } => package::resolve(reference),
        }
    }

    /// Returns the pin's tasks in order of name, downloading them if necessary.
    pub fn fetch(&self, source: &Source, pin: &Pin) -> Result<Vec<TaskFolder>, Diagnostic> {
        let mut tasks = Vec::new();
        for part in &pin.git {
            // A pin's URL has no login, so use the source's URL if it names the same repository.
            let url = match source {
                Source::Git { url, .. } | Source::Listed { registry: Registry::Repository { url, .. }, .. }
                    if public_url(url) == part.url =>
                {
                    url
                }
                _ => &part.url,
            };
            let root = self.checkout(url, &part.commit, &part.paths)?;
            for path in &part.paths {
                tasks.extend(tasks_in(&root, path, part)?);
            }
        }
        let packages = parallel::map(pin.packages.iter().collect(), |(name, hash)| self.package(name, hash));
        tasks.extend(packages.into_iter().collect::<Result<Vec<_>, _>>()?);
        if let Source::Listed { registry: Registry::File { path, .. }, .. } = source {
            for folder in &pin.local {
                tasks.extend(super::locate(&path.with_file_name("").join(folder))?);
            }
        }
        disambiguate_names(&mut tasks);
        tasks.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(tasks)
    }
}

/// Returns Harbor's digest of those of `tasks` that were downloaded.
pub fn digest(tasks: &[TaskFolder]) -> Result<String, Diagnostic> {
    // Harbor's digest, which lock files hold, does not cover nested tasks. The commit pins them instead.
    let is_covered =
        |task: &&TaskFolder| task.origin.as_ref().is_some_and(|origin| !origin.is_nested) && !task.path.is_symlink();
    let downloaded = tasks.iter().filter(is_covered).collect();
    let digests: Result<_, _> =
        parallel::map(downloaded, |task| Digests::of(&task.path).map(|digests| digests.digest)).into_iter().collect();
    let digests = digests.map_err(|error| Diagnostic::error(format!("cannot read a downloaded task: {error}")))?;
    Ok(format!("sha256:{}", dataset_digest(digests)))
}

fn tasks_in(root: &Path, path: &str, part: &GitPin) -> Result<Vec<TaskFolder>, Diagnostic> {
    let place = format!("`{path}` of {} at {}", part.url, &part.commit[..10]);
    let folder = root
        .join(git::inner_path(path)?)
        .canonicalize()
        .map_err(|_| Diagnostic::error(format!("there is no {place}")))?;
    if !folder.starts_with(root) {
        return Err(Diagnostic::error(format!("{place} is a link that leaves the dataset")));
    }
    let folders = task_folders(&folder).ok().filter(|folders| !folders.is_empty());
    let folders = folders.ok_or_else(|| {
        Diagnostic::error(format!("{place} holds no task")).hint("`subdir` names the folder that holds the tasks")
    })?;
    let dataset = &folder;
    let locate = |folder: PathBuf| {
        let path = folder.strip_prefix(root).unwrap_or(&folder).to_string_lossy().into_owned();
        let name = match path.is_empty() {
            true => folder_name(Path::new(part.url.trim_end_matches(".git"))),
            false => name_in(dataset, &folder),
        };
        let is_nested = name.contains('/');
        let id = TaskId::Git { git_url: part.url.clone(), git_commit_id: part.commit.clone(), path };
        TaskFolder {
            name,
            path: folder,
            is_canonical: false,
            origin: Some(Origin { root: root.to_owned(), id, is_nested }),
        }
    };
    Ok(folders.into_iter().map(locate).collect())
}

/// Renames tasks whose folders have the same name to their paths in the repository.
fn disambiguate_names(tasks: &mut [TaskFolder]) {
    let mut uses = HashMap::<_, usize>::new();
    for task in tasks.iter() {
        *uses.entry(task.name.clone()).or_default() += 1;
    }
    for task in tasks.iter_mut().filter(|task| uses[&task.name] > 1) {
        if let Some(Origin { id: TaskId::Git { path, .. }, .. }) = &task.origin {
            task.name = path.clone();
        }
    }
}
