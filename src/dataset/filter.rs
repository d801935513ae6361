//! Chooses among a dataset's tasks.

use globset::{Glob, GlobMatcher};

use super::task::Candidate;
use crate::diagnostic::{Diagnostic, Diagnostics, Span};
use crate::digest::Digest;

/// Applied in the order of its fields.
#[derive(Default)]
pub struct Filter {
    /// Each pattern must match a task, so that a slip cannot shrink a benchmark unseen.
    pub include: Option<Vec<Pattern>>,
    pub exclude: Vec<Pattern>,
    /// How many tasks, and the seed.
    pub sample: Option<(usize, u64)>,
    pub limit: Option<usize>,
}

pub struct Pattern {
    glob: GlobMatcher,
    span: Span,
}

impl Pattern {
    pub fn new(text: &str, span: &Span) -> Result<Self, Diagnostic> {
        let glob = Glob::new(text)
            .map_err(|error| Diagnostic::error(format!("invalid pattern: {}", error.kind())).at(span))?;
        Ok(Self { glob: glob.compile_matcher(), span: span.clone() })
    }

    fn matches(&self, task: &Candidate) -> bool {
        self.glob.is_match(&task.folder_name) || self.glob.is_match(task.name())
    }

    fn check(&self, tasks: &[Candidate], report: fn(String) -> Diagnostic) -> Option<Diagnostic> {
        let text = self.glob.glob().glob();
        let unmatched = || {
            report(format!("`{text}` matches no task")).at(&self.span).suggest(text, tasks.iter().map(Candidate::name))
        };
        (!tasks.iter().any(|task| self.matches(task))).then(unmatched)
    }
}

impl Filter {
    pub fn apply(&self, mut tasks: Vec<Candidate>, diagnostics: &mut Diagnostics) -> Vec<Candidate> {
        diagnostics
            .extend(self.include.iter().flatten().filter_map(|pattern| pattern.check(&tasks, Diagnostic::error)));
        diagnostics.extend(self.exclude.iter().filter_map(|pattern| pattern.check(&tasks, Diagnostic::warning)));
        let any = |patterns: &[Pattern], task: &Candidate| patterns.iter().any(|pattern| pattern.matches(task));
        tasks
            .retain(|task| self.include.as_ref().is_none_or(|include| any(include, task)) && !any(&self.exclude, task));
        if let Some((count, seed)) = self.sample {
            // Ranking by a hash keeps a draw stable as tasks are added or the sample grows.
            tasks.sort_by_cached_key(|task| Digest::of(format!("{seed}:{}", task.name())));
            tasks.truncate(count);
            tasks.sort_by(|a, b| a.folder_name.cmp(&b.folder_name));
        }
        tasks.truncate(self.limit.unwrap_or(usize::MAX));
        tasks
    }
}
