//! Compiles a manifest's steps to a graph. Compiling reports every error that it can find, and starts nothing.

mod compiler;
mod criteria;
mod dataset_criteria;
mod eval;
mod export;
mod gate;
mod gated_tasks;
mod history_rules;
mod judge;
mod matrix;
mod narrow;
mod outline;
mod patterns;
mod row_cells;
mod row_criteria;
mod rubrics;
mod score;
mod secrets;
mod shard;
mod skips;
mod steps;
mod subjects;
mod templates;
mod trial_spec;
mod written_rubric;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use petgraph::graph::DiGraph;

use super::graph::{Cell, Plan, Step, all_cells};
use super::request::Request;
use super::resolve::entries::{Dataset, Entries};
use super::stages::EarlierStages;
use crate::dataset::Loader;
use crate::lockfile::Lock;
use crate::manifest::Manifest;
use crate::manifest::node::{Kind, Node, Scalar};
use crate::model::tree::Depth;
use crate::util::diagnostic::{Diagnostic, Diagnostics};
use crate::util::git;
use compiler::Compiler;
use outline::Outline;

/// Compiles the plan for one stage of a run. Returns `None` if there is any error.
///
/// If the loader reads only names, as for `check`, the plan is good only for its diagnostics.
pub fn compile(
    request: &Request,
    earlier: Option<&EarlierStages>,
    (loader, lock): (&mut Loader, &mut Lock),
    diagnostics: &mut Diagnostics,
) -> Option<Plan> {
    let earlier_plan = earlier.map(|earlier| &earlier.plan);
    let outcomes = earlier.map_or_else(BTreeMap::new, |earlier| earlier.outcomes.clone());
    // A run belongs to the commit that it began on, even if one of its steps changes the checkout.
    let checkout = earlier_plan.map(|plan| plan.checkout.clone());

    // Read the pipeline, and find which step needs which.
    let manifest = Manifest::load(request.pipeline, request.vars, checkout, diagnostics)?;
    if loader.depth != Depth::Names {
        // The commit is read before the tasks are, since fetching them may take minutes.
        LazyLock::force(&manifest.checkout);
    }
    let outline = Outline::new(&manifest, request.steps, diagnostics);
    let mut entries = Entries::new(&manifest, request, loader, lock, diagnostics);
    let budget_usd = request.budget_usd.or(manifest.budget_usd);

    // Compile each step's cells.
    let compiler = Compiler::new(&manifest, &outline, &mut entries, budget_usd.is_some(), diagnostics);
    let mut graph = compiler.compile_steps(earlier_plan, &outcomes);
    if request.steps.is_empty() && earlier.is_none() {
        entries.check_unused(diagnostics);
    }

    // Work on the graph as a whole.
    skips::skip_blocked(&mut graph, &outcomes);
    skips::skip_dependents(&mut graph);
    score::note_needs(&mut graph);
    check_conflicts(&graph, &outline, diagnostics);
    let shard = request.shard.map(|shard| (shard, shard::split(&mut graph)));

    // Find what must be kept out of logs and sandboxes.
    let secrets = secrets::collect(&manifest, &entries, &graph, earlier_plan, diagnostics);
    let hidden = hidden_folders(&manifest, &entries, &graph, earlier_plan);

    if diagnostics.has_errors() {
        return None;
    }
    Some(Plan {
        name: manifest.name.clone(),
        path: manifest.path.clone(),
        checkout: manifest.checkout.clone(),
        graph,
        notes: [entries.placement.notes(), Vec::from_iter(entries.agent_notes), secrets.notes()].concat(),
        secrets: secrets.names,
        guessed: secrets.guessed,
        hidden,
        budget_usd,
        shard,
        part: None,
        latest: entries.lock.latest.clone(),
    })
}

/// Resolves one entry of a pipeline's `datasets`, and none of its steps. Returns `None` if there is any error.
pub fn dataset(
    request: &Request,
    name: &str,
    (loader, lock): (&mut Loader, &mut Lock),
    diagnostics: &mut Diagnostics,
) -> Option<Arc<Dataset>> {
    let manifest = Manifest::load(request.pipeline, request.vars, None, diagnostics)?;
    let Some(entry) = manifest.datasets.get(name) else {
        diagnostics
            .push(Diagnostic::error(format!("unknown dataset `{name}`")).suggest(name, manifest.datasets.keys()));
        return None;
    };
    let name = Node::new(&entry.key_span, Kind::Scalar(Scalar::string(name)));
    let mut entries = Entries::new(&manifest, request, loader, lock, diagnostics);
    let dataset = entries.dataset(&name, &manifest.scope, diagnostics);
    manifest.check_secrets(&entries.declared_secrets, diagnostics);
    dataset.filter(|_| !diagnostics.has_errors())
}

/// Reports steps that are valid alone but conflict with each other.
fn check_conflicts(graph: &DiGraph<Step, ()>, outline: &Outline, diagnostics: &mut Diagnostics) {
    diagnostics.extend(gate::check_shared_early_stops(graph));
    diagnostics.extend(gate::check_exported_early_stops(graph));
    diagnostics.extend(gate::check_verdict_count(graph));
    diagnostics.extend(export::check_shared_files(graph));
    diagnostics.extend(steps::check_shared_histories(graph, outline));
}

/// Returns the folders that no sandbox may see: the tasks, the agents' files, and the project around the pipeline.
fn hidden_folders(
    manifest: &Manifest,
    entries: &Entries,
    graph: &DiGraph<Step, ()>,
    earlier: Option<&Plan>,
) -> Vec<PathBuf> {
    let specs = all_cells(graph).filter_map(Cell::eval).flat_map(|eval| &eval.specs);
    let task_folders: BTreeSet<_> = specs.filter(|spec| spec.task.row.is_none()).map(|spec| &spec.task.dir).collect();
    let mut hidden: Vec<_> = task_folders.into_iter().map(|folder| folder.to_path_buf()).collect();
    hidden.extend_from_slice(&entries.folders);
    hidden.extend(manifest.path.parent().map(Path::to_owned));
    hidden.extend(git::root(&manifest.path));
    if let Some(earlier) = earlier {
        hidden.extend_from_slice(&earlier.hidden);
    }
    hidden
}
