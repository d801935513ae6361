//! One task folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::config::Config;
use crate::diagnostic::{Diagnostic, Diagnostics, Source};
use crate::text;
use crate::tree::{Depth, Rules, Tree};

#[derive(Debug)]
pub struct Task {
    /// `[task].name`, or else the folder's name.
    pub name: String,
    /// Canonical.
    pub dir: PathBuf,
    pub config: Config,
    pub instruction: String,
    /// The Dockerfile, unless the task names a ready image.
    pub dockerfile: Option<Arc<Source>>,
    /// `None` where the task has no such folder, or it is not used.
    pub environment: Option<Arc<Tree>>,
    pub tests: Arc<Tree>,
    pub solution: Option<Arc<Tree>>,
}

/// A task whose `task.toml` has been read, which is enough to filter it.
pub struct Candidate {
    /// As the dataset lists it, which may be a link.
    pub path: PathBuf,
    pub folder_name: String,
    dir: PathBuf,
    pub config: Option<Config>,
    diagnostics: Diagnostics,
}

impl Candidate {
    pub fn read(path: &Path) -> Self {
        let folder_name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let dir = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let mut diagnostics = Diagnostics::default();
        let source = diagnostics.keep(required(&dir, "task.toml").and_then(|file| Source::read(&file)));
        let config = source.and_then(|source| Config::parse(&source, &mut diagnostics));
        Self { path: path.to_owned(), folder_name, dir, config, diagnostics }
    }

    pub fn name(&self) -> &str {
        self.config.as_ref().and_then(|config| config.name.as_deref()).unwrap_or(&self.folder_name)
    }

    /// Reads the rest. The task is `None` if any diagnostic is an error.
    pub fn load(mut self, depth: Depth) -> (Option<Task>, Diagnostics) {
        let mut diagnostics = std::mem::take(&mut self.diagnostics);
        let task = self.finish(depth, &mut diagnostics);
        (task.filter(|_| !diagnostics.has_errors()), diagnostics)
    }

    fn finish(self, depth: Depth, diagnostics: &mut Diagnostics) -> Option<Task> {
        let name = self.name().to_owned();
        let (dir, config) = (self.dir, self.config?);
        let unsupported = |feature: &str| {
            Diagnostic::error(format!("task `{name}` needs {feature}, which evalwright cannot give it"))
        };
        diagnostics.extend(config.unsupported.iter().map(|(feature, span)| unsupported(feature).at(span)));
        let compose = dir.join("environment/docker-compose.yaml");
        if compose.exists() {
            diagnostics.push(unsupported("Docker Compose").in_file(&compose));
        }
        if compose.exists() || !config.unsupported.is_empty() {
            return None;
        }

        let instruction = diagnostics.keep(required(&dir, "instruction.md").and_then(|file| Source::read(&file)));
        let dockerfile = match config.environment.docker_image {
            Some(_) => None,
            None => {
                let file = required(&dir, "environment/Dockerfile")
                    .map_err(|error| error.hint("add one, or set `docker_image` in `task.toml`"));
                diagnostics.keep(file.and_then(|file| Source::read(&file)))
            }
        };
        diagnostics.keep(required(&dir, "tests/test.sh"));

        let mut tree = |folder: &str, rules| {
            let path = Some(dir.join(folder)).filter(|path| path.is_dir())?;
            let tree = Tree::read(&path, rules, depth)
                .map_err(|error| Diagnostic::error(error.to_string()).in_file(&error.path));
            diagnostics.keep(tree).map(Arc::new)
        };
        let environment = tree("environment", Rules::Context).filter(|tree| !tree.listing.is_empty());
        let [tests, solution] = ["tests", "solution"].map(|folder| tree(folder, Rules::TaskPart { task: &dir }));
        let solution = solution.filter(|solution| solution.listing.contains_key("solve.sh"));
        let instruction = strip_canary(&instruction?.text).to_owned();
        Some(Task { name, config, instruction, dockerfile, environment, tests: tests?, solution, dir })
    }
}

impl Task {
    /// The files to copy into the working directory: those of a task that has a ready image and
    /// nothing to build.
    pub fn loose_files(&self) -> Option<&Arc<Tree>> {
        self.environment.as_ref().filter(|tree| !tree.listing.contains_key("Dockerfile"))
    }
}

fn required(dir: &Path, file: &str) -> Result<PathBuf, Diagnostic> {
    let path = dir.join(file);
    if path.is_file() {
        return Ok(path);
    }
    Err(Diagnostic::error(format!("task `{}` has no `{file}`", text::path(dir))).in_file(&path))
}

/// Drops the leading comment lines that mark a benchmark's text against training on it.
fn strip_canary(mut text: &str) -> &str {
    let is_canary = |line: &str| {
        let is_comment = line.starts_with('#') || (line.starts_with("<!--") && line.ends_with("-->"));
        is_comment && line.to_lowercase().contains("canary")
    };
    for dropped in [&is_canary as &dyn Fn(&str) -> bool, &str::is_empty] {
        while let Some(line) = text.split_inclusive('\n').next().filter(|line| dropped(line.trim())) {
            text = &text[line.len()..];
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::strip_canary;

    #[test]
    fn only_leading_canary_lines_are_dropped() {
        assert_eq!(strip_canary("<!-- CANARY a -->\r\n # canary b\n\n \nDo it.\n# canary\n"), "Do it.\n# canary\n");
        assert_eq!(strip_canary("Feed the canary.\n"), "Feed the canary.\n");
    }
}
