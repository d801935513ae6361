//! `task.toml`, in every spelling that Harbor accepts.

use std::cell::RefCell;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value as Json;
use toml::de::DeTable;

use super::table::{File, Item, Table};
use super::variables::{Variable, Variables};
use crate::diagnostic::{Diagnostic, Diagnostics, Source, Span};

#[derive(Debug)]
pub struct Config {
    /// `[task].name`.
    pub name: Option<String>,
    pub environment: Environment,
    pub agent: AgentPhase,
    pub verifier: Verifier,
    pub solution_env: Variables,
    /// What the task asks for that no sandbox here gives, by name.
    pub unsupported: Vec<(String, Span)>,
}

#[derive(Debug)]
pub struct Environment {
    pub build_timeout_sec: f64,
    pub docker_image: Option<String>,
    pub cpus: Option<f64>,
    pub memory_mb: Option<u64>,
    pub storage_mb: Option<u64>,
    pub workdir: Option<String>,
    pub env: Variables,
    /// `None` where the task does not say.
    pub network: Option<Network>,
    pub skills_dir: Option<String>,
    pub mcp_servers: Vec<Json>,
    pub healthcheck: Option<Healthcheck>,
}

#[derive(Debug)]
pub struct AgentPhase {
    pub timeout_sec: Option<f64>,
    pub user: Option<String>,
}

#[derive(Debug)]
pub struct Verifier {
    pub timeout_sec: f64,
    pub user: Option<String>,
    pub env: Variables,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    Public,
    None,
    Allowlist,
}

#[derive(Clone, Debug, Serialize)]
pub struct Healthcheck {
    pub command: String,
    pub interval_sec: f64,
    pub timeout_sec: f64,
    pub start_period_sec: f64,
    pub start_interval_sec: f64,
    pub retries: u64,
}

const DEFAULT_TIMEOUT_SEC: f64 = 600.0;

impl Config {
    /// `None` if the text is not TOML. Otherwise a value with an error reads as left out.
    pub fn parse(source: &Arc<Source>, diagnostics: &mut Diagnostics) -> Option<Self> {
        let document = diagnostics.keep(DeTable::parse(&source.text).map_err(|error| {
            Diagnostic::error(format!("invalid TOML: {}", error.message()))
                .at(&Span::new(source, error.span().unwrap_or(0..0)))
        }))?;
        let file = File { source, diagnostics: RefCell::new(diagnostics) };
        Some(Self::read(&Table::new(&file, Some(document.get_ref()), Span::new(source, 0..0))))
    }

    fn read(root: &Table) -> Self {
        for free_text in ["schema_version", "version", "source"] {
            root.text(free_text);
        }
        root.free("metadata", |_| Some(()));
        let (environment, agent, verifier) = (root.table("environment"), root.table("agent"), root.table("verifier"));
        let mut config = Self {
            name: package_name(&root.table("task")),
            environment: Environment::read(&environment),
            agent: AgentPhase { timeout_sec: agent.positive("timeout_sec"), user: user(&agent) },
            verifier: Verifier {
                timeout_sec: verifier.positive("timeout_sec").unwrap_or(DEFAULT_TIMEOUT_SEC),
                user: user(&verifier),
                env: variables(&verifier),
            },
            solution_env: variables(&root.table("solution")),
            unsupported: Vec::new(),
        };
        config.note_networks(&environment, [&agent, &verifier]);
        config.note_features(root, &environment, &verifier);
        config
    }

    fn note_networks(&mut self, environment: &Table, phases: [&Table; 2]) {
        let baseline = self.environment.network.unwrap_or(Network::Public);
        if baseline == Network::Allowlist {
            self.unsupported.push(("a network allowlist".into(), environment.span().clone()));
        }
        for phase in phases {
            match network(phase) {
                Some(mode) if mode == baseline => self.environment.network = Some(mode),
                Some(Network::Allowlist) => self.unsupported.push(("a network allowlist".into(), phase.span().clone())),
                Some(_) => {
                    self.unsupported.push(("a network that changes between phases".into(), phase.span().clone()))
                }
                None => {}
            }
        }
    }

    fn note_features(&mut self, root: &Table, environment: &Table, verifier: &Table) {
        let filled = |table: &Table, key| table.get(key).filter(|item| !item.list().is_empty()).map(Item::span);
        let is = |table: &Table, key, choices: &[(&str, bool)]| {
            table.get(key).filter(|item| item.choice(choices) == Some(true)).map(Item::span)
        };
        root.get("multi_step_reward_strategy");
        environment.texts("gpu_types");
        let features = [
            ("several steps", filled(root, "steps")),
            ("artifacts", filled(root, "artifacts")),
            ("collect hooks", filled(verifier, "collect")),
            ("a separate verifier", verifier.get("environment").map(Item::span)),
            ("a separate verifier", is(verifier, "environment_mode", &[("shared", false), ("separate", true)])),
            ("Windows", is(environment, "os", &[("linux", false), ("windows", true)])),
            ("GPUs", environment.get("gpus").filter(|_| environment.whole("gpus") > Some(0)).map(Item::span)),
            ("a TPU", environment.get("tpu").map(Item::span)),
        ];
        self.unsupported.extend(features.into_iter().filter_map(|(name, span)| Some((name.to_owned(), span?))));
    }
}

