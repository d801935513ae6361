//! Walks a folder to list the files that belong in its tree, and refuses files that could not work in a sandbox.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::checkout;
use super::content::{self, ENTRY_SCRIPTS, Head, LFS_POINTER_SIZES, Normalization, Scripts};
use super::dockerignore::Dockerignore;
use super::error::TreeError;
use super::hashes::{hash, hash_of_content};
use super::listing::{Entry, Listing};
use super::rules::{Depth, Provenance, Rules, is_project_matter};
use crate::model::secret;
use crate::util::digest::Digest;
use crate::util::input::{self, Limit};

/// Git converts the line endings of all text files alike, so a sample of small files shows whether to ask git about
/// them.
const SAMPLED_FILES: usize = 16;
const SAMPLED_SIZE: u64 = 1 << 20;

/// What the caller knows of the path to walk. Resolving a path takes a system call for each of its parts.
#[derive(Clone, Copy, PartialEq)]
pub enum PathKind {
    CanonicalFolder,
    Unknown,
}

pub struct Walk<'a> {
    pub root: PathBuf,
    /// The entries, with each file hashed as it is on disk.
    pub listing: Listing,
    pub normalizations: BTreeMap<String, Normalization>,
    pub has_windows_line_ends: bool,
    rules: Rules<'a>,
    provenance: Provenance,
    depth: Depth,
    sampled: usize,
    /// The ignore files of the folders being read, outermost first.
    ignores: Vec<Gitignore>,
    docker: Option<Dockerignore>,
    /// The canonical paths of the folders being read, for detecting a link that loops.
    ancestors: Vec<PathBuf>,
}

impl<'a> Walk<'a> {
    pub fn of(
        path: &Path,
        kind: PathKind,
        rules: Rules<'a>,
        provenance: Provenance,
        depth: Depth,
    ) -> Result<Self, TreeError> {
        let mut walk = Self {
            root: path.to_owned(),
            listing: Listing::new(),
            normalizations: BTreeMap::new(),
            has_windows_line_ends: false,
            rules,
            provenance,
            depth,
            sampled: 0,
            ignores: Vec::new(),
            docker: None,
            ancestors: Vec::new(),
        };
        if kind == PathKind::Unknown
            && !path.is_dir()
            && let Some(parent) = path.parent()
            && let Some(name) = path.file_name()
        {
            walk.root = parent.to_owned();
            walk.entry(path, name.to_string_lossy().into_owned(), path.symlink_metadata())?;
        } else {
            if matches!(rules, Rules::Context) {
                walk.docker = Dockerignore::read(path)?;
            }
            let real = if kind == PathKind::CanonicalFolder { path.to_owned() } else { walk.resolve(path)? };
            walk.folder(path, real, "")?;
        }
        Ok(walk)
    }

