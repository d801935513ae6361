//! Turns a pipeline's text into checked values that remember where they were written.
//!
//! [`Manifest::load`] reads a file and its imports, checks them against the schema, and resolves `vars`. The other
//! sections keep their templates, since each cell of a matrix renders them with its own values. [`read`] renders such a
//! section, checks the result again, and converts it to a type.

pub mod criteria;
mod de;
pub mod node;
pub mod schema;
pub mod scope;
pub mod shell;
pub mod spec;
pub mod template;
mod validate;
mod vars;
pub mod yaml;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::agent::definition::Definition;
use crate::util::diagnostic::{Diagnostic, Diagnostics, Source, Span};
use crate::util::git::{self, Checkout, LazyCheckout};
use crate::util::input::Limit;
use crate::util::text;
use node::{Field, Kind, Node, Scalar};
use scope::Scope;

/// Named entries, in the order they were written.
pub type Entries = IndexMap<String, Field>;

/// A pipeline file, merged with its imports.
pub struct Manifest {
    /// The file's canonical path.
    pub path: PathBuf,
    pub name: String,
    pub checkout: LazyCheckout,
    /// The maps that every template can read: `vars`, `env` and `git`.
    pub scope: Scope,
    pub datasets: Entries,
    pub agents: Entries,
    pub sandboxes: Entries,
    pub prices: Entries,
    pub steps: Entries,
    pub budget_usd: Option<f64>,
    /// Each host variable that a template reads, with the span of the mention.
    pub env_mentions: Vec<(String, Span)>,
}

/// The sections that a file can take from its imports.
const SHARED_SECTIONS: [&str; 5] = ["vars", "datasets", "agents", "sandboxes", "prices"];
/// The keys of a dataset whose templates are left as they are, to be rendered once for each row.
const PER_ROW_KEYS: [&str; 3] = ["id", "instruction", "files"];
type Sections = [Entries; SHARED_SECTIONS.len()];

impl Manifest {
    /// Loads a pipeline, with the `--var` values in `overrides`. Pass `known_checkout` to avoid asking git again.
    /// Returns `None` if too little of the file could be read to check anything further.
    pub fn load(
        source: &Arc<Source>,
        overrides: &[(String, String)],
        known_checkout: Option<LazyCheckout>,
        diagnostics: &mut Diagnostics,
    ) -> Option<Self> {
        let path = source.path.clone();
        let root = read_file(source, FileRole::Pipeline, diagnostics)?;
        let checkout = known_checkout.unwrap_or_else(|| Checkout::lazily(root.span.folder().to_owned()));
        let mut sections = merge_imports(&root, &mut vec![path.clone()], diagnostics);
        let [_, datasets, ..] = &mut sections;
        datasets.values_mut().for_each(|dataset| keep_inline_rows_as_text(&mut dataset.value));
        let steps = entries(&root, "steps");
        if steps.is_empty() && !root.has_errors() {
            diagnostics.push(Diagnostic::error("this pipeline has no steps").at(root.span_of("steps")));
        }

        let mut env_mentions = Vec::new();
        let nodes = sections.iter().chain([&steps]).flat_map(|entries| entries.values().map(|field| &field.value));
        for (template, span) in nodes.chain(root.get("name")).flat_map(template::sources) {
            let names = scope::mentions(template, "env").into_iter().map(|mention| mention.name);
            env_mentions.extend(names.map(|name| (name.to_owned(), span.narrow(name))));
        }

        let [declared, datasets, agents, sandboxes, prices] = sections;
        let scope = vars::resolve(
            declared,
            overrides,
            &host_scope(checkout.clone(), root.span.clone()),
            &root.span,
            diagnostics,
        );
        let name = root.get("name").and_then(|name| read::<String>(name, &["name"], &scope, diagnostics).0);
        let name = name.unwrap_or_else(|| default_name(&path, root.span.folder()));
        let budget_usd = root.get("budget_usd").and_then(|budget| read(budget, &["budget_usd"], &scope, diagnostics).0);
        Some(Self { path, name, checkout, scope, datasets, agents, sandboxes, prices, budget_usd, steps, env_mentions })
    }

