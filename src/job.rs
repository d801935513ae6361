//! What `plan` hands to `trial`: one agent on one task in one kind of sandbox. Each attempt at it is a
//! trial.

use std::sync::Arc;

use crate::agent::{Agent, Kind};
use crate::dataset::Task;
use crate::sandbox::{Needs, Settings};
use crate::secret::{Env, secret_names};
use crate::tree::Tree;

pub struct Job {
    pub task: Arc<Task>,
    pub agent: Arc<Agent>,
    pub sandbox: Settings,
    pub needs: Needs,
    /// The task's three `env` tables, resolved. Only the oracle has the solution's.
    pub environment_env: Env,
    pub solution_env: Env,
    pub verifier_env: Env,
}

impl Job {
    /// The solution, for the only agent that may see it.
    pub fn solution(&self) -> Option<&Arc<Tree>> {
        self.task.solution.as_ref().filter(|_| matches!(self.agent.kind, Kind::Oracle))
    }

    pub fn agent_files(&self) -> Option<&Arc<Tree>> {
        match &self.agent.kind {
            Kind::Command { files, .. } => files.as_ref(),
            _ => None,
        }
    }

    /// The folders in its key, under the names that the key gives them.
    pub fn trees(&self) -> impl Iterator<Item = (&'static str, &Arc<Tree>)> {
        let trees = [
            ("environment/", self.task.environment.as_ref()),
            ("solution/", self.solution()),
            ("agent.files/", self.agent_files()),
            ("tests/", Some(&self.task.tests)),
        ];
        trees.into_iter().filter_map(|(name, tree)| Some((name, tree?)))
    }

    /// The host variables that it cannot run without.
    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        [&self.agent.env, &self.environment_env, &self.solution_env, &self.verifier_env]
            .into_iter()
            .flat_map(secret_names)
    }
}