    fn ignore_file(&self) -> Option<&'static str> {
        match self.rules {
            Rules::Context | Rules::ComposeProject => None,
            Rules::TaskPart { .. } => Some(".harborignore"),
            Rules::Agent | Rules::HostAgent => Some(".evalwrightignore"),
        }
    }

    /// Lists the entries of a folder whose canonical path is `real`. Returns `true` if the folder holds only strays, and
    /// so would not exist in a fresh checkout.
    fn folder(&mut self, path: &Path, real: PathBuf, prefix: &str) -> Result<bool, TreeError> {
        if self.ancestors.contains(&real) {
            return Err(TreeError::new(path, "is a link to a folder above it"));
        }
        let outer_ignores = self.ignores.len();
        if let Some(file) = self.ignore_file().map(|name| path.join(name)).filter(|file| file.is_file()) {
            self.ignores.push(read_ignore_file(path, &file)?);
        }
        self.ancestors.push(real.clone());
        let mut children =
            fs::read_dir(path).and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(TreeError::unreadable(path))?;
        children.sort_by_cached_key(fs::DirEntry::file_name);
        let listed_before = self.listing.len();
        let mut has_strays = false;
        for child in children {
            let child_path = child.path();
            let name = child
                .file_name()
                .into_string()
                .map_err(|_| TreeError::new(&child_path, "has a name that is not UTF-8"))?;
            let relative = format!("{prefix}{name}");
            let may_be_stray =
                self.provenance == Provenance::WorkingCopy && relative.split('/').any(checkout::is_stray);
            if may_be_stray && !checkout::is_tracked(&real.join(&name)) {
                has_strays = true;
            } else if !self.is_ignored(&child_path, &name) && !secret::is_env_file(&real.join(&name)) {
                self.entry(&child_path, relative, child.metadata())?;
            }
        }
        self.ancestors.pop();
        self.ignores.truncate(outer_ignores);
        Ok(has_strays && self.listing.len() == listed_before)
    }

    fn is_ignored(&self, path: &Path, name: &str) -> bool {
        let is_store = || path.join("store.json").is_file() && path.join("runs").is_dir();
        let is_metadata = match self.rules {
            Rules::Agent | Rules::HostAgent if [".git", ".evalwright"].contains(&name) || is_store() => true,
            Rules::HostAgent => is_project_matter(path, name),
            _ => false,
        };
        let innermost_match =
            self.ignores.iter().rev().map(|ignore| ignore.matched(path, path.is_dir())).find(|found| !found.is_none());
        is_metadata || self.ignore_file() == Some(name) || innermost_match.is_some_and(|found| found.is_ignore())
    }

    /// Lists one entry. If it is a link, `metadata` is the link's own.
    fn entry(&mut self, path: &Path, relative: String, metadata: std::io::Result<Metadata>) -> Result<(), TreeError> {
        let mut metadata = metadata.map_err(TreeError::unreadable(path))?;
        if let Some(docker) = self.docker.as_ref().filter(|docker| docker.excludes(&relative)) {
            // A later `!pattern` can bring back a file below an excluded folder.
            if metadata.is_dir() && docker.has_exceptions() {
                self.folder(path, self.resolve(path)?, &format!("{relative}/"))?;
            }
            return Ok(());
        }
        if metadata.is_symlink() {
            if self.rules.is_context() {
                let target = path.read_link().map_err(TreeError::unreadable(path))?;
                self.listing.insert(relative, Entry::Link { target: target.to_string_lossy().into_owned() });
                return Ok(());
            }
            let real = self.resolve(path)?;
            if secret::is_env_file(&real) {
                return Ok(());
            }
            metadata = real.metadata().map_err(TreeError::unreadable(path))?;
        }
        if metadata.is_dir() {
            let has_only_strays = self.folder(path, self.resolve(path)?, &format!("{relative}/"))?;
            if !has_only_strays {
                self.listing.insert(relative, Entry::Folder);
            }
            Ok(())
        } else if metadata.is_file() {
            self.file(path, relative, &metadata)
        } else {
            Err(TreeError::new(path, "is not a file, a folder or a link"))
        }
    }

    fn file(&mut self, path: &Path, relative: String, metadata: &Metadata) -> Result<(), TreeError> {
        let head = self.inspect(path, &relative, metadata.len())?;
        let sha256 = match (self.depth, head.as_ref().and_then(Head::whole_file)) {
            (Depth::Content, Some(content)) => hash_of_content(path, content),
            (Depth::Content, None) => hash(path).map_err(TreeError::unreadable(path))?,
            (Depth::Names, _) => Digest::of(path.as_os_str().as_encoded_bytes()),
        };
        // As in git, only the owner's bit counts, because the other bits depend on the umask.
        let executable = metadata.permissions().mode() & 0o100 != 0;
        self.listing.insert(relative, Entry::File { sha256, executable });
        Ok(())
    }

    /// Checks the start of a file if the file is a script, is sampled for line endings, or has the size of an LFS
    /// pointer. Returns that start if it was read.
    fn inspect(&mut self, path: &Path, relative: &str, size: u64) -> Result<Option<Head>, TreeError> {
        let scripts = self.rules.scripts();
        let is_normalized = scripts.normalizes(relative);
        let is_script = is_normalized || (scripts == Scripts::Normalized && relative.ends_with(".py"));
        let is_sampled =
            self.provenance == Provenance::WorkingCopy && self.sampled < SAMPLED_FILES && size < SAMPLED_SIZE;
        if !is_script && !is_sampled && !LFS_POINTER_SIZES.contains(&size) {
            return Ok(None);
        }
        let head = Head::read(path).map_err(TreeError::unreadable(path))?;
        if head.is_lfs_pointer() {
            return Err(TreeError::lfs_pointer(path));
        }
        if is_script {
            head.check_script().map_err(TreeError::of_input(path))?;
        }
        let is_entry_script = matches!(self.rules, Rules::TaskPart { .. }) && ENTRY_SCRIPTS.contains(&relative);
        if is_normalized && (is_entry_script || relative == "SKILL.md") && !head.is_whole_valid_entry() {
            content::check_entry(path).map_err(|problem| TreeError::new(path, problem))?;
        }
        if is_normalized && head.may_need_normalizing() {
            self.normalizations.insert(relative.to_owned(), Normalization::Script);
        }
        if !is_normalized {
            self.sampled += 1;
        }
        self.has_windows_line_ends |= head.has_windows_line_ends();
        Ok(Some(head))
    }

    fn resolve(&self, path: &Path) -> Result<PathBuf, TreeError> {
        let real = path.canonicalize().map_err(TreeError::unreadable(path))?;
        match self.rules {
            Rules::TaskPart { task, .. } if !real.starts_with(task) => {
                Err(TreeError::new(path, "is a link that leaves the task"))
            }
            _ => Ok(real),
        }
    }
}

fn read_ignore_file(folder: &Path, file: &Path) -> Result<Gitignore, TreeError> {
    let text = input::text(file, Limit::SETTINGS).map_err(TreeError::of_input(file))?;
    let invalid = |error| TreeError::new(file, format!("is not valid: {error}"));
    let mut builder = GitignoreBuilder::new(folder);
    for line in text.split(['\n', '\r']) {
        builder.add_line(None, line).map_err(invalid)?;
    }
    builder.build().map_err(invalid)
}
