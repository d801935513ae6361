//! Reads a task's folder into a [`Task`]: first `task.toml`, and then the other files if the filters select the task.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use serde_json::Value as Json;

use super::TaskFolder;
use super::config::{Config, MAIN_SERVICE, Mode, Step};
use super::environment::{Environment, Network, NetworkPolicy};
use super::files::{Storage, TaskFiles};
use super::task::{Task, TaskEnvironment, TaskStep};
use crate::model::compose::{self, ComposeFile};
use crate::model::tree::content::{Head, Normalization, Scripts};
use crate::model::tree::{Assembled, Depth, Provenance, Rules, Tree, TreeError};
use crate::util::diagnostic::{Diagnostic, Diagnostics, Source};
use crate::util::input::Limit;
use crate::util::text;

/// A task whose `task.toml` has been read, which is enough to filter it.
pub struct Candidate {
    pub located: TaskFolder,
    dir: PathBuf,
    pub config: Option<Box<Config>>,
    diagnostics: Diagnostics,
}

impl Candidate {
    pub fn read(located: TaskFolder) -> Self {
        let resolved = if located.is_canonical { None } else { located.path.canonicalize().ok() };
        let dir = resolved.unwrap_or_else(|| located.path.clone());
        let mut diagnostics = Diagnostics::default();
        let links_checked =
            located.origin.as_ref().map_or(Ok(()), |origin| check_links(&located.name, &dir, &origin.root));
        let source = diagnostics.keep(links_checked.and_then(|()| read_required(&dir, "task.toml", Limit::SETTINGS)));
        let config = source.and_then(|source| Config::parse(&source, &mut diagnostics)).map(Box::new);
        Self { located, dir, config, diagnostics }
    }

    /// Returns the candidate for a row of a table. `dir` is the folder that messages name, and `settings` is the row's
    /// `task.toml`. The settings' own metadata takes priority over the row's `columns`.
    pub fn of_row(id: &str, dir: &Path, settings: &Arc<Source>, columns: Vec<(String, Json)>) -> Self {
        let mut diagnostics = Diagnostics::default();
        let mut config = Config::parse(settings, &mut diagnostics).map(Box::new);
        if let Some(config) = &mut config {
            for (name, value) in columns {
                config.metadata.entry(name).or_insert(value);
            }
        }
        let located = TaskFolder { name: id.to_owned(), path: dir.join(id), is_canonical: false, origin: None };
        Self { located, dir: dir.to_owned(), config, diagnostics }
    }

    /// Reads the rest of a row's task from the files that its template gave.
    pub fn load_rendered(self, files: Assembled, row: Arc<Json>) -> (Option<Task>, Diagnostics) {
        let dir = self.located.path.clone();
        let (task, diagnostics) = self.load_from(Storage::Memory(&files));
        let digests = OnceLock::from(None);
        (task.map(|task| Task { dir, row: Some(row), rendered: Some(files), digests, ..task }), diagnostics)
    }

    pub fn name(&self) -> &str {
        self.config.as_ref().and_then(|config| config.task.as_ref()).map_or(&self.located.name, |package| &package.name)
    }

    /// Reads the rest of the task. The task is `None` if any diagnostic is an error.
    pub fn load(self, depth: Depth) -> (Option<Task>, Diagnostics) {
        let provenance = if self.located.origin.is_some() { Provenance::Download } else { Provenance::WorkingCopy };
        self.load_from(Storage::Disk(provenance, depth))
    }

    fn load_from(mut self, storage: Storage) -> (Option<Task>, Diagnostics) {
        let name = self.name().to_owned();
        let Some(config) = self.config else { return (None, self.diagnostics) };
        let files = TaskFiles { dir: &self.dir, storage };
        let mut reader = Reader { dir: &self.dir, files, config: &config, diagnostics: &mut self.diagnostics };
        let mut sandbox = reader.sandbox("environment", config.environment.clone());
        let shared = SharedFiles {
            tests: reader.part("tests", Scripts::Normalized),
            solution: reader.part("solution", Scripts::Normalized),
        };
        let declared: Vec<_> = config.steps.as_ref().map_or(vec![None], |steps| steps.iter().map(Some).collect());
        // `collect` would leave room for four steps, in each of a table's many tasks.
        let mut task_steps = Vec::with_capacity(declared.len());
        task_steps.extend(declared.into_iter().filter_map(|step| reader.step(step, &sandbox, &shared)));
        // If a phase asks for a public network and the task sets no mode, the task counts as asking for one too.
        if task_steps.iter().flat_map(|step| &step.networks).any(|phase| phase.network_mode == Some(Network::Public)) {
            sandbox.environment.network.network_mode.get_or_insert(Network::Public);
        }
        let task = Task {
            name,
            dir: self.dir,
            origin: self.located.origin,
            config,
            agent_sandbox: sandbox,
            steps: task_steps,
            row: None,
            rendered: None,
            digests: OnceLock::new(),
        };
        ((!self.diagnostics.has_errors()).then_some(task), self.diagnostics)
    }
}

