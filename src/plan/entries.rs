//! The entries of `datasets`, `agents` and `sandboxes`, each rendered for the cell that names it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::datasets::Dataset;
use super::lock::Lock;
use super::placement::{Choice, Placement};
use super::{Pool, Request};
use crate::agent::{Agent, Kind};
use crate::dataset::Loader;
use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::manifest::node::Node;
use crate::manifest::scope::{Scope, mentions};
use crate::manifest::spec::{self, AgentKind, LocalNetwork, SandboxKind};
use crate::manifest::{self, Manifest, template};
use crate::sandbox::Settings;
use crate::secret::{Env, Setting, is_variable_name};
use crate::tree::{Depth, Rules, Tree};

const BUILT_IN_AGENTS: [(&str, AgentKind); 2] = [("oracle", AgentKind::Oracle), ("nop", AgentKind::Nop)];
const BUILT_IN_SANDBOXES: [(&str, SandboxKind); 3] =
    [("docker", SandboxKind::Docker), ("local", SandboxKind::Local), ("auto", SandboxKind::Auto)];

pub struct Entries<'a> {
    manifest: &'a Manifest,
    pub depth: Depth,
    /// The names under any agent's `secrets`.
    pub declared_secrets: BTreeSet<String>,
    /// The folders that datasets and agents' files were read from.
    pub folders: Vec<PathBuf>,
    pub placement: Placement,
    pub request: &'a Request<'a>,
    pub loader: &'a mut Loader,
    pub lock: &'a mut Lock,
    /// By folder and rendered entry, since many cells share one.
    pub datasets: HashMap<(PathBuf, String), Option<Arc<Dataset>>>,
    files: HashMap<PathBuf, Arc<Tree>>,
    used: HashSet<(&'static str, String)>,
}

/// An entry as one cell sees it.
pub struct Entry<T> {
    pub spec: T,
    pub node: Node,
}

impl<'a> Entries<'a> {
    pub fn new(manifest: &'a Manifest, request: &'a Request, loader: &'a mut Loader, lock: &'a mut Lock) -> Self {
        let depth = loader.depth;
        let lists = manifest.agents.values().filter_map(|agent| agent.value.get("secrets"));
        // Those that need a cell are added as it is compiled, and errors are reported then.
        let lists: Vec<_> =
            lists.map(|list| template::render(list, &manifest.scope, &mut Diagnostics::default())).collect();
        Self {
            manifest,
            depth,
            declared_secrets: lists
                .iter()
                .flat_map(Node::items)
                .filter_map(Node::text)
                .map(|entry| secret_names(entry).1.to_owned())
                .collect(),
            folders: Vec::new(),
            placement: Placement::new(depth),
            request,
            loader,
            lock,
            datasets: HashMap::new(),
            files: HashMap::new(),
            used: HashSet::new(),
        }
    }