    /// Reports each template that reads a `declared` secret. A rendered value may be stored, which would leak it.
    pub fn check_secrets(&self, declared: &BTreeSet<String>, diagnostics: &mut Diagnostics) {
        for (name, span) in self.env_mentions.iter().filter(|(name, _)| declared.contains(name)) {
            let error = Diagnostic::error(format!("a template cannot read the secret `{name}`"));
            diagnostics.push(error.at(span).hint(format!("let the command read `${name}` when it runs")));
        }
    }
}

/// Marks the cells of a dataset's inline rows as data, so that braces in a cell are never read as a template.
fn keep_inline_rows_as_text(dataset: &mut Node) {
    if let Some(rows) = dataset.child_mut("rows").filter(|rows| matches!(rows.kind, Kind::List(_))) {
        rows.mark_as_data();
    }
}

/// Returns the name of a pipeline that sets none, which is normally the file's stem.
///
/// Every project in a repository may have an `evalwright.yaml`, and one store holds all their histories. Such a file is
/// therefore named for its folder.
fn default_name(file: &Path, folder: &Path) -> String {
    let stem = file.file_stem().unwrap_or_default();
    if stem == "evalwright"
        && let Some(relative) = path_in_repository(folder)
        && !relative.is_empty()
    {
        return relative;
    }
    stem.to_string_lossy().into_owned()
}

/// Returns a folder's path relative to the root of its git repository, or `None` if it is in no repository.
fn path_in_repository(folder: &Path) -> Option<String> {
    let folder = folder.canonicalize().ok()?;
    let relative = folder.strip_prefix(git::root(&folder)?).ok()?;
    relative.to_str().map(str::to_owned)
}

/// Renders `node`, which is at `key_path` in a pipeline, and checks the result. Returns the result both as a typed
/// value and as a node with spans. A field with an error is left out of the typed value, and is broken in the node.
pub fn read<T: DeserializeOwned>(
    node: &Node,
    key_path: &[&str],
    scope: &Scope,
    diagnostics: &mut Diagnostics,
) -> (Option<T>, Node) {
    let node = render(node, key_path, scope, diagnostics);
    if node.is_broken() {
        return (None, node);
    }
    let typed = T::deserialize(&node).map_err(|error| Diagnostic::error(error.to_string()).at(&node.span));
    (diagnostics.keep(typed), node)
}

/// Renders and checks `node` as [`read`] does, but does not convert the result to a type.
pub fn render(node: &Node, key_path: &[&str], scope: &Scope, diagnostics: &mut Diagnostics) -> Node {
    if template::sources(node).is_empty() {
        return node.clone();
    }
    let mut rendered = match (key_path, &node.kind) {
        (["datasets", _], Kind::Map(_)) => node.map_children(|key, child| match key {
            Some(key) if PER_ROW_KEYS.contains(&key) => child.clone(),
            Some("criteria") => criteria::for_cell(child, scope, diagnostics),
            Some("rows") => render_with_command(child, scope, diagnostics),
            _ => template::render(child, scope, diagnostics),
        }),
        (["agents", _], _) => render_with_command(node, scope, diagnostics),
        (["steps", _, "score"], Kind::Map(_)) => node.map_children(|key, child| match key {
            Some("criteria") => criteria::for_cell(child, scope, diagnostics),
            _ => template::render(child, scope, diagnostics),
        }),
        _ => template::render(node, scope, diagnostics),
    };
    validate::check(&mut rendered, key_path, diagnostics);
    rendered
}

/// Renders an entry whose `command` is run by a shell, so that the values in the command are quoted.
fn render_with_command(entry: &Node, scope: &Scope, diagnostics: &mut Diagnostics) -> Node {
    let Kind::Map(_) = entry.kind else { return template::render(entry, scope, diagnostics) };
    entry.map_children(|key, child| match key {
        Some("command") => template::render_command(child, scope, diagnostics),
        _ => template::render(child, scope, diagnostics),
    })
}

/// Reads and checks an agent definition. Returns it both as a typed value and as a node with spans.
pub fn read_definition(source: &Arc<Source>, diagnostics: &mut Diagnostics) -> Option<(Definition, Node)> {
    let parsed = yaml::parse(source, diagnostics);
    let mut root = diagnostics.keep(parsed)?;
    validate::check_definition(&mut root, diagnostics);
    if root.is_broken() {
        return None;
    }
    let typed = Definition::deserialize(&root).map_err(|error| Diagnostic::error(error.to_string()).at(&root.span));
    let definition = diagnostics.keep(typed)?;
    Some((definition, root))
}