/// The task's own `tests/` and `solution/`, which all of its steps share.
struct SharedFiles {
    tests: Option<Arc<Tree>>,
    solution: Option<Arc<Tree>>,
}

struct SeparateVerifier {
    sandbox: TaskEnvironment,
    /// Whether the sandbox's image already contains the tests.
    has_tests: bool,
}

struct Reader<'a> {
    dir: &'a Path,
    files: TaskFiles<'a>,
    config: &'a Config,
    diagnostics: &'a mut Diagnostics,
}

impl Reader<'_> {
    /// Returns `None` if the folder is missing, empty or unreadable.
    fn tree(&mut self, folder: &str, rules: Rules) -> Option<Arc<Tree>> {
        let tree = self.diagnostics.keep(self.files.tree(folder, rules)?.map_err(TreeError::into_diagnostic))?;
        (!tree.listing.is_empty()).then(|| Arc::new(tree))
    }

    fn part(&mut self, folder: &str, scripts: Scripts) -> Option<Arc<Tree>> {
        self.tree(folder, Rules::TaskPart { task: self.dir, scripts })
    }

    fn text(&mut self, file: &str) -> Option<Arc<Source>> {
        self.diagnostics.keep(self.files.text(file, Limit::SETTINGS)?)
    }

    /// Reads an instruction as Harbor does, with Unix line endings and without its canary lines.
    fn instruction(&mut self, file: &str) -> Option<String> {
        let source = self.files.text(file, Limit::DOCUMENT).unwrap_or_else(|| Err(missing(self.dir, file)));
        let source = self.diagnostics.keep(source)?;
        let text = source.text.replace("\r\n", "\n").replace('\r', "\n");
        let text = strip_canary(&text);
        if text.trim().is_empty() {
            self.diagnostics
                .push(Diagnostic::error(format!("`{}` is empty", text::path(&source.path))).in_file(&source.path));
        } else if Head::of(text.as_bytes()).is_lfs_pointer() {
            self.diagnostics.push(TreeError::lfs_pointer(&source.path).into_diagnostic());
        }
        Some(text.to_owned())
    }

    /// Returns the names of a folder's Compose files. A file that the Dockerfile mentions is material for the agent to
    /// work on, so it is left out, unless it has the name that Harbor uses.
    fn compose_files(&self, folder: &str, dockerfile: Option<&Source>) -> Vec<&'static str> {
        let is_copied = |name: &str| {
            let lines = dockerfile
                .into_iter()
                .flat_map(|file| file.text.lines())
                .filter(|line| !line.trim_start().starts_with('#'));
            lines.flat_map(|line| line.split([' ', '\t', '/', '"'])).any(|word| word == name)
        };
        let is_there = |name: &&str| self.files.has(&format!("{folder}/{name}"));
        compose::FILES
            .into_iter()
            .filter(is_there)
            .filter(|name| *name == compose::FILES[0] || !is_copied(name))
            .collect()
    }

    fn sandbox(&mut self, folder: &str, environment: Environment) -> TaskEnvironment {
        let dockerfile_name = format!("{folder}/Dockerfile");
        let mut dockerfile = self.text(&dockerfile_name);
        let names = self.compose_files(folder, dockerfile.as_deref());
        if let [used, other, ..] = names[..] {
            let warning = Diagnostic::warning(format!(
                "task `{}` has both `{used}` and `{other}`, and uses the first",
                text::path(self.dir)
            ));
            self.diagnostics.push(warning.in_file(&self.dir.join(folder).join(other)));
        }
        // With Compose, other services may be built from files that the main service's `.dockerignore` excludes.
        let files = self.tree(folder, if names.is_empty() { Rules::Context } else { Rules::ComposeProject });
        if environment.docker_image.is_none() && names.is_empty() && !self.files.has(&dockerfile_name) {
            self.diagnostics
                .push(missing(self.dir, &dockerfile_name).hint("add one, or set `docker_image` in `task.toml`"));
        }
        if environment.docker_image.is_none()
            && let Some(file) = &dockerfile
        {
            self.diagnostics.extend(unreadable_dockerfile(file));
        }
        if files.as_ref().is_some_and(|files| files.normalizations.get("Dockerfile") == Some(&Normalization::LineEnds))
        {
            dockerfile = dockerfile.map(|file| Source::new(&file.path, &file.text.replace("\r\n", "\n")));
        }
        let compose = names.first().and_then(|name| self.text(&format!("{folder}/{name}")));
        let compose = compose.and_then(|source| self.diagnostics.keep(ComposeFile::parse(source))).map(Arc::new);
        TaskEnvironment { environment, files, dockerfile, compose }
    }

    /// Reads one step. `step` is `None` for a task without `[[steps]]`.
    fn step(&mut self, step: Option<&Step>, agent_sandbox: &TaskEnvironment, shared: &SharedFiles) -> Option<TaskStep> {
        let config = self.config;
        let folder = step.map(|step| format!("steps/{}/", step.name)).unwrap_or_default();
        let instruction = self.instruction(&format!("{folder}instruction.md"));
        let mut step_part = |part: &str, scripts| {
            if step.is_some() { self.part(&format!("{folder}{part}"), scripts) } else { None }
        };
        let own_tests = step_part("tests", Scripts::Normalized);
        let own_solution = step_part("solution", Scripts::Normalized);
        let workdir = step_part("workdir", Scripts::SetupNormalized);
        let (agent, verifier) = step.map_or((&config.agent, &config.verifier), |step| (&step.agent, &step.verifier));
        let own_or_inherited = |own: &NetworkPolicy, task: &NetworkPolicy| {
            if own.network_mode.is_some() { own.clone() } else { task.clone() }
        };
        let verifier_network = own_or_inherited(&verifier.network, &config.verifier.network);

        let mut networks = vec![own_or_inherited(&agent.network, &config.agent.network)];
        let is_separate = verifier.mode().or(config.verifier.mode()) == Some(Mode::Separate);
        let mut separate = if is_separate { Some(self.separate_verifier(step, &folder, agent_sandbox)) } else { None };
        match &mut separate {
            Some(SeparateVerifier { sandbox, .. }) => {
                sandbox.environment.network = own_or_inherited(&verifier_network, &sandbox.environment.network);
            }
            None => networks.push(verifier_network),
        }
        let image_has_tests = separate.as_ref().is_some_and(|separate| separate.has_tests);
        let tests = if image_has_tests { [None, None] } else { [shared.tests.clone(), own_tests] };
        if !image_has_tests && !self.files.has("tests/test.sh") && !self.files.has(&format!("{folder}tests/test.sh")) {
            self.diagnostics.push(missing(self.dir, &format!("{folder}tests/test.sh")));
        }
        let task_step = TaskStep {
            name: step.map(|step| step.name.clone()),
            instruction: instruction?,
            workdir,
            healthcheck: step.and_then(|step| step.healthcheck.clone()),
            solution: own_solution
                .or(shared.solution.clone())
                .filter(|solution| solution.listing.contains_key("solve.sh")),
            agent_timeout_sec: agent.timeout_sec.or(config.agent.timeout_sec),
            agent_user: agent.user.clone().or(config.agent.user.clone()),
            hooks: config
                .verifier
                .collect
                .iter()
                .chain(step.iter().flat_map(|step| &step.verifier.collect))
                .cloned()
                .collect(),
            artifacts: config.artifacts.iter().chain(step.iter().flat_map(|step| &step.artifacts)).cloned().collect(),
            verifier_sandbox: separate.map(|separate| Box::new(separate.sandbox)),
            tests,
            // Unlike the other settings, a step's verifier timeout does not default to the task's.
            verifier_timeout_sec: verifier.timeout_sec,
            verifier_user: verifier.user.clone().or(config.verifier.user.clone()),
            verifier_env: config.verifier.env.with(&verifier.env),
            min_reward: step.map(|step| step.min_reward.clone()).unwrap_or_default(),
            networks,
        };
        if agent_sandbox.compose.is_none() {
            self.report_services(&task_step);
        }
        Some(task_step)
    }

    /// Reports each service other than `main` that a step names, for a task that has no Compose file.
    fn report_services(&mut self, step: &TaskStep) {
        let of_hooks = step.hooks.iter().map(|hook| &hook.service);
        let of_artifacts = step.artifacts.iter().filter_map(|artifact| artifact.service.as_ref());
        for service in of_hooks.chain(of_artifacts).filter(|service| *service != MAIN_SERVICE) {
            let message = format!(
                "task `{}` names the service `{service}`, and has no `{}`",
                text::path(self.dir),
                compose::FILES[0]
            );
            self.diagnostics.push(Diagnostic::error(message).in_file(&self.dir.join("task.toml")));
        }
    }

    /// Works out a separate verifier's sandbox. The step's image or `tests/` folder comes first, then the task's. If
    /// neither defines an image, the verifier uses the agent's image.
    fn separate_verifier(
        &mut self,
        step: Option<&Step>,
        folder: &str,
        agent_sandbox: &TaskEnvironment,
    ) -> SeparateVerifier {
        let own = step.map(|step| (&step.verifier.environment, format!("{folder}tests")));
        let choices: Vec<_> =
            own.into_iter().chain([(&self.config.verifier.environment, "tests".to_owned())]).collect();
        // A verifier's `environment` table replaces the task's table. The two are not merged.
        let table =
            choices.iter().find_map(|(environment, _)| environment.as_deref()).unwrap_or(&self.config.environment);
        let with_image = |docker_image| Environment { docker_image, healthcheck: None, ..table.clone() };
        for (environment, tests) in &choices {
            if let Some(image) = environment.as_ref().and_then(|environment| environment.docker_image.clone()) {
                let environment = with_image(Some(image));
                let sandbox = TaskEnvironment { environment, files: None, dockerfile: None, compose: None };
                return SeparateVerifier { sandbox, has_tests: true };
            }
            if self.files.has(&format!("{tests}/Dockerfile")) || !self.compose_files(tests, None).is_empty() {
                return SeparateVerifier { sandbox: self.sandbox(tests, with_image(None)), has_tests: true };
            }
        }
        let environment = with_image(agent_sandbox.environment.docker_image.clone());
        SeparateVerifier { sandbox: TaskEnvironment { environment, ..agent_sandbox.clone() }, has_tests: false }
    }
}

