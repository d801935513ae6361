//! Finds a folder's branch, commit and base branch, from git and from a CI service's variables.

mod ci;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, LazyLock};

use ci::{Build, BuildKind};
use serde::{Deserialize, Serialize};

/// The names to try for the default branch when neither git nor the CI service names it.
const COMMON_DEFAULT_BRANCHES: [&str; 3] = ["main", "master", "trunk"];

/// A branch and a commit. Both are `None` outside a repository.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    pub branch: Option<String>,
    pub commit: Option<String>,
}

/// The branch that a run is compared with.
#[derive(Clone, Default, PartialEq)]
pub enum Base {
    /// The run is compared with its own branch.
    #[default]
    None,
    /// The target branch of a pull request or a merge queue.
    Named(String),
    /// The default branch, which is the base for a tag and for a commit that a CI job checked out by itself.
    DefaultBranch,
}

#[derive(Clone, Default)]
pub struct Checkout {
    pub revision: Revision,
    pub base: Base,
    /// Git's error message, if git could not read the repository.
    pub error: Option<String>,
    /// The top folder of the repository, or `None` outside a repository.
    root: Option<PathBuf>,
    default_branch: Option<String>,
}

/// A checkout that is inspected when it is first read.
pub type LazyCheckout = Arc<LazyLock<Checkout, Box<dyn FnOnce() -> Checkout + Send>>>;

impl Checkout {
    /// Works like [`Self::of`], but starts git only if the result is read.
    pub fn lazily(folder: PathBuf) -> LazyCheckout {
        Arc::new(LazyLock::new(Box::new(move || Self::of(&folder))))
    }

    /// Inspects the checkout that holds `folder`, which must be an absolute path.
    pub fn of(folder: &Path) -> Self {
        let root = root(folder);
        // On a runner without git, GitHub's checkout action unpacks an archive, which has no `.git`.
        let is_archive = ci::variable("GITHUB_WORKSPACE").is_some_and(|workspace| folder.starts_with(workspace));
        let build = if root.is_some() || is_archive { Build::from_variables() } else { Build::default() };
        let head = if root.is_some() { head(folder) } else { Ok(Revision::default()) };
        let error = head.as_ref().err().cloned();
        let head = head.unwrap_or_default();

        let (branch, base) = match ci::variable("EVALWRIGHT_BRANCH") {
            Some(named) => (Some(named), Base::None),
            None => branch_and_base(&head, &build),
        };
        let base = ci::variable("EVALWRIGHT_BASE_BRANCH").map_or(base, Base::Named);
        let revision = Revision { branch, commit: head.commit.or(build.commit) };
        Self { revision, base, error, root, default_branch: build.default_branch }
    }

    /// Returns the default branch if it is known, and otherwise the names that it commonly has.
    pub fn default_branches(&self) -> Vec<String> {
        let of_origin = || {
            let target = ask(self.root.as_ref()?, &["symbolic-ref", "--quiet", "refs/remotes/origin/HEAD"])?;
            target.strip_prefix("refs/remotes/origin/").map(str::to_owned)
        };
        match self.default_branch.clone().or_else(of_origin) {
            Some(known) => vec![known],
            None if self.root.is_none() && self.revision.branch.is_none() => Vec::new(),
            None => COMMON_DEFAULT_BRANCHES.map(str::to_owned).into(),
        }
    }

    /// Returns the branch that this checkout is compared with, or `None` if that is the checkout's own branch.
    pub fn base_branch(&self) -> Option<String> {
        match &self.base {
            Base::None => None,
            Base::Named(branch) => Some(branch.clone()),
            Base::DefaultBranch => {
                let names = self.default_branches();
                names.iter().find(|name| self.tip(name).is_some()).or(names.first()).cloned()
            }
        }
    }

    /// Returns the full reference of `branch`, preferring origin's copy to the local branch.
    fn tip(&self, branch: &str) -> Option<String> {
        let root = self.root.as_ref()?;
        let references = [format!("refs/remotes/origin/{branch}"), format!("refs/heads/{branch}")];
        references.into_iter().find(|reference| ask(root, &["show-ref", "--verify", reference]).is_some())
    }

    /// Returns whether `branch` has the file at `path`, or `None` if this checkout lacks the branch.
    pub fn branch_has(&self, branch: &str, path: &Path) -> Option<bool> {
        let root = self.root.as_ref()?;
        let below = path.strip_prefix(root.canonicalize().ok()?).ok()?.to_str()?;
        let listed = ask(root, &["--literal-pathspecs", "ls-tree", "--name-only", &self.tip(branch)?, "--", below])?;
        Some(!listed.is_empty())
    }
}