impl Environment {
    fn read(table: &Table) -> Self {
        let legacy = table
            .get("allow_internet")
            .and_then(Item::flag)
            .map(|allow| if allow { Network::Public } else { Network::None });
        Self {
            build_timeout_sec: table.positive("build_timeout_sec").unwrap_or(DEFAULT_TIMEOUT_SEC),
            docker_image: table.text("docker_image").filter(|image| !image.is_empty()),
            cpus: table.positive("cpus"),
            memory_mb: megabytes(table, "memory_mb", "memory"),
            storage_mb: megabytes(table, "storage_mb", "storage"),
            workdir: table.text("workdir"),
            env: variables(table),
            network: network(table).or(legacy),
            skills_dir: table.text("skills_dir"),
            mcp_servers: table.list("mcp_servers").into_iter().map(mcp_server).collect(),
            healthcheck: Healthcheck::read(&table.table("healthcheck")),
        }
    }
}

impl Healthcheck {
    fn read(table: &Table) -> Option<Self> {
        let check = Self {
            command: table.require("command").and_then(Item::text).unwrap_or_default(),
            interval_sec: table.amount("interval_sec").unwrap_or(5.0),
            timeout_sec: table.positive("timeout_sec").unwrap_or(30.0),
            start_period_sec: table.amount("start_period_sec").unwrap_or(0.0),
            start_interval_sec: table.amount("start_interval_sec").unwrap_or(5.0),
            retries: table.whole("retries").unwrap_or(3),
        };
        table.exists().then_some(check)
    }
}

fn package_name(table: &Table) -> Option<String> {
    for informative in ["version", "description", "authors", "keywords"] {
        table.get(informative);
    }
    let item = table.require("name")?;
    let name = item.text()?;
    let is_half = |half: &str| {
        half.starts_with(|c: char| c.is_ascii_alphanumeric())
            && half.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    match name.split_once('/') {
        Some((org, short)) if is_half(org) && is_half(short) && !name.contains("..") => Some(name),
        _ => item.expected("`org/name`, in letters, digits, `.`, `_` and `-`"),
    }
}

fn user(table: &Table) -> Option<String> {
    let item = table.get("user")?;
    if item.raw().is_integer() { Some(item.json().to_string()) } else { item.text() }
}

fn variables(table: &Table) -> Variables {
    Variables(table.free("env", |item| Some(Variable { text: item.text()?, span: item.span() })))
}

fn network(table: &Table) -> Option<Network> {
    let modes = [("public", Network::Public), ("no-network", Network::None), ("allowlist", Network::Allowlist)];
    let mode = table.get("network_mode").and_then(|item| item.choice(&modes));
    if let Some(hosts) =
        table.get("allowed_hosts").filter(|hosts| !hosts.list().is_empty() && mode != Some(Network::Allowlist))
    {
        table.report(Diagnostic::error("`allowed_hosts` needs `network_mode = \"allowlist\"`").at(&hosts.span()));
    }
    mode
}

/// A size, from its key in megabytes or from the older key with a unit.
fn megabytes(table: &Table, key: &'static str, older_key: &'static str) -> Option<u64> {
    let stated = table.whole(key);
    let Some(older) = table.get(older_key) else { return stated };
    let Some(text) = older.raw().as_str() else {
        let warning = Diagnostic::warning(format!("`{older_key}` is ignored unless it is text, such as \"2G\""));
        table.report(warning.at(&older.span()).hint(format!("use `{key}` for a number")));
        return stated;
    };
    let text = text.trim().to_uppercase();
    let size = [('G', 1024.0), ('M', 1.0), ('K', 1.0 / 1024.0)]
        .into_iter()
        .find_map(|(unit, factor)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * factor))
        .filter(|size| (0.0..1e12).contains(size));
    match size.map(|size| size as u64) {
        None => older.expected("a number and `G`, `M` or `K`, such as \"2G\""),
        Some(size) if stated.is_some_and(|stated| stated != size) => {
            older.expected(&format!("the same size as `{key}`"))
        }
        size => size,
    }
}

fn mcp_server(item: Item) -> Json {
    let table = item.table();
    let transports =
        [("stdio", "stdio"), ("sse", "sse"), ("streamable-http", "streamable-http"), ("http", "streamable-http")];
    let transport = table.get("transport").and_then(|item| item.choice(&transports)).unwrap_or("sse");
    table.require(if transport == "stdio" { "command" } else { "url" });
    let mut server = serde_json::json!({
        "name": table.require("name").and_then(Item::text),
        "transport": transport,
        "url": table.text("url"),
        "command": table.text("command"),
        "args": table.texts("args"),
        "headers": table.get("headers").map(Item::json),
    });
    server.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    server
}