/// Returns an error for a Dockerfile that Docker would refuse, and that the `local` sandbox would take to have no
/// instructions.
fn unreadable_dockerfile(file: &Source) -> Option<Diagnostic> {
    let text = file.text.trim();
    let problem = if text.is_empty() {
        "is empty"
    } else if text.contains('\r') && !text.contains('\n') {
        "ends its lines with a carriage return alone, which Docker cannot read"
    } else {
        return None;
    };
    Some(Diagnostic::error(format!("`{}` {problem}", text::path(&file.path))).in_file(&file.path))
}

fn missing(dir: &Path, file: &str) -> Diagnostic {
    Diagnostic::error(format!("task `{}` has no `{file}`", text::path(dir))).in_file(&dir.join(file))
}

fn read_required(dir: &Path, file: &str, limit: Limit) -> Result<Arc<Source>, Diagnostic> {
    let path = dir.join(file);
    if path.is_file() { Source::read(&path, limit) } else { Err(missing(dir, file)) }
}

/// Fails if a downloaded task is, or contains, a link that leads outside it.
fn check_links(name: &str, dir: &Path, download: &Path) -> Result<(), Diagnostic> {
    if !dir.starts_with(download) {
        return Err(Diagnostic::error(format!("task `{name}` is a link that leaves its dataset")));
    }
    let links = walkdir::WalkDir::new(dir).into_iter().flatten().filter(|entry| entry.path_is_symlink());
    for link in links.map(walkdir::DirEntry::into_path) {
        let is_relative = link.read_link().is_ok_and(|target| target.is_relative());
        if !is_relative || !link.canonicalize().is_ok_and(|real| real.starts_with(dir)) {
            let shown = link.strip_prefix(dir).unwrap_or(&link).display();
            return Err(Diagnostic::error(format!(
                "`{shown}` of task `{name}` is a link that leaves the task, or leads nowhere"
            ))
            .in_file(&link));
        }
    }
    Ok(())
}

/// Removes the leading canary comments, which mark a benchmark's text so that it is kept out of training data.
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