/// Returns the commit that is checked out, and the branch unless the head is detached.
fn head(folder: &Path) -> Result<Revision, String> {
    // Starting git is much of a short command's time, so one call asks for both. It fails before the first commit.
    let both = ask(folder, &["rev-parse", "HEAD", "--symbolic-full-name", "HEAD", "--"]).unwrap_or_default();
    if let [commit, name, "--"] = both.lines().collect::<Vec<_>>()[..] {
        let branch = (name != "HEAD").then(|| branch_name(name));
        return Ok(Revision { branch, commit: Some(commit.to_owned()) });
    }
    Ok(Revision {
        branch: run(folder, &["symbolic-ref", "--quiet", "HEAD"])?.as_deref().map(branch_name),
        commit: run(folder, &["rev-parse", "--quiet", "--verify", "HEAD"])?,
    })
}

fn branch_name(reference: &str) -> String {
    reference.strip_prefix("refs/heads/").unwrap_or(reference).to_owned()
}

/// Chooses the branch under which a run is recorded, and its base. Only a branch's own commits may be recorded under
/// its name, because they become the branch's history.
fn branch_and_base(head: &Revision, build: &Build) -> (Option<String>, Base) {
    let is_other_commit =
        head.commit.as_ref().zip(build.commit.as_ref()).is_some_and(|(head, requested)| !head.starts_with(requested));
    let name = head.branch.clone().or_else(|| build.name.clone());
    let pull_name = |name: &str| Some(format!("pull/{name}"));
    match (&build.kind, name) {
        // A fork's `main` must not add to the history of the `main` that it would be merged into.
        (BuildKind::Merge(Some(base)), Some(name)) if name == *base => (pull_name(&name), Base::Named(name)),
        (BuildKind::Merge(Some(base)), name) => (name, Base::Named(base.clone())),
        (BuildKind::Merge(None) | BuildKind::Tag, _) => (build.name.clone(), Base::DefaultBranch),
        (BuildKind::Branch, Some(name)) if is_other_commit && build.name.as_ref() == Some(&name) => {
            (pull_name(&name), Base::DefaultBranch)
        }
        (BuildKind::Branch, name) => (name, Base::None),
    }
}

/// Returns the top folder of the checkout that holds `folder`, which must be an absolute path.
pub fn root(folder: &Path) -> Option<PathBuf> {
    folder.ancestors().find(|above| above.join(".git").exists()).map(Path::to_owned)
}

/// Runs git and returns its output, or `None` if git fails.
pub fn ask(folder: &Path, arguments: &[&str]) -> Option<String> {
    run(folder, arguments).ok().flatten()
}

/// Runs git and returns its output. Returns `Ok(None)` for exit code 1, which is how a git query answers "no".
fn run(folder: &Path, arguments: &[&str]) -> Result<Option<String>, String> {
    let output = Command::new("git").args(arguments).current_dir(folder).stdin(Stdio::null()).output();
    let output = output.map_err(|error| format!("git cannot be started: {error}"))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    match output.status.code() {
        Some(0) => Ok(Some(text(&output.stdout))),
        Some(1) => Ok(None),
        _ => Err(text(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_head_is_found_in_every_state_of_a_repository() {
        let folder = tempfile::tempdir().unwrap();
        let git = |line: &str| {
            let settings = "-c user.name=a -c user.email=a@example.com -c commit.gpgsign=false".split(' ');
            ask(folder.path(), &settings.chain(line.split(' ')).collect::<Vec<_>>()).expect(line)
        };
        let revision = |branch: Option<&str>, commit: Option<&str>| {
            Ok(Revision { branch: branch.map(str::to_owned), commit: commit.map(str::to_owned) })
        };
        git("init --initial-branch=work/new");
        assert_eq!(head(folder.path()), revision(Some("work/new"), None));
        git("commit --allow-empty --message=first");
        let commit = git("rev-parse HEAD");
        // A file or a tag can have the name of the head or of the branch.
        std::fs::write(folder.path().join("HEAD"), "").unwrap();
        for tag in ["work/new", "HEAD"] {
            git(&format!("update-ref refs/tags/{tag} {commit}"));
            assert_eq!(head(folder.path()), revision(Some("work/new"), Some(&commit)));
        }
        git("update-ref -d refs/tags/HEAD");
        git("checkout --detach");
        assert_eq!(head(folder.path()), revision(None, Some(&commit)));
    }
}
