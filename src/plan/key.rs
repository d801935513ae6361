//! Everything that could change a trial's result. This list is the cache key.
//!
//! Stored trials are found by it, so what it says of a given job must never change. Add an input only
//! in a way that leaves no entry when it is unset.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value as Json;

use crate::agent::Kind;
use crate::digest::Digest;
use crate::job::Job;
use crate::secret::{Env, Setting};
use crate::store::FORMAT_VERSION;
use crate::store::trial::Inputs;

const KEY_VERSION: u32 = 1;
pub const ATTEMPT: &str = "attempt";

pub fn inputs(job: &Job, attempt: u32) -> Inputs {
    let (agent, config, environment) = (&job.agent, &job.task.config, &job.task.config.environment);
    let (mut met, mut graded) = (Part::default(), Part::default());

    met.set(ATTEMPT, attempt);
    met.set("instruction", Digest::of(&job.task.instruction));
    for (name, tree) in job.trees() {
        if name == "tests/" { &mut graded } else { &mut met }.set(name, tree.digest);
    }

    met.set("task.environment.docker_image", &environment.docker_image);
    met.set("task.environment.workdir", &job.needs.workdir);
    met.set("task.environment.cpus", job.needs.cpus);
    met.set("task.environment.memory_mb", job.needs.memory_mb);
    met.set("task.environment.storage_mb", job.needs.storage_mb);
    met.set("task.environment.healthcheck", &environment.healthcheck);
    met.set("task.environment.skills_dir", &environment.skills_dir);
    // Hashed, since a header may hold a credential.
    met.set(
        "task.environment.mcp_servers",
        (!environment.mcp_servers.is_empty()).then(|| Digest::of_json(&environment.mcp_servers)),
    );
    met.variables("task.environment.env", &job.environment_env);
    met.set("task.agent.timeout_sec", config.agent.timeout_sec);
    met.set("task.agent.user", &config.agent.user);
    met.variables("solution.env", &job.solution_env);

    met.set("agent.use", agent.kind_name());
    if let Kind::Command { command, .. } = &agent.kind {
        met.set("agent.command", command);
    }
    met.set("agent.version", &agent.version);
    met.set("agent.model", &agent.model);
    met.set("agent.base_url", &agent.base_url);
    for (name, value) in &agent.options {
        met.0.insert(format!("agent.options.{name}"), value.clone());
    }
    met.variables("agent.env", &agent.env);

    met.set("sandbox.kind", job.sandbox.kind());
    met.set("sandbox.platform", job.sandbox.platform());
    met.set("sandbox.network", if job.sandbox.is_online(&job.needs) { "public" } else { "none" });

    graded.set("task.verifier.timeout_sec", config.verifier.timeout_sec);
    graded.set("task.verifier.user", &config.verifier.user);
    graded.variables("task.verifier.env", &job.verifier_env);

    Inputs { format_version: FORMAT_VERSION, key_version: KEY_VERSION, execution: met.0, grading: graded.0 }
}

/// The part of the key that is the task's own: it changes when the problem posed does, whoever
/// attempts it and wherever.
pub fn task_digest(inputs: &Inputs) -> Digest {
    let is_tasks = |name: &str| name == "instruction" || name == "environment/" || name.starts_with("task.");
    Digest::of_json(&inputs.execution.iter().filter(|(name, _)| is_tasks(name)).collect::<BTreeMap<_, _>>())
}

#[derive(Default)]
struct Part(BTreeMap<String, Json>);

impl Part {
    fn set(&mut self, name: &str, value: impl Serialize) {
        let value = serde_json::json!(value);
        if !value.is_null() {
            self.0.insert(name.to_owned(), value);
        }
    }

    /// A secret enters by its name. Any other value is hashed, in case it is a secret that nobody declared.
    fn variables(&mut self, prefix: &str, env: &Env) {
        for (name, setting) in env {
            match setting {
                Setting::Plain(value) => self.set(&format!("{prefix}.{name}"), Digest::of(value)),
                Setting::Secret(source) => self.set(&format!("{prefix}.{name}"), format!("secret {source}")),
            }
        }
    }
}
