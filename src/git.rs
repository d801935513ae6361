//! What git says about a folder.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::{Deserialize, Serialize};

/// Both are unknown outside a repository.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Revision {
    pub branch: Option<String>,
    pub commit: Option<String>,
}

impl Revision {
    pub fn of(folder: &Path) -> Self {
        if root(folder).is_none() {
            return Self::default();
        }
        // CI services check out a detached head, and name the branch in a variable.
        let from_ci = || {
            ["GITHUB_HEAD_REF", "GITHUB_REF_NAME", "CI_COMMIT_REF_NAME"]
                .into_iter()
                .find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
        };
        Self {
            branch: ask(folder, &["symbolic-ref", "--quiet", "--short", "HEAD"]).or_else(from_ci),
            commit: ask(folder, &["rev-parse", "--quiet", "--verify", "HEAD"]),
        }
    }
}

/// The top of the checkout that holds `folder`, an absolute path.
pub fn root(folder: &Path) -> Option<PathBuf> {
    folder.ancestors().find(|above| above.join(".git").exists()).map(Path::to_owned)
}

/// What a git command prints, if it succeeds.
pub fn ask(folder: &Path, arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).current_dir(folder).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