/// Reads the text of a pipeline or an agent definition. The returned source has the file's canonical path.
pub fn open(path: &Path) -> Result<Arc<Source>, Diagnostic> {
    let shown = text::path(path);
    match path.canonicalize() {
        Ok(real) if real.is_dir() => {
            Err(Diagnostic::error(format!("`{shown}` is a folder, not a pipeline file")).in_file(path))
        }
        Ok(real) => Source::read(&real, Limit::SETTINGS),
        Err(error) => Err(Diagnostic::error(format!("cannot read `{shown}`: {error}")).in_file(path)),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum FileRole {
    Pipeline,
    Import,
}

/// Parses a file and checks it against the schema. Returns `None` if the file is broken as a whole.
fn read_file(source: &Arc<Source>, role: FileRole, diagnostics: &mut Diagnostics) -> Option<Node> {
    let parsed = yaml::parse(source, diagnostics);
    let mut root = diagnostics.keep(parsed)?;
    if role == FileRole::Import
        && root.get("version").is_none()
        && let Kind::Map(fields) = &mut root.kind
    {
        // An imported file may leave its version to the file that imports it.
        let value = Node::new(&root.span, Kind::Scalar(Scalar::plain("1")));
        fields.push(Field { key: "version".into(), key_span: root.span.clone(), value });
    }
    validate::check(&mut root, &[], diagnostics);
    (!root.is_broken()).then_some(root)
}

fn entries(root: &Node, section: &str) -> Entries {
    let fields = root.get(section).map_or(&[][..], Node::fields);
    fields.iter().map(|field| (field.key.clone(), field.clone())).collect()
}

/// Merges the shared sections of a file with those of everything it imports. `chain` holds the files that are being
/// read, outermost first, so that a cycle can be detected.
fn merge_imports(root: &Node, chain: &mut Vec<PathBuf>, diagnostics: &mut Diagnostics) -> Sections {
    let own = SHARED_SECTIONS.map(|section| entries(root, section));
    let mut all = Sections::default();
    for import in root.get("imports").map_or(&[][..], Node::items) {
        let Some(imported) = read_import(import, chain, diagnostics) else { continue };
        for ((all, own), imported) in all.iter_mut().zip(&own).zip(imported) {
            for (name, field) in imported {
                let file = |field: &Field| text::path(&field.key_span.source.path);
                if let Some(other) = all.get(&name)
                    && file(other) != file(&field)
                    && !own.contains_key(&name)
                {
                    let message = format!("`{name}` is imported from both `{}` and `{}`", file(other), file(&field));
                    diagnostics.push(
                        Diagnostic::error(message).at(&import.span).hint("rename one, or define it in this file"),
                    );
                }
                all.insert(name, field);
            }
        }
    }
    for (all, own) in all.iter_mut().zip(own) {
        all.extend(own);
    }
    all
}

fn read_import(import: &Node, chain: &mut Vec<PathBuf>, diagnostics: &mut Diagnostics) -> Option<Sections> {
    if template::source(import).is_some() {
        diagnostics.push(Diagnostic::error("an import cannot be a template").at(&import.span));
        return None;
    }
    let source = open(&import.span.folder().join(import.text()?));
    let source = diagnostics.keep(source.map_err(|error| error.or_at(&import.span)))?;
    let path = source.path.clone();
    if let Some(start) = chain.iter().position(|file| *file == path) {
        let cycle: Vec<_> = chain[start..].iter().chain([&path]).map(|file| text::path(file)).collect();
        diagnostics.push(
            Diagnostic::error(format!("files import each other in a cycle: {}", cycle.join(" -> "))).at(&import.span),
        );
        return None;
    }
    let root = read_file(&source, FileRole::Import, diagnostics)?;
    chain.push(path);
    let sections = merge_imports(&root, chain, diagnostics);
    chain.pop();
    Some(sections)
}

/// Returns a scope that holds `env` and `git`.
fn host_scope(checkout: LazyCheckout, span: Span) -> Scope {
    let env: Json = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .collect();
    let with_env = Scope::default().with("env", scope::from_json(&env, &span));
    with_env.with_lazy("git", move || scope::from_json(&serde_json::json!(checkout.revision), &span))
}