    fn sections(&self) -> [(&'static str, &'static str, &'a manifest::Entries); 3] {
        let manifest = self.manifest;
        [
            ("datasets", "dataset", &manifest.datasets),
            ("agents", "agent", &manifest.agents),
            ("sandboxes", "sandbox", &manifest.sandboxes),
        ]
    }

    /// The entry that `name` names in `section`, or else what `built_in` has under that name.
    pub fn find<T: DeserializeOwned>(
        &mut self,
        section: &'static str,
        name: &Node,
        built_in: Vec<(&'static str, T)>,
        scope: &Scope,
        diagnostics: &mut Diagnostics,
    ) -> Option<Entry<T>> {
        let text = name.text()?;
        let (_, noun, entries) = self.sections().into_iter().find(|(known, ..)| *known == section)?;
        if let Some(field) = entries.get(text) {
            self.used.insert((section, text.to_owned()));
            let (spec, node) = manifest::read(&field.value, &[section, text], scope, diagnostics);
            return Some(Entry { spec: spec?, node });
        }
        let known: Vec<_> =
            entries.keys().map(String::as_str).chain(built_in.iter().map(|(known, _)| *known)).collect();
        if let Some((_, spec)) = built_in.into_iter().find(|(known, _)| *known == text) {
            return Some(Entry { spec, node: name.clone() });
        }
        let error = Diagnostic::error(format!("unknown {noun} `{text}`")).at(&name.span);
        diagnostics.push(error.hint(format!("add it under `{section}`")).suggest(text, known));
        None
    }

    pub fn agent(
        &mut self,
        name: &Node,
        model: Option<String>,
        scope: &Scope,
        diagnostics: &mut Diagnostics,
    ) -> Option<(Agent, Pool)> {
        let built_in =
            BUILT_IN_AGENTS.map(|(name, kind)| (name, spec::Agent { kind: Some(kind), ..spec::Agent::default() }));
        let Entry { spec, node } = self.find("agents", name, built_in.into(), scope, diagnostics)?;
        let kind = match spec.kind.unwrap_or(AgentKind::Command) {
            AgentKind::Command => {
                let files = spec.files.map(|path| self.agent_files(&path, &node, diagnostics));
                let command = spec.command.filter(|command| !command.trim().is_empty());
                if command.is_none() && !node.has_errors() {
                    diagnostics.push(
                        Diagnostic::error(format!("agent `{}` needs a `command`", name.text()?))
                            .at(node.span_of("command")),
                    );
                }
                Kind::Command { command: command?, files: files.map_or(Some(None), |read| read.map(Some))? }
            }
            kind => {
                misplaced(&node, &["command", "files"], "a `command` agent", diagnostics);
                if kind == AgentKind::Oracle { Kind::Oracle } else { Kind::Nop }
            }
        };
        self.declared_secrets.extend(spec.secrets.iter().map(|entry| secret_names(entry).1.to_owned()));
        let options = spec.options.into_iter().collect();
        let agent = Agent {
            kind,
            version: spec.version,
            model: model.or(spec.model),
            base_url: spec.base_url,
            options,
            env: agent_env(&node, diagnostics),
        };
        let pool = Pool {
            name: name.text()?.to_owned(),
            concurrency: spec.concurrency,
            span: node.span_of("secrets").clone(),
        };
        (!node.has_errors()).then_some((agent, pool))
    }

    fn agent_files(&mut self, path: &str, entry: &Node, diagnostics: &mut Diagnostics) -> Option<Arc<Tree>> {
        let span = entry.span_of("files");
        let real = span.folder().join(path).canonicalize();
        let real = diagnostics
            .keep(real.map_err(|error| Diagnostic::error(format!("cannot read `{path}`: {error}")).at(span)))?;
        if !self.files.contains_key(&real) {
            let tree = Tree::read(&real, Rules::Agent, self.depth)
                .map_err(|error| Diagnostic::error(error.to_string()).at(span));
            self.files.insert(real.clone(), Arc::new(diagnostics.keep(tree)?));
            self.folders.push(real.clone());
        }
        self.files.get(&real).cloned()
    }

    pub fn sandbox(&mut self, name: &Node, scope: &Scope, diagnostics: &mut Diagnostics) -> Option<(Choice, Pool)> {
        let built_in = BUILT_IN_SANDBOXES
            .map(|(name, kind)| (name, spec::Sandbox { kind: Some(kind), ..spec::Sandbox::default() }));
        let Entry { spec, node } = self.find("sandboxes", name, built_in.into(), scope, diagnostics)?;
        if spec.platform.as_ref().is_some_and(|platform| platform.strip_prefix("linux/").is_none_or(str::is_empty)) {
            diagnostics.push(Diagnostic::error("`platform` must be like `linux/amd64`").at(node.span_of("platform")));
        }
        let local = Settings::Local { host_network: spec.network == Some(LocalNetwork::Host) };
        let docker = Settings::Docker { host: spec.host, context: spec.context, platform: spec.platform };
        let choice = match spec.kind? {
            SandboxKind::Docker => {
                misplaced(&node, &["network"], "a `local` or `auto` sandbox", diagnostics);
                Choice::Only(docker)
            }
            SandboxKind::Local => {
                misplaced(&node, &["host", "context", "platform"], "a `docker` or `auto` sandbox", diagnostics);
                Choice::Only(local)
            }
            SandboxKind::Auto => Choice::Auto { local, docker },
        };
        let pool = Pool { name: name.text()?.to_owned(), concurrency: spec.concurrency, span: name.span.clone() };
        (!node.has_errors()).then_some((choice, pool))
    }

    /// Renders the pipeline's own entries that no step names, so that their slips are found too.
    pub fn check_unused(&mut self, diagnostics: &mut Diagnostics) {
        for (section, _, entries) in self.sections() {
            for field in entries.values().filter(|field| field.key_span.source.path == self.manifest.path) {
                // These need a cell, or a host that is set up for the entry.
                let is_open = |(text, _): &(&str, _)| text.contains("matrix") || !mentions(text, "env").is_empty();
                if !self.used.contains(&(section, field.key.clone()))
                    && !template::sources(&field.value).iter().any(is_open)
                {
                    manifest::render(&field.value, &[section, &field.key], &self.manifest.scope, diagnostics);
                }
            }
        }
    }
}

pub fn misplaced(entry: &Node, keys: &[&str], owner: &str, diagnostics: &mut Diagnostics) {
    for field in keys.iter().filter_map(|key| entry.field(key)) {
        diagnostics.push(Diagnostic::error(format!("`{}` belongs to {owner}", field.key)).at(&field.key_span));
    }
}

/// The agent's name for a secret and the host's, from `NAME` or `NAME=$HOST_NAME`.
fn secret_names(entry: &str) -> (&str, &str) {
    entry.split_once("=$").filter(|(_, host)| is_variable_name(host)).unwrap_or((entry, entry))
}

fn agent_env(entry: &Node, diagnostics: &mut Diagnostics) -> Env {
    let plain = entry.get("env").map_or(&[][..], Node::fields).iter();
    let plain = plain.filter_map(|field| {
        Some((field.key.as_str(), &field.key_span, Setting::Plain(field.value.text()?.to_owned())))
    });
    let secret = entry.get("secrets").map_or(&[][..], Node::items).iter();
    let secret = secret.filter_map(|entry| {
        let (name, host) = secret_names(entry.text()?);
        Some((name, &entry.span, Setting::Secret(host.to_owned())))
    });
    let mut env = Env::new();
    for field in entry.get("env").map_or(&[][..], Node::fields) {
        if let Some(name) = field.value.text().and_then(|text| text.strip_prefix("${")?.strip_suffix('}')) {
            let warning = Diagnostic::warning("this is passed as it is written, and does not read the host")
                .at(&field.value.span);
            diagnostics.push(
                warning.hint(format!("list a credential under `secrets`, or else write `\"{{{{ env.{name} }}}}\"`")),
            );
        }
    }
    for (name, span, setting) in plain.chain(secret) {
        if !is_variable_name(name) {
            // Not quoted: it may be a secret's value, written where its name belongs.
            diagnostics.push(Diagnostic::error("a variable's name has only letters, digits and `_`").at(span));
        } else if matches!(env.insert(name.to_owned(), setting), Some(Setting::Plain(_))) {
            diagnostics.push(Diagnostic::error(format!("`{name}` is in both `env` and `secrets`")).at(span));
        }
    }
    env
}
