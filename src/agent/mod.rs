//! The programs that attempt tasks.

mod usage;

use std::sync::Arc;

use serde_json::{Map, Value as Json};

use crate::secret::{Env, Setting};
use crate::tree::Tree;
pub use usage::read_usage;

/// Where an agent's files appear in the sandbox.
pub const FILES: &str = "/agent";
/// The exit code by which a command says that something outside it failed, such as the model's
/// provider. It is `EX_TEMPFAIL` of `sysexits.h`.
pub const OUTAGE_EXIT_CODE: i64 = 75;

#[derive(Debug)]
pub struct Agent {
    pub kind: Kind,
    pub version: Option<String>,
    pub model: Option<String>,
    pub base_url: Option<String>,
    pub options: Map<String, Json>,
    /// Its secrets too.
    pub env: Env,
}

#[derive(Debug)]
pub enum Kind {
    /// Runs the task's own solution.
    Oracle,
    /// Does nothing.
    Nop,
    Command {
        command: String,
        files: Option<Arc<Tree>>,
    },
}

impl Agent {
    pub fn kind_name(&self) -> &'static str {
        match self.kind {
            Kind::Oracle => "oracle",
            Kind::Nop => "nop",
            Kind::Command { .. } => "command",
        }
    }

    /// The variables that tell the agent its settings, and its own.
    pub fn variables(&self) -> Env {
        let options = (!self.options.is_empty()).then(|| Json::Object(self.options.clone()).to_string());
        let settings = [
            ("EVALWRIGHT_MODEL", self.model.clone()),
            ("EVALWRIGHT_BASE_URL", self.base_url.clone()),
            ("EVALWRIGHT_AGENT_VERSION", self.version.clone()),
            ("EVALWRIGHT_OPTIONS", options),
        ];
        let settings = settings.into_iter().filter_map(|(name, value)| Some((name.to_owned(), Setting::Plain(value?))));
        settings.chain(self.env.clone()).collect()
    }
}
